//! Checks that no field is lost between two versions of a kind. The checks convert objects as the conversion webhook
//! does, and need no cluster.

mod samples;

use std::fmt::Display;

use kube::CustomResourceExt;
use operator_core::{Kind, inspection};
use serde::Serialize;
use serde_json::{Value, json};

use crate::{
    error::{Error, Result},
    naming,
};

const SAMPLES: u64 = 200;

/// Converts objects from each of two versions to the other and back, and fails if one comes back changed.
///
/// The objects are generated from each version's schema, and are the same on every run. They respect the schema's
/// types, ranges, lengths and common formats, but not its patterns or validation rules. An object that the Rust type or
/// the first `TryFrom` rejects is skipped. If every object is skipped, or a conversion relies on a validation rule,
/// pass your own objects to [`check_round_trip`].
pub fn check_conversions<A, B>() -> Result
where
    A: Kind + CustomResourceExt + Serialize + TryFrom<B, Error: Display>,
    B: Kind + CustomResourceExt + Serialize + TryFrom<A, Error: Display>,
{
    check_samples::<A, B>().and_then(|()| check_samples::<B, A>())
}

/// Converts `object` to the version `Other` and back, as in `check_round_trip::<v1::Backup, _>(&old)`. Fails if either
/// conversion fails, or if the object comes back changed.
pub fn check_round_trip<Other, K>(object: &K) -> Result
where
    K: Kind + Serialize + TryFrom<Other, Error: Display>,
    Other: Kind + Serialize + TryFrom<K, Error: Display>,
{
    let object = naming::to_json(object)?;
    let there = inspection::convert::<K, Other>(&object)
        .map_err(|error| failure::<K, Other>(&object, &format!("it is refused: {error}")))?;
    check_way_back::<K, Other>(&object, &there)
}

fn check_samples<K, Other>() -> Result
where
    K: Kind + CustomResourceExt + Serialize + TryFrom<Other, Error: Display>,
    Other: Kind + Serialize + TryFrom<K, Error: Display>,
{
    let crd = json!(inspection::crd_of::<K>().map_err(Error)?);
    let (mut converted, mut refusal) = (0, String::new());
    for seed in 0..SAMPLES {
        let mut object = samples::object_of(&crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"], seed);
        (object["apiVersion"], object["kind"]) = (json!(K::api_version(&())), json!(K::kind(&())));
        object["metadata"] = json!({"name": "sample", "labels": {"a": "b"}, "annotations": {"c": "d"}});
        let typed = naming::decode::<K>(&object).and_then(|typed| naming::to_json(&typed));
        match typed.and_then(|object| Ok((inspection::convert::<K, Other>(&object).map_err(Error)?, object)))
        {
            Ok((there, object)) => check_way_back::<K, Other>(&object, &there).map(|()| converted += 1)?,
            Err(error) => refusal = error.0,
        }
    }
    if converted == 0 {
        let (kind, version) = (K::kind(&()), K::version(&()));
        return Err(Error(format!(
            "no {kind} of {version} that was made up converts ({refusal}). Pass objects of your own to `check_round_trip`"
        )));
    }
    Ok(())
}

fn check_way_back<K, Other: Kind>(object: &Value, there: &Value) -> Result
where
    K: Kind + Serialize + TryFrom<Other, Error: Display>,
{
    let back = inspection::convert::<Other, K>(there)
        .map_err(|error| failure::<K, Other>(object, &format!("it is refused on the way back: {error}")))?;
    let mut lines = Vec::new();
    differences("", object, &naming::to_json(&naming::decode::<K>(&back)?)?, &mut lines);
    if lines.is_empty() {
        Ok(())
    } else {
        Err(failure::<K, Other>(object, &format!("it comes back changed:\n- {}", lines.join("\n- "))))
    }
}

fn differences(path: &str, sent: &Value, back: &Value, lines: &mut Vec<String>) {
    match (sent, back) {
        (Value::Object(one), Value::Object(other)) => {
            for name in one.keys().chain(other.keys().filter(|name| !one.contains_key(*name))) {
                differences(&format!("{path}.{name}"), &sent[name], &back[name], lines);
            }
        }
        _ if sent == back => {}
        _ => lines.push(format!("{} was {sent}, and is {back}", path.trim_start_matches('.'))),
    }
}

fn failure<K: Kind, Other: Kind>(object: &Value, problem: &str) -> Error {
    let shown = serde_saphyr::to_string(object).unwrap_or_else(|_| object.to_string());
    let (kind, from, to) = (K::kind(&()), K::version(&()), Other::version(&()));
    Error(format!(
        "a {kind} does not go from {from} to {to} and back: {problem}\n\nThe object:\n\n{}",
        shown.trim_end()
    ))
}
