//! The built-in kinds of Kubernetes 1.34.
//!
//! `kinds.txt` and `schemas.txt` hold what a real API server publishes in its discovery and OpenAPI documents. The test
//! `built_in` compares them with a real server, and writes them again if `BUILT_IN=overwrite` is set. What the server
//! does without publishing it is in [`defaults`], [`quantity`] and [`rules`].

pub(super) mod defaults;
pub(super) mod quantity;
pub(super) mod rules;

use std::{
    collections::BTreeMap,
    sync::{Arc, LazyLock, OnceLock},
};

use serde_json::Value;

use super::{resources::Resource, schema::Schema};

pub(super) const OBJECT_META: &str = "meta.v1.ObjectMeta";

/// Each definition's name, its JSON, and its schema once that has been needed.
static DEFINITIONS: LazyLock<BTreeMap<&str, (&str, OnceLock<Schema>)>> = LazyLock::new(|| {
    let lines = include_str!("schemas.txt").lines().filter_map(|line| line.split_once(' '));
    lines.map(|(name, json)| (name, (json, OnceLock::new()))).collect()
});

/// A line has the API version, the kind, the plural, the scope, the name of the definition, and the subresources.
pub(super) static RESOURCES: LazyLock<Vec<Arc<Resource>>> = LazyLock::new(|| {
    let resource = |line: &str| {
        let words = Vec::from_iter(line.split(' '));
        let [api_version, kind, plural, scope, definition, subresources @ ..] = &words[..] else {
            return None;
        };
        let mut schema = Schema::default();
        schema.reference = Some((*definition).into());
        Some(Arc::new(Resource::new([api_version, kind, plural, scope], subresources, schema)))
    };
    include_str!("kinds.txt").lines().filter_map(resource).collect()
});

pub(super) fn definition(name: &str) -> Option<&'static Schema> {
    let (name, (json, schema)) = DEFINITIONS.get_key_value(name)?;
    Some(schema.get_or_init(|| {
        let mut schema: Schema = serde_json::from_str(json).unwrap_or_default();
        schema.name = name;
        schema
    }))
}

/// Adds the definition with this name to `found`, and every definition that it refers to.
pub(super) fn collect_definitions(name: &str, found: &mut BTreeMap<String, Value>) {
    let Some((json, _)) = DEFINITIONS.get(name).filter(|_| !found.contains_key(name)) else { return };
    found.insert(name.into(), serde_json::from_str(json).unwrap_or_default());
    for rest in json.split(r#""$ref":""#).skip(1) {
        collect_definitions(rest.split('"').next().unwrap_or_default(), found);
    }
}
