use std::collections::{BTreeMap, BTreeSet};

use proptest::prelude::*;
use serde::Deserialize;
use serde_json::json;

use super::*;
use crate::testing::seeded;

/// Returns the object after the hook's patch is applied, and the number of operations in the patch.
fn mutated<K: Serialize + DeserializeOwned>(
    sent: &Value,
    hook: impl FnOnce(&mut K),
) -> Result<(Value, usize), String> {
    let (text, mut object, mut result) = (sent.to_string(), K::deserialize(sent).unwrap(), sent.clone());
    let mutation = Mutation::begin(&text, &object)?;
    hook(&mut object);
    let patch: json_patch::Patch =
        mutation.patch_to(&object)?.map(|patch| serde_json::from_slice(&patch).unwrap()).unwrap_or_default();
    json_patch::patch(&mut result, &patch).unwrap();
    Ok((result, patch.len()))
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Pod {
    priority: i32,
    node: Option<String>,
    labels: BTreeMap<String, String>,
    limits: Limits,
    containers: Vec<Container>,
    images: Vec<Image>,
    rules: Vec<Rule>,
    extra: Value,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Limits {
    cpu: u32,
    memory: u32,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Container {
    name: String,
    image: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Image {
    image: String,
}

#[derive(Serialize, Deserialize)]
struct Rule {
    host: String,
    port: u16,
}

#[test]
fn a_hook_that_changes_nothing_gives_no_patch_though_the_type_fills_in_and_leaves_out() {
    let sent = json!({"unknown": 1, "containers": [{"name": "a", "tty": true}]});
    assert_eq!(mutated(&sent, |_: &mut Pod| {}), Ok((sent, 0)));
}

#[test]
fn only_the_touched_field_of_a_struct_that_was_not_sent_is_added() {
    let hook = |pod: &mut Pod| {
        (pod.limits.cpu, pod.node, pod.labels) = (2, None, [("a/b~c".into(), "d".into())].into())
    };
    let (result, _) = mutated(&json!({"unknown": 1, "node": "x"}), hook).unwrap();
    assert_eq!(result, json!({"unknown": 1, "limits": {"cpu": 2}, "labels": {"a/b~c": "d"}}));
}

#[test]
fn a_struct_that_cannot_be_read_in_part_is_added_whole() {
    #[derive(Serialize, Deserialize)]
    struct Site {
        #[serde(default = "usual")]
        rule: Rule,
    }
    fn usual() -> Rule {
        Rule { host: "a".into(), port: 80 }
    }
    assert_eq!(
        mutated(&json!({}), |site: &mut Site| site.rule.port = 81).unwrap().0,
        json!({"rule": {"host": "a", "port": 81}})
    );
}

#[test]
fn a_null_that_is_data_is_kept() {
    assert_eq!(
        mutated(&json!({}), |pod: &mut Pod| pod.extra = json!({"a": null})).unwrap().0,
        json!({"extra": {"a": null}})
    );
}

#[test]
fn items_with_no_name_keep_their_unknown_fields() {
    let sent = json!({"rules": [{"host": "a", "port": 1, "tls": "x"}, {"host": "b", "port": 2, "tls": "y"}]});
    let hook = |pod: &mut Pod| {
        pod.rules.remove(0);
        pod.rules[0].port = 3;
    };
    assert_eq!(mutated(&sent, hook).unwrap().0, json!({"rules": [{"host": "b", "port": 3, "tls": "y"}]}));

    let sent = json!({"images": [{"image": "a", "name": "x"}, {"image": "a", "name": "y"}]});
    let mirror = |pod: &mut Pod| pod.images.iter_mut().for_each(|item| item.image.insert_str(0, "m/"));
    assert_eq!(
        mutated(&sent, mirror),
        Ok((json!({"images": [{"image": "m/a", "name": "x"}, {"image": "m/a", "name": "y"}]}), 2))
    );
}

#[test]
fn items_that_share_a_name_or_are_in_a_list_of_lists_keep_their_own_unknown_fields() {
    let sent = json!({"containers": [{"name": "a", "image": "x", "hidden": 1}, {"name": "a", "image": "y", "hidden": 2}]});
    let hook = |pod: &mut Pod| {
        pod.containers.remove(0);
        pod.containers[0].image = None;
    };
    assert!(mutated(&sent, hook).is_err());

    let hook = |grid: &mut Vec<Vec<Image>>| grid[0][0].image.push('!');
    assert_eq!(
        mutated(&json!([[{"image": "a", "hidden": 1}]]), hook).unwrap().0,
        json!([[{"image": "a!", "hidden": 1}]])
    );
}

#[test]
fn a_struct_that_the_type_leaves_out_when_it_is_empty_keeps_its_unknown_fields() {
    #[derive(Default, PartialEq, Serialize, Deserialize)]
    struct Security {
        user: Option<u32>,
    }
    #[derive(Serialize, Deserialize)]
    struct Spec {
        #[serde(default, skip_serializing_if = "is_empty")]
        security: Security,
        #[serde(skip_serializing_if = "Option::is_none")]
        optional: Option<Security>,
    }
    fn is_empty(security: &Security) -> bool {
        security.user.is_none()
    }
    let sent = json!({"security": {"user": 0, "hidden": 1}, "optional": {"user": 0, "hidden": 1}});
    assert_eq!(
        mutated(&sent, |spec: &mut Spec| spec.security.user = None).unwrap().0["security"],
        json!({"hidden": 1})
    );
    assert_eq!(mutated(&sent, |spec: &mut Spec| spec.optional = None).unwrap().0.get("optional"), None);
}

#[test]
fn a_renamed_item_is_the_same_and_a_replaced_one_is_not() {
    let sent = json!({"containers": [{"name": "a", "image": "i", "tty": true}]});
    let renamed = mutated(&sent, |pod: &mut Pod| pod.containers[0].name = "b".into());
    assert_eq!(renamed.unwrap().0, json!({"containers": [{"name": "b", "image": "i", "tty": true}]}));
    let replaced =
        mutated(&sent, |pod: &mut Pod| pod.containers = vec![Container { name: "b".into(), image: None }]);
    assert_eq!(replaced.unwrap().0, json!({"containers": [{"name": "b"}]}));
}

#[test]
fn where_it_would_have_to_guess_it_refuses() {
    let sent = json!({"images": [{"image": "a", "name": "x"}, {"image": "a", "name": "y"}]});
    let hooks: [fn(&mut Pod); 2] = [
        |pod| drop(pod.images.remove(0)),
        |pod| pod.images = ["new", "m/a", "m/a"].map(|image| Image { image: image.into() }).into(),
    ];
    for hook in hooks {
        assert!(mutated(&sent, hook).unwrap_err().contains("which items of `images`"));
    }

    #[derive(Serialize, Deserialize)]
    struct Sorted {
        items: BTreeSet<BTreeMap<String, u8>>,
    }
    let unsorted = json!({"items": [{"a": 2}, {"a": 1}]});
    assert!(
        mutated(&unsorted, |sorted: &mut Sorted| drop(sorted.items.pop_first()))
            .unwrap_err()
            .contains("a set of structs")
    );
}

#[derive(Clone, Debug)]
enum Edit {
    Insert(usize),
    Remove(usize),
    Swap(usize, usize),
    Image(usize, Option<u8>),
}

proptest! {
    #![proptest_config(seeded(2000))]

    /// The model makes each edit to the JSON itself.
    #[test]
    fn named_items_keep_their_own_unknown_fields_through_any_edits(
        images in prop::collection::vec(prop::option::of(0..3u8), 0..5),
        edits in prop::collection::vec(prop_oneof![
            any::<usize>().prop_map(Edit::Insert),
            any::<usize>().prop_map(Edit::Remove),
            any::<(usize, usize)>().prop_map(|(one, other)| Edit::Swap(one, other)),
            (any::<usize>(), prop::option::of(0..3u8)).prop_map(|(at, image)| Edit::Image(at, image)),
        ], 0..6),
    ) {
        let item = |(at, image): (usize, &Option<u8>)| json!({"name": format!("old-{at}"), "image": image.map(|image| image.to_string()), "hidden": at});
        let mut model = Vec::from_iter(images.iter().enumerate().map(item).map(|item| Filling::Least.fresh(&item)));
        let sent = json!({"containers": model, "unknown": true});
        let (result, _) = mutated(&sent, |pod: &mut Pod| {
            for (number, edit) in edits.iter().enumerate() {
                let (items, count) = (&mut pod.containers, model.len());
                match *edit {
                    Edit::Insert(at) => {
                        let name = format!("new-{number}");
                        model.insert(at % (count + 1), json!({"name": name, "image": name}));
                        items.insert(at % (count + 1), Container { name: name.clone(), image: Some(name) });
                    }
                    _ if count == 0 => {}
                    Edit::Remove(at) => drop((model.remove(at % count), items.remove(at % count))),
                    Edit::Swap(one, other) => {
                        model.swap(one % count, other % count);
                        items.swap(one % count, other % count);
                    }
                    Edit::Image(at, image) => {
                        let item = &mut items[at % count];
                        item.image = image.map(|image| if item.name.starts_with("new") { item.name.clone() } else { image.to_string() });
                        model[at % count]["image"] = json!(item.image);
                        model[at % count] = Filling::Least.fresh(&model[at % count]);
                    }
                }
            }
        }).unwrap();
        prop_assert_eq!(result, json!({"containers": model, "unknown": true}));
    }
}
