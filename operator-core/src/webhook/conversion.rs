//! Turning one object into another version of its kind, by way of the user's `From` or `TryFrom`.

use std::{fmt, sync::Arc};

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinitionVersion;
use kube::CustomResourceExt;
use serde::Serialize;
use serde_json::{Value, json};

use crate::{
    cache::entry::{DecodeError, decode},
    client::body::{Fields, drop_unset, edit_metadata},
    diff::{field_set::FieldSet, path::PathElement},
    install::schema::crd_of,
    vocabulary::kind::{Kind, KindInfo},
};

/// No server sets `selfLink` any more. If this comes back, the user's function has passed the metadata on.
const TRACER: &str = "operator-core/tracer";

type Step = fn(&Value) -> Result<Value, String>;

pub(crate) struct Conversion {
    pub(crate) served: Arc<KindInfo>,
    pub(crate) stored: Arc<KindInfo>,
    /// What the CRD gains.
    pub(crate) versions: Vec<CustomResourceDefinitionVersion>,
    pub(crate) to_stored: Step,
    pub(crate) to_served: Step,
}

impl Conversion {
    pub(crate) fn between<Served, Stored>() -> Result<Self, String>
    where
        Served: Kind + CustomResourceExt + Serialize + TryFrom<Stored, Error: fmt::Display>,
        Stored: Kind + Serialize + TryFrom<Served, Error: fmt::Display>,
    {
        let (served, stored) = (KindInfo::of::<Served>(), KindInfo::of::<Stored>());
        if served == stored
            || (KindInfo { api_version: stored.api_version.clone(), ..(*served).clone() }) != *stored
        {
            return Err(format!(
                "{} in {} is not another version of {} in {}. Give the two the same group, kind, plural and scope, and different versions",
                served.kind, served.api_version, stored.kind, stored.api_version
            ));
        }
        let mut versions = crd_of::<Served>()?.spec.versions;
        versions.iter_mut().for_each(|version| version.storage = false);
        Ok(Self {
            served,
            stored,
            versions,
            to_stored: convert::<Served, Stored>,
            to_served: convert::<Stored, Served>,
        })
    }
}

impl fmt::Display for Conversion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, between {} and {}", self.stored, self.served.version(), self.stored.version())
    }
}

/// `object`, which is an `A`, as a `B`. It keeps its metadata, but for labels and annotations that the conversion edits.
pub fn convert<A: Kind, B: Kind + Serialize + TryFrom<A, Error: fmt::Display>>(
    object: &Value,
) -> Result<Value, String> {
    let mut fields = match decode::<A>(&object.to_string(), &KindInfo::of::<A>()) {
        Ok(mut typed) => {
            typed.meta_mut().self_link = Some(TRACER.into());
            fields_of(&B::try_from(typed).map_err(|error| error.to_string())?)?
        }
        Err(error) if is_scratch_copy(object, &error) => Fields::new(),
        Err(error) => return Err(format!("it does not decode: {error}")),
    };
    restore_metadata(&mut fields, &object["metadata"]);
    fields.insert("apiVersion".into(), json!(B::api_version(&())));
    fields.insert("kind".into(), json!(B::kind(&())));
    Ok(fields.into())
}

/// To work out what an apply removes, the API server takes fields out of a copy, required ones too, and has the rest
/// converted. It then fills the gaps from the whole object, so the metadata is answer enough. Such a copy lacks a
/// field that its own `managedFields` have. An object that never had the field must not lose the others.
fn is_scratch_copy(object: &Value, error: &DecodeError) -> bool {
    fn lacks(value: &Value, managed: &FieldSet, missing: &str) -> bool {
        managed.children().any(|(spelling, managed)| {
            let element = PathElement::parse(spelling);
            element
                .get(value)
                .map_or(element == PathElement::field(missing), |value| lacks(value, managed, missing))
        })
    }
    let Some(missing) = error.problem.strip_prefix("missing field ").map(|name| name.trim_matches('`'))
    else {
        return false;
    };
    let mut entries = object["metadata"]["managedFields"].as_array().into_iter().flatten();
    (object["spec"].is_null() && missing == "spec")
        || entries.any(|entry| {
            entry["apiVersion"] == object["apiVersion"]
                && lacks(object, &FieldSet::parse(&entry["fieldsV1"].to_string()), missing)
        })
}

/// With no nulls, unless one of them means more than `None`.
fn fields_of<K: Kind + Serialize>(object: &K) -> Result<Fields, String> {
    let Value::Object(whole) = serde_json::to_value(object).map_err(|error| error.to_string())? else {
        return Err("the result does not serialize as an object".into());
    };
    let mut lean = whole.clone();
    drop_unset(&mut lean);
    let read_back = K::deserialize(&lean).and_then(serde_json::to_value);
    Ok(if read_back.is_ok_and(|read_back| read_back.as_object() == Some(&whole)) { lean } else { whole })
}

fn restore_metadata(converted: &mut Fields, original: &Value) {
    edit_metadata(converted, |metadata| {
        let theirs = std::mem::replace(metadata, original.as_object().cloned().unwrap_or_default());
        let was_passed_on = theirs.get("selfLink").is_some_and(|link| link == TRACER);
        for name in ["labels", "annotations"] {
            // A function that built its result afresh has not removed anything.
            let kept = metadata.remove(name).filter(|_| !was_passed_on);
            let all = Fields::from_iter(
                kept.iter().chain(theirs.get(name)).filter_map(Value::as_object).flat_map(Fields::clone),
            );
            metadata.extend((!all.is_empty()).then(|| (name.into(), all.into())));
        }
    });
}
