//! Fixtures that the unit tests share.

use std::sync::Arc;

use k8s_openapi::api::core::v1::ConfigMap;
use proptest::test_runner::{Config, RngSeed};
use serde_json::json;

use crate::{
    cache::{Decoder, Parser, Record},
    types::ObjectKey,
};

/// A proptest configuration that generates the same cases on every run, unless `PROPTEST_RNG_SEED` is set.
pub(crate) fn seeded(cases: u32) -> Config {
    let config = Config { cases, failure_persistence: None, ..Config::default() };
    match config.rng_seed {
        RngSeed::Random => Config { rng_seed: RngSeed::Fixed(1), ..config },
        RngSeed::Fixed(_) => config,
    }
}

/// Even and odd names lie in different namespaces.
pub(crate) fn key(name: u8) -> ObjectKey {
    ObjectKey::new(Some(&format!("space-{}", name % 2)), &format!("name-{name}"))
}

/// A ConfigMap with `group` in its data and its labels. With no group, it does not decode.
pub(crate) fn record(name: u8, uid: &str, version: u64, group: Option<u8>) -> Arc<Record> {
    let key = key(name);
    let metadata = json!({
        "namespace": key.namespace(), "name": key.name(), "uid": uid, "resourceVersion": version.to_string(),
        "labels": group.map(|group| json!({"group": group.to_string()})),
    });
    let group = group.map_or(json!(false), |group| json!(group.to_string()));
    let object = json!({"metadata": metadata, "data": {"group": group}});
    Arc::new(Parser::new("test").parse(&object.to_string()).unwrap())
}

pub(crate) fn groups_of(object: &ConfigMap) -> Vec<ObjectKey> {
    object.data.iter().flatten().map(|(_, group)| ObjectKey::new(None, group)).collect()
}

pub(crate) fn grouping_decoder() -> Decoder {
    let mut decoder = Decoder::of::<ConfigMap>();
    decoder.add_grouping(Box::new(|object| groups_of(object.downcast_ref().unwrap())));
    decoder
}
