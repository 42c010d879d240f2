//! The documents that describe the model: its version, its resources and their schemas.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::{
    built_in,
    refusal::{Outcome, Stop},
    resources::{Resource, Resources},
    schema::add_object_fields,
};

const VERBS: [&str; 8] = ["create", "delete", "deletecollection", "get", "list", "patch", "update", "watch"];

impl Resources {
    pub(super) fn document(&self, path: &str) -> Outcome<Value> {
        let in_version = |path: &str| {
            let api_version = path.strip_prefix("/apis/").or(path.strip_prefix("/api/"));
            let resources = Vec::from_iter(
                self.served().map(|found| &**found).filter(|found| Some(&*found.api_version) == api_version),
            );
            Some(resources).filter(|resources| !resources.is_empty()).ok_or_else(Stop::unknown_path)
        };
        match Vec::from_iter(path.trim_matches('/').split('/'))[..] {
            ["version"] => {
                Ok(json!({"major": "1", "minor": "34", "gitVersion": "v1.34 (a model in memory)"}))
            }
            ["api"] => {
                Ok(json!({"kind": "APIVersions", "versions": ["v1"], "serverAddressByClientCIDRs": []}))
            }
            ["apis"] => Ok(
                json!({"apiVersion": "v1", "kind": "APIGroupList", "groups": Value::from_iter(self.groups())}),
            ),
            ["apis", group] => {
                self.groups().find(|found| found["name"] == group).ok_or_else(Stop::unknown_path)
            }
            ["api", _] | ["apis", _, _] => in_version(path).map(|resources| resource_list(&resources)),
            ["openapi", "v3", _, ..] => {
                in_version(&path["/openapi/v3".len()..]).map(|resources| schemas(&resources))
            }
            _ => Err(Stop::NotModelled("that path".into())),
        }
    }

    fn groups(&self) -> impl Iterator<Item = Value> {
        let mut groups = BTreeMap::<&str, BTreeSet<&str>>::new();
        for resource in self.served().filter(|resource| !resource.group.is_empty()) {
            groups.entry(&resource.group).or_default().insert(resource.version());
        }
        groups.into_iter().map(|(name, versions)| {
            let mut versions = Vec::from_iter(versions);
            versions.sort_by_key(|version| std::cmp::Reverse(kube::core::Version::parse(version).priority()));
            let versions = Vec::from_iter(
                versions
                    .iter()
                    .map(|version| json!({"groupVersion": format!("{name}/{version}"), "version": version})),
            );
            json!({"name": name, "preferredVersion": versions.first(), "versions": versions})
        })
    }
}

fn resource_list(resources: &[&Resource]) -> Value {
    let entries = resources.iter().flat_map(|Resource { plural, kind, is_namespaced, subresources, .. }| {
        let subresources = subresources.iter().map(move |name| (format!("{plural}/{name}"), &["get", "patch", "update"][..]));
        [(plural.clone(), &VERBS[..])].into_iter().chain(subresources).map(move |(name, verbs)| {
            json!({"name": name, "singularName": "", "kind": kind, "namespaced": is_namespaced, "verbs": verbs})
        })
    });
    let api_version = resources.first().map(|resource| &resource.api_version);
    json!({"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": api_version, "resources": Value::from_iter(entries)})
}

fn schemas(resources: &[&Resource]) -> Value {
    let mut schemas = BTreeMap::new();
    for resource in resources {
        let name = resource.schema.reference.clone().unwrap_or_else(|| resource.to_string());
        built_in::collect_definitions(
            if resource.crd.is_some() { built_in::OBJECT_META } else { &name },
            &mut schemas,
        );
        let root = schemas.entry(name).or_default();
        if let Some(crd) = &resource.crd {
            root.clone_from(&crd.schema);
            add_object_fields(root, true);
        }
        root["x-kubernetes-group-version-kind"] =
            json!([{"group": resource.group, "version": resource.version(), "kind": resource.kind}]);
    }
    let mut document = json!({"components": {}});
    document["components"]["schemas"] = schemas.into_iter().collect();
    document
}
