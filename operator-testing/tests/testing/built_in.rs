//! The model's tables of built-in kinds, against the documents of a real API server. `BUILT_IN=overwrite` writes the
//! tables again.

use std::{collections::BTreeMap, path::Path};

use serde_json::{Map, Value};

use crate::kinds::*;

/// `#/components/schemas/io.k8s.api.core.v1.Pod` becomes `core.v1.Pod`.
fn short_name(name: &str) -> String {
    let words = Vec::from_iter(name.rsplit(['.', '/']).take(3));
    Vec::from_iter(words.into_iter().rev()).join(".")
}

/// Keeps what the model needs of a schema, and adds the names that it refers to to `references`.
fn reduced(schema: &Value, is_field: bool, references: &mut Vec<String>) -> Value {
    let mut kept = Map::new();
    for (key, value) in schema.as_object().unwrap() {
        let value = match key.as_str() {
            "type" | "required" | "enum" | "x-kubernetes-list-map-keys" | "x-kubernetes-map-type" => {
                value.clone()
            }
            "x-kubernetes-list-type" if value != "atomic" => value.clone(),
            "format" if ["int32", "byte", "date-time"].iter().any(|format| value == format) => value.clone(),
            "default" if is_field => value.clone(),
            "items" | "additionalProperties" => reduced(value, false, references),
            "properties" => value
                .as_object()
                .unwrap()
                .iter()
                .map(|(name, field)| (name, reduced(field, true, references)))
                .collect(),
            _ => continue,
        };
        kept.insert(key.clone(), value);
    }
    if let Some(name) = schema["$ref"].as_str().or(schema["allOf"][0]["$ref"].as_str()) {
        references.push(short_name(name));
        kept.insert("$ref".into(), short_name(name).into());
    }
    kept.extend(schema.get("oneOf").map(|_| ("x-kubernetes-int-or-string".into(), true.into())));
    // An older list states only how a strategic merge patch treats it, and an apply follows that.
    let merges =
        schema["x-kubernetes-patch-strategy"].as_str().is_some_and(|strategy| strategy.contains("merge"));
    if merges && schema.get("x-kubernetes-list-type").is_none() {
        let key = schema.get("x-kubernetes-patch-merge-key");
        kept.insert("x-kubernetes-list-type".into(), if key.is_some() { "map" } else { "set" }.into());
        kept.extend(key.map(|key| ("x-kubernetes-list-map-keys".into(), json!([key]))));
    }
    kept.into()
}

#[tokio::test]
async fn the_built_in_kinds_and_their_schemas_are_those_of_a_real_server() -> Outcome {
    let cluster = cluster().kubernetes("1.34").start().await?;
    let get = async |path: String| {
        cluster.client().request::<Value>(http::Request::get(path).body(Vec::new()).unwrap()).await
    };
    let groups = cluster.client().list_api_groups().await?.groups;
    let versions =
        groups.iter().filter(|group| group.name != "test.example.com").flat_map(|group| &group.versions);
    let paths = versions.map(|version| format!("/apis/{}", version.group_version)).chain(["/api/v1".into()]);

    let (mut kinds, mut published, mut wanted) = (Vec::new(), BTreeMap::new(), Vec::new());
    for path in paths {
        let (discovery, document) = (get(path.clone()).await?, get(format!("/openapi/v3{path}")).await?);
        let schemas = document["components"]["schemas"].as_object().unwrap();
        let (api_version, resources) =
            (discovery["groupVersion"].as_str().unwrap(), discovery["resources"].as_array().unwrap());
        let (group, version) = api_version.rsplit_once('/').unwrap_or(("", api_version));
        for resource in resources
            .iter()
            .filter(|resource| resource["verbs"].as_array().unwrap().contains(&json!("watch")))
        {
            let [kind, plural] = ["kind", "name"].map(|name| resource[name].as_str().unwrap());
            let identity = json!([{"group": group, "version": version, "kind": kind}]);
            let (root, _) = schemas
                .iter()
                .find(|(_, schema)| schema["x-kubernetes-group-version-kind"] == identity)
                .unwrap();
            let subresources = resources
                .iter()
                .filter_map(|other| other["name"].as_str()?.strip_prefix(plural)?.strip_prefix('/'));
            let (scope, root) =
                (if resource["namespaced"] == true { "Namespaced" } else { "Cluster" }, short_name(root));
            kinds.push(
                Vec::from_iter([api_version, kind, plural, scope, &root].into_iter().chain(subresources))
                    .join(" ")
                    + "\n",
            );
            wanted.push(root);
        }
        published.extend(schemas.iter().map(|(name, schema)| (short_name(name), schema.clone())));
    }
    let mut schemas = BTreeMap::new();
    while let Some(name) = wanted.pop() {
        schemas
            .entry(name)
            .or_insert_with_key(|name| format!("{name} {}\n", reduced(&published[name], false, &mut wanted)));
    }
    kinds.sort();

    for (file, text) in [("kinds.txt", kinds.concat()), ("schemas.txt", schemas.into_values().collect())] {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/model/built_in").join(file);
        if std::env::var("BUILT_IN").is_ok_and(|value| value == "overwrite") {
            std::fs::write(&path, &text)?;
        }
        assert!(
            std::fs::read_to_string(path)? == text,
            "{file} is out of date. Run this test with BUILT_IN=overwrite"
        );
    }
    Ok(())
}
