//! The annotations that the framework adds to an apply: those that mark a child, and the fingerprint.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{Apply, Comparison};
use crate::{
    cache::Record,
    client::{BodyFields, Call, Patch},
    diff::{Difference, FieldPath, Fingerprint, fingerprint},
    write::{
        at_rest::{Annotation, FINGERPRINT_PREFIX},
        attempt::{Attempt, Guard},
    },
};

/// An annotation that goes with each write of a child.
pub(crate) struct ChildAnnotation {
    pub(crate) key: &'static str,
    pub(crate) value: String,
    /// Whether a missing annotation is reason enough to write the child.
    pub(crate) is_urgent: bool,
}

pub(crate) fn annotation_path(key: &str) -> FieldPath {
    FieldPath::of_fields(["metadata", "annotations", key])
}

impl Apply<'_> {
    /// The desired object with our own annotations.
    ///
    /// If the stored object has a fingerprint, the server will probably rewrite the same fields again. So the new
    /// fingerprint goes with the apply, and needs no write of its own.
    pub(super) fn annotated(&self, Comparison { stored, desired, .. }: &Comparison) -> Value {
        let (mut desired, last) = (Value::clone(desired), self.stored_fingerprint(stored));
        self.marks.iter().for_each(|mark| annotation_path(mark.key).set(&mut desired, json!(mark.value)));
        if last.is_some() || self.records_desired {
            let fingerprint = Fingerprint {
                desired: self.public_hash(),
                differences: last.map_or(0, |last| last.differences),
            };
            annotation_path(&self.target.fingerprint_key()).set(&mut desired, json!(fingerprint.to_string()));
        }
        desired
    }

    pub(super) fn stored_fingerprint(&self, stored: &Value) -> Option<Fingerprint> {
        annotation_path(&self.target.fingerprint_key()).get(stored)?.as_str()?.parse().ok()
    }

    /// The fingerprint to store in the annotation, or `None` if it would depend on a Secret's data.
    fn public_fingerprint(&self, rewrites: &[&Difference]) -> Option<Fingerprint> {
        let is_secret =
            self.target.kind.is_secret() && rewrites.iter().any(|rewrite| rewrite.path.is_under("data"));
        (!is_secret).then(|| Fingerprint {
            desired: self.public_hash(),
            differences: fingerprint::hash_paths(rewrites.iter().copied()),
        })
    }

    pub(super) fn annotation(
        &self,
        current: &Record,
        Comparison { stored, differences, .. }: &Comparison,
    ) -> Annotation {
        let patched = current.updated_by(&self.target.manager, false);
        let rewrites = self.target.rewrites_among(differences);
        match (self.public_fingerprint(&rewrites), self.stored_fingerprint(stored)) {
            (None, _) => Annotation::Unusable,
            // We have patched in a fingerprint before, and a webhook has dropped it.
            (_, None) if patched.is_some_and(|patched| patched.mentions(FINGERPRINT_PREFIX)) => {
                Annotation::Unusable
            }
            (expected, stored) if expected == stored && !rewrites.is_empty() => Annotation::Matches,
            _ => Annotation::Differs,
        }
    }

    /// Stores a fingerprint of `rewrites` on the object, if the object needs one. A failure here does not fail the
    /// apply.
    pub(super) async fn with_fingerprint(&self, reply: Arc<Record>, rewrites: &[Difference]) -> Arc<Record> {
        let Some(fingerprint) =
            self.public_fingerprint(&Vec::from_iter(rewrites)).filter(|_| !rewrites.is_empty())
        else {
            return reply;
        };
        let (key, fingerprint) = (self.target.fingerprint_key(), fingerprint.to_string());
        if reply.annotation(&key).as_ref() == Some(&fingerprint) {
            return reply;
        }
        let patch = BodyFields::from_iter([("metadata".into(), json!({"annotations": {key: fingerprint}}))]);
        let call = Call::Patch(Patch::Merge(Guard::Uid.body(patch, Some(&reply))));
        match Box::pin(Attempt::on_any_version(&self.target, reply.clone()).send(call, &[])).await {
            Ok(annotated) => annotated.map_or(reply, |annotated| annotated.record().clone()),
            Err(error) => {
                tracing::debug!(
                    "{error}. So the object has no fingerprint, and is written once more after a restart"
                );
                reply
            }
        }
    }
}
