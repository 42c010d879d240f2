//! Turning one object into another version of its kind, by way of the user's `From` or `TryFrom`.

use std::{fmt, sync::Arc};

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinitionVersion;
use kube::CustomResourceExt;
use serde::Serialize;
use serde_json::{Value, json};

use super::partial;
use crate::{
    cache::entry::decode,
    client::{
        BodyFields,
        body::{drop_unset, edit_metadata},
    },
    install::schema::crd_of,
    types::{Kind, KindInfo},
};

/// A marker that is put in `selfLink`, which no API server sets any more. If the result still has the marker, the
/// user's conversion has copied the metadata.
const TRACER: &str = "operator-core/tracer";

pub(super) type ConvertFn = fn(&Value) -> Result<Value, String>;

pub(crate) struct Conversion {
    pub(crate) served: Arc<KindInfo>,
    pub(crate) stored: Arc<KindInfo>,
    /// The versions to add to the stored type's CRD.
    pub(crate) versions: Vec<CustomResourceDefinitionVersion>,
    pub(crate) to_stored: ConvertFn,
    pub(crate) to_served: ConvertFn,
}

impl Conversion {
    pub(crate) fn between<Served, Stored>() -> Result<Self, String>
    where
        Served: Kind + CustomResourceExt + Serialize + TryFrom<Stored, Error: fmt::Display>,
        Stored: Kind + CustomResourceExt + Serialize + TryFrom<Served, Error: fmt::Display>,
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
            to_stored: convert_any::<Served, Stored>,
            to_served: convert_any::<Stored, Served>,
        })
    }
}

impl fmt::Display for Conversion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, between {} and {}", self.stored, self.served.version(), self.stored.version())
    }
}

/// Converts `object` from `A` to `B`. The metadata is preserved, except for the conversion's edits to labels and
/// annotations.
pub fn convert<A: Kind, B: Kind + Serialize + TryFrom<A, Error: fmt::Display>>(
    object: &Value,
) -> Result<Value, String> {
    let mut typed = decode::<A>(&object.to_string(), &KindInfo::of::<A>())
        .map_err(|error| format!("it does not decode: {error}"))?;
    typed.meta_mut().self_link = Some(TRACER.into());
    Ok(as_version_of::<B>(fields_of(&B::try_from(typed).map_err(|error| error.to_string())?)?, object))
}

/// Like [`convert`], but also accepts the [`partial`] copy that the API server makes during a server-side apply.
fn convert_any<
    A: Kind + CustomResourceExt + Serialize + TryFrom<B, Error: fmt::Display>,
    B: Kind + Serialize + TryFrom<A, Error: fmt::Display>,
>(
    object: &Value,
) -> Result<Value, String> {
    convert::<A, B>(object).or_else(|failure| {
        if !decode::<A>(&object.to_string(), &KindInfo::of::<A>())
            .is_err_and(|error| partial::is_partial(object, &error))
        {
            return Err(failure);
        } else if object["spec"].is_null() {
            // Without a spec, the copy has no field that could be lost. An apply to the main resource does not write
            // the status.
            return Ok(as_version_of::<B>(BodyFields::new(), object));
        }
        let schema = &json!(crd_of::<A>()?)["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
        partial::convert(object, schema, convert::<A, B>, convert::<B, A>)
    })
}

fn as_version_of<B: Kind>(mut fields: BodyFields, original: &Value) -> Value {
    restore_metadata(&mut fields, &original["metadata"]);
    fields.insert("apiVersion".into(), json!(B::api_version(&())));
    fields.insert("kind".into(), json!(B::kind(&())));
    fields.into()
}

/// Serializes `object` without its nulls, unless dropping them would change how it decodes.
fn fields_of<K: Kind + Serialize>(object: &K) -> Result<BodyFields, String> {
    let Value::Object(whole) = serde_json::to_value(object).map_err(|error| error.to_string())? else {
        return Err("the result does not serialize as an object".into());
    };
    let mut lean = whole.clone();
    drop_unset(&mut lean);
    let read_back = K::deserialize(&lean).and_then(serde_json::to_value);
    Ok(if read_back.is_ok_and(|read_back| read_back.as_object() == Some(&whole)) { lean } else { whole })
}

fn restore_metadata(converted: &mut BodyFields, original: &Value) {
    edit_metadata(converted, |metadata| {
        let theirs = std::mem::replace(metadata, original.as_object().cloned().unwrap_or_default());
        let was_passed_on = theirs.get("selfLink").is_some_and(|link| link == TRACER);
        for name in ["labels", "annotations"] {
            // If the conversion built fresh metadata, a missing label or annotation was not removed on purpose, so keep
            // it.
            let kept = metadata.remove(name).filter(|_| !was_passed_on);
            let all = BodyFields::from_iter(
                kept.iter().chain(theirs.get(name)).filter_map(Value::as_object).flat_map(BodyFields::clone),
            );
            metadata.extend((!all.is_empty()).then(|| (name.into(), all.into())));
        }
    });
}
