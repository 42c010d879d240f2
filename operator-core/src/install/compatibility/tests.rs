use proptest::{collection::btree_map, option, prelude::*};
use serde_json::json;

use super::*;
use crate::{
    install::validation::{SchemaValidator, SchemaVerdict},
    testing::seeded,
};

fn crd(spec: &Value) -> Value {
    let schema = json!({"type": "object", "properties": {"spec": spec}});
    json!({"spec": {"scope": "Namespaced", "versions": [{"name": "v1", "schema": {"openAPIV3Schema": schema}}]}})
}

fn lines(old: &Value, new: &Value) -> Vec<String> {
    unsafe_changes(old, new).iter().map(ToString::to_string).collect()
}

#[test]
fn each_unsafe_change_is_named_by_its_field_and_the_way_back_is_safe() {
    let text = |more: Value| {
        let mut schema = json!({"type": "string"});
        json_patch::merge(&mut schema, &more);
        crd(&json!({"type": "array", "items": schema}))
    };
    for (old, new, said) in [
        (json!({}), json!({"maxLength": 3}), "gets the maxLength 3"),
        (json!({"minLength": 1}), json!({"minLength": 2}), "changes its minLength from 1 to 2"),
        (json!({}), json!({"pattern": "^a"}), "gets the pattern \"^a\""),
        (json!({"enum": ["a", "b"]}), json!({"enum": ["a"]}), "no longer takes the value \"b\""),
        (json!({"nullable": true}), json!({}), "is no longer nullable"),
        (
            json!({}),
            json!({"x-kubernetes-validations": [{"rule": "self != ''"}]}),
            "gets the rule \"self != ''\"",
        ),
    ] {
        assert_eq!(lines(&text(old.clone()), &text(new.clone())), [format!("spec[*] in v1 {said}")]);
        assert_eq!(lines(&text(new), &text(old)), [""; 0]);
    }
    let default = lines(&text(json!({"default": "a"})), &text(json!({"default": "b"})));
    assert_eq!(default, ["spec[*] in v1 changes its default from \"a\" to \"b\""]);
}

#[test]
fn a_version_may_go_once_nothing_is_stored_in_it() {
    let (mut old, mut new) = (crd(&json!({})), crd(&json!({})));
    new["spec"]["versions"][0]["name"] = json!("v2");
    assert_eq!(lines(&old, &new).len(), 1);
    old["status"] = json!({"storedVersions": ["v1", "v2"]});
    assert!(lines(&old, &new)[0].ends_with("Run `migrate` first"));
    old["status"] = json!({"storedVersions": ["v2"]});
    assert_eq!(lines(&old, &new), [""; 0]);
    new["spec"]["scope"] = json!("Cluster");
    assert_eq!(lines(&old, &new), ["the scope changes from \"Namespaced\" to \"Cluster\""]);
}

fn schema() -> impl Strategy<Value = Value> {
    let field = prop_oneof![
        3 => option::of(0..3).prop_map(|most| json!({"type": "integer", "maximum": most})),
        1 => option::of(Just(["a"])).prop_map(|values| json!({"type": "string", "enum": values})),
    ];
    (btree_map("[ab]", field, 0..3), option::weighted(0.2, Just(["a"]))).prop_map(
        |(members, required)| json!({"type": "object", "properties": members, "required": required}),
    )
}

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn a_change_that_hurts_an_object_is_called_unsafe(
        old in schema(),
        new in schema(),
        spec in btree_map("[ab]", prop_oneof![3 => (0..3).prop_map(Value::from), 1 => "[ab]".prop_map(Value::from)], 0..3),
    ) {
        let (old, new, object) = (crd(&old), crd(&new), json!({"spec": spec}));
        let is_unhurt = |crd: &Value| {
            SchemaValidator::default().check(schema_of(&crd["spec"]["versions"][0]), &object) == SchemaVerdict::default()
        };
        prop_assert!(!is_unhurt(&old) || is_unhurt(&new) || !unsafe_changes(&old, &new).is_empty());
        prop_assert_eq!(unsafe_changes(&old, &old), []);
    }
}
