use proptest::prelude::*;
use serde_json::{Value, json};

use super::{
    compare::{Mismatch, compare, compare_values, name_fields},
    field_set::FieldSet,
    fingerprint::{self, Fingerprint},
    foreign::{removable_parts, without},
    json_patch::JsonPatch,
    merge,
    path::{FieldPath, PathElement},
    schema::KindSchema,
    unchanged,
};
use crate::{Conditions, testing::seeded};

fn skips(desired: Value, stored: Value, owned: Value) -> bool {
    compare(&desired, &stored, &FieldSet::parse(&owned.to_string())).is_empty()
}

#[test]
fn a_float_comes_back_from_its_text_to_the_last_digit() {
    let stored = serde_json::from_str(r#"{"share": 0.9745963848909007}"#).unwrap();
    assert!(skips(json!({"share": 0.974_596_384_890_900_7}), stored, json!({"f:share": {}})));
}

#[test]
fn other_managers_fields_do_not_count() {
    assert!(skips(
        json!({"data": {"a": "1"}}),
        json!({"data": {"a": "1", "b": "2"}}),
        json!({"f:data": {"f:a": {}}})
    ));
}

#[test]
fn a_new_value_a_new_field_a_dropped_field_and_one_that_is_not_stored_all_count() {
    let (stored, owned) = (json!({"a": "1", "c": "3"}), FieldSet::parse(r#"{"f:a": {}, "f:b": {}}"#));
    for (desired, expected) in [
        (json!({"a": "9"}), &[Mismatch::Changed, Mismatch::Unwanted][..]),
        (json!({"a": "1", "b": false, "c": "3"}), &[Mismatch::Missing, Mismatch::Unowned]),
    ] {
        assert_eq!(
            Vec::from_iter(compare(&desired, &stored, &owned).iter().map(|found| found.mismatch)),
            expected
        );
    }
}

#[test]
fn list_items_are_matched_by_key_and_their_order_counts() {
    let owned = json!({"f:ports": {
        r#"k:{"port":80,"protocol":"TCP"}"#: {".": {}, "f:port": {}},
        r#"k:{"port":80,"protocol":"UDP"}"#: {".": {}, "f:port": {}, "f:protocol": {}},
    }});
    let (tcp, udp) = (json!({"port": 80}), json!({"port": 80, "protocol": "UDP"}));
    let stored = json!({"ports": [{"port": 80, "protocol": "TCP"}, {"port": 99, "protocol": "TCP"}, udp]});
    assert!(skips(json!({"ports": [tcp, udp]}), stored.clone(), owned.clone()));
    assert!(!skips(json!({"ports": [udp, tcp]}), stored.clone(), owned.clone()));
    assert!(!skips(json!({"ports": [tcp]}), stored, owned));
}

/// Clusters store fingerprints, so these figures must never change.
#[test]
fn a_fingerprint_is_the_same_in_every_release() {
    let desired = json!({"spec": {"limit": "2048Mi", "items": [{"name": "a", "size": 1.5}], "on": true}});
    let stored = json!({"spec": {"limit": "2Gi", "items": [{"name": "a", "size": 2}], "on": false}});
    let owned = FieldSet::parse(
        r#"{"f:spec": {"f:limit": {}, "f:items": {"k:{\"name\":\"a\"}": {"f:name": {}, "f:size": {}}}}}"#,
    );
    let differences = compare(&desired, &stored, &owned);
    let fingerprint = Fingerprint {
        desired: fingerprint::hash(&desired),
        differences: fingerprint::hash_paths(&differences),
    };
    assert!(name_fields(&differences).contains(r#"`spec.items[name="a"].size`"#));
    assert_eq!(fingerprint.to_string(), "95381ea8495ef773.1d73e6b976957f40");
    assert_eq!(fingerprint.to_string().parse(), Ok(fingerprint));
}

fn pod_schema() -> KindSchema {
    let keyed = |items: Value| json!({"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"], "items": items});
    let spec = json!({"properties": {"containers": keyed(json!({"allOf": [{"$ref": "#/components/schemas/Container"}]}))}});
    let schemas = json!({
        "Pod": {"x-kubernetes-group-version-kind": [{"group": "", "version": "v1", "kind": "Pod"}], "properties": {"spec": spec}},
        "Container": {"properties": {"mounts": keyed(json!({}))}},
    });
    KindSchema::parse(&json!({"components": {"schemas": schemas}}).to_string(), "", "v1", "Pod").unwrap()
}

#[test]
fn the_foreign_part_nearest_to_a_refusal_comes_first_and_no_container_or_annotation_comes_at_all() {
    let desired = json!({"spec": {"containers": [{"name": "main"}]}});
    let sidecar = json!({"name": "side", "mounts": [{"name": "gone"}, {"name": "kept"}]});
    let merged = json!({"metadata": {"annotations": {}}, "spec": {"hostname": "a", "containers": [sidecar, {"name": "main", "tty": true}]}});
    let refused = [FieldPath::parse("spec.containers[0].mounts[0].name")];
    let parts = removable_parts(&merged, &desired, FieldSet::EMPTY, pod_schema().root(), &refused);
    let expected = [
        ".containers[0].mounts[0].name",
        ".containers[0].mounts[0]",
        ".containers[0].mounts",
        ".containers[1].tty",
        ".hostname",
    ];
    assert_eq!(
        Vec::from_iter(parts.iter().map(ToString::to_string)),
        expected.map(|path| format!("spec{path}"))
    );
    assert_eq!(
        without(&merged, &[&parts[1], &parts[0]])["spec"]["containers"][0]["mounts"],
        json!([{"name": "kept"}])
    );
}

fn any_object() -> impl Strategy<Value = Value> {
    let name = || prop::sample::select(&["a", "b", "c/d~"][..]);
    let value = (0..3u8).prop_map(Value::from).prop_recursive(3, 16, 5, move |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..5).prop_map(Value::from),
            prop::collection::btree_map(name(), inner, 0..3).prop_map(Value::from_iter),
        ]
    });
    value.prop_map(|spec| json!({"spec": spec}))
}

/// Applies a JSON Patch as the API server does. `None` if the patch fails.
fn patched(object: &Value, operations: &Value) -> Option<Value> {
    let mut object = object.clone();
    for operation in operations.as_array()? {
        if !(operation["op"] == "test"
            && operation["value"].is_null()
            && object.pointer(operation["path"].as_str()?).is_none())
        {
            ::json_patch::patch(&mut object, &[serde_json::from_value(operation.clone()).ok()?]).ok()?;
        }
    }
    Some(object)
}

fn containers(names: &[u8], image: &str) -> Vec<Value> {
    names.iter().map(|name| json!({"name": name, "image": image})).collect()
}

fn some_names(range: std::ops::Range<u8>) -> impl Strategy<Value = Vec<u8>> {
    prop::sample::subsequence(Vec::from_iter(range.clone()), 0..=range.len()).prop_shuffle()
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn an_item_is_spelled_as_json_spells_its_key_and_is_found_by_that(name in r#"[a"\\:]{1,3}"#, text in r#"[a"\\\n},:é]{0,4}"#) {
        let (item, keys) = (json!({&name: text}), vec![name.clone()]);
        let element = PathElement::of_item(&item, &keys);
        prop_assert_eq!(element.spelling(), format!("k:{item}"));
        prop_assert_eq!(element.position_in(&[json!({}), json!({name: 1}), item]), Some(2));
        prop_assert_eq!(FieldSet::from_iter([(element, FieldSet::default())]).list_keys(), Some(keys));
    }

    #[test]
    fn a_json_patch_leads_from_any_object_to_any_other(before in any_object(), after in any_object()) {
        let operations = JsonPatch::while_unchanged(&before, &[]).between(&before, &after);
        prop_assert_eq!(patched(&before, &operations), Some(after.clone()));
        prop_assert_eq!(compare_values(&after, &before).is_empty(), before == after);
        prop_assert_eq!(fingerprint::hash(&before) == fingerprint::hash(&after), before == after);
    }

    #[test]
    fn a_json_patch_that_meets_a_changed_list_fails_or_leaves_others_items_alone(
        seen in some_names(0..6), found in some_names(0..6), ours in some_names(0..3),
    ) {
        let is_ours = |item: &Value| item["name"].as_u64() < Some(3);
        let [seen, found] = [seen, found].map(|names| containers(&names, "old"));
        let wanted = merge::replace_ours(&seen, |_, item| is_ours(item), containers(&ours, "new"));
        let [seen, wanted, found] = [seen, wanted, found].map(|items| json!({"items": items}));
        let theirs = |object: &Value| Vec::from_iter(object["items"].as_array().unwrap().iter().filter(|item| !is_ours(item)).cloned());
        let operations = JsonPatch::while_unchanged(&seen, &[]).between(&seen, &wanted);
        prop_assert!(patched(&found, &operations).is_none_or(|result| theirs(&result) == theirs(&found)));
    }

    #[test]
    fn a_merge_has_our_items_in_our_order_and_others_items_in_theirs(stored in some_names(0..6), ours in some_names(0..3)) {
        let pod = |containers| json!({"spec": {"containers": containers}});
        let items = stored.iter().filter(|name| **name < 3).map(|name| (format!(r#"k:{{"name":{name}}}"#), json!({"f:name": {}, "f:image": {}})));
        let owned = FieldSet::parse(&json!({"f:spec": {"f:containers": Value::from_iter(items)}}).to_string());
        let merged = merge::apply(&pod(containers(&stored, "old")), &pod(containers(&ours, "new")), &owned, FieldSet::EMPTY, FieldSet::EMPTY, pod_schema().root());
        let (new, old): (Vec<_>, Vec<_>) = merged["spec"]["containers"].as_array().unwrap().iter().cloned().partition(|item| item["image"] == "new");
        prop_assert_eq!(new, containers(&ours, "new"));
        prop_assert_eq!(old, containers(&Vec::from_iter(stored.into_iter().filter(|name| *name >= 3)), "old"));
    }
}

/// A Service's spec with one port for each of `ports`, given as its number, its protocol and its target.
fn with_ports(ports: impl Iterator<Item = (u8, Option<&'static str>, u8)>) -> Value {
    let port = |(port, protocol, target): (u8, Option<&str>, u8)| {
        let mut port = json!({"port": port, "target": target});
        protocol.into_iter().for_each(|protocol| port["protocol"] = json!(protocol));
        port
    };
    json!({"ports": Value::from_iter(ports.map(port))})
}

/// A port's number and protocol.
type PortKey = (u8, &'static str);

/// Ports with different keys. Each has a target, and is ours or not.
fn some_ports() -> impl Strategy<Value = Vec<(PortKey, (u8, bool))>> {
    let keys = prop::sample::subsequence(vec![(80, "TCP"), (80, "UDP"), (81, "TCP")], 1..=3).prop_shuffle();
    (keys, prop::collection::vec((0..2u8, any::<bool>()), 3))
        .prop_map(|(keys, rest)| keys.into_iter().zip(rest).collect())
}

/// What an apply of `value` owns, if the maps down to `depth` merge and everything else is atomic.
fn fields_of(value: &Value, depth: usize) -> FieldSet {
    let members = value.as_object().filter(|_| depth > 0).into_iter().flatten();
    members.map(|(name, member)| (PathElement::field(name), fields_of(member, depth - 1))).collect()
}

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn the_quick_proof_agrees_with_the_comparison(
        objects in [any_object(), any_object()], choices in [0..2usize, 0..2usize], depth in 1..4usize,
    ) {
        let (desired, [stored, applied]) = (&objects[0], choices.map(|choice| &objects[choice]));
        let owned = fields_of(applied, depth);
        let is_proven = unchanged::has_object(&stored.to_string(), desired, None, &owned);
        prop_assert!(!is_proven || compare(desired, stored, &owned).is_empty());
        prop_assert!(is_proven || choices != [0, 0]);
    }

    #[test]
    fn the_quick_proof_never_takes_another_managers_item_for_ours(stored in some_ports(), targets in [0..2u8, 0..2u8, 0..2u8], is_reversed: bool) {
        let ours = Vec::from_iter(stored.iter().filter(|(_, (_, is_ours))| *is_ours).map(|(key, _)| *key));
        let given = |protocol| Some(protocol).filter(|protocol| *protocol != "TCP");
        let mut desired = with_ports(ours.iter().zip(targets).map(|((port, protocol), target)| (*port, given(*protocol), target)));
        let items = ours.iter().zip(desired["ports"].as_array().unwrap()).map(|((port, protocol), item)| {
            (PathElement::Item(format!("k:{}", json!({"port": port, "protocol": protocol}))), fields_of(item, 1))
        });
        let owned = FieldSet::from_iter([(PathElement::field("ports"), items.collect())]);
        if is_reversed {
            desired["ports"].as_array_mut().unwrap().reverse();
        }
        let stored = with_ports(stored.iter().map(|((port, protocol), (target, _))| (*port, Some(*protocol), *target)));
        let is_proven = unchanged::has_object(&stored.to_string(), &desired, None, &owned);
        prop_assert_eq!(is_proven, compare(&desired, &stored, &owned).is_empty());
    }
}

#[test]
fn the_quick_proof_accepts_a_condition_at_any_stored_time_but_only_for_its_generation() {
    let status = json!({"conditions": Conditions::new().with("Ready", true, "Done", "")});
    let mut stamped = status["conditions"][0].clone();
    (stamped["observedGeneration"], stamped["lastTransitionTime"]) =
        (json!(7), json!("2030-01-01T00:00:00Z"));
    let in_list = |list| FieldSet::parse(&json!({"f:status": {"f:conditions": list}}).to_string());
    let keyed = in_list(json!({r#"k:{"type":"Ready"}"#: fields_of(&stamped, 1)}));
    let stored = |field: &str, value: Value| {
        let mut condition = stamped.clone();
        condition[field] = value;
        json!({"spec": 1, "status": {"conditions": [{"type": "Other"}, condition]}}).to_string()
    };
    let is_proven = |field, value| unchanged::has_status(&stored(field, value), &status, Some(7), &keyed);
    assert!(is_proven("lastTransitionTime", json!("2031-01-01T00:00:00Z")));
    assert!(!is_proven("lastTransitionTime", status["conditions"][0]["lastTransitionTime"].clone()));
    assert!(!is_proven("observedGeneration", json!(6)) && !is_proven("status", json!("False")));

    let history = json!({"history": status["conditions"]});
    let atomic = FieldSet::parse(r#"{"f:status": {"f:history": {}}}"#);
    assert!(!unchanged::has_status(&json!({"status": history}).to_string(), &history, Some(7), &atomic));

    let status = json!({"conditions": [stamped]});
    let is_proven =
        |owned| unchanged::has_status(&json!({"status": status}).to_string(), &status, Some(7), owned);
    assert!(is_proven(&keyed) && !is_proven(&in_list(json!({}))));
}
