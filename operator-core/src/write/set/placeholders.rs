//! Leaves out the fields of an add-on's YAML that are only there for another program to fill in.
//!
//! `kubectl apply` sends such a field once. A set would put it back whenever it changes, and so fight that program for
//! good.

use serde_json::Value;

use crate::{
    cache::Record,
    client::{BodyFields, body},
    diff::{FieldPath, PathElement},
    types::KindInfo,
};

/// `desired` without the placeholders that someone else has filled in `stored`, after `manager` had applied it.
pub(super) fn without_filled(
    kind: &KindInfo,
    desired: BodyFields,
    stored: Option<&Record>,
    manager: &str,
) -> BodyFields {
    let mut desired = Value::Object(desired);
    let paths = placeholders_in(kind, &desired);
    if let Some((stored, applied)) = stored
        .filter(|_| !paths.is_empty())
        .and_then(|stored| Some((stored, stored.applied_by(manager, false)?)))
    {
        let (ours, stored) = (stored.fields_of(applied), stored.field(&[]).unwrap_or_default());
        let is_filled =
            |path: &&FieldPath| !path.get(&stored).is_none_or(is_empty) && ours.at(path).is_none();
        paths.iter().filter(is_filled).for_each(|path| path.remove(&mut desired));
    }
    if kind.resource() == ("batch", "jobs") {
        // The set would create the Job again each time that it expires.
        FieldPath::of_fields(["spec", "ttlSecondsAfterFinished"]).remove(&mut desired);
    } else if kind.resource() == CLUSTER_ROLES && desired.get("aggregationRule").is_some() {
        // Kubernetes always overwrites the rules of an aggregated role.
        FieldPath::of_fields(["rules"]).remove(&mut desired);
    }
    body::into_fields(desired)
}

const CLUSTER_ROLES: (&str, &str) = ("rbac.authorization.k8s.io", "clusterroles");

/// Each `caBundle`, which a certificate's issuer injects, and each empty value of a Secret.
fn placeholders_in(kind: &KindInfo, desired: &Value) -> Vec<FieldPath> {
    let field = PathElement::field;
    match kind.resource() {
        ("admissionregistration.k8s.io", _) => {
            let webhooks = desired["webhooks"].as_array().into_iter().flatten();
            let items = webhooks.map(|webhook| PathElement::of_item(webhook, &["name".into()]));
            items
                .map(|item| {
                    FieldPath(vec![field("webhooks"), item, field("clientConfig"), field("caBundle")])
                })
                .collect()
        }
        ("apiextensions.k8s.io", _) if desired["spec"].get("conversion").is_some() => {
            vec![FieldPath::of_fields(["spec", "conversion", "webhook", "clientConfig", "caBundle"])]
        }
        ("apiregistration.k8s.io", _) => vec![FieldPath::of_fields(["spec", "caBundle"])],
        ("", "secrets") => {
            let empty =
                desired["data"].as_object().into_iter().flatten().filter(|(_, value)| is_empty(value));
            empty.map(|(key, _)| FieldPath::of_fields(["data", key])).collect()
        }
        _ => Vec::new(),
    }
}

fn is_empty(value: &Value) -> bool {
    value.is_null() || value == ""
}
