//! Repairs an object whose other fields block our change: a default, an edit by hand, or an old manager's field.
//!
//! The server and its webhooks validate our fields together with everyone else's, so they can refuse an apply that is
//! valid in itself. Dry runs find a minimal set of fields to remove along with our change. Nothing here stores
//! anything.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::{
    cache::Record,
    client::Call,
    diff::{
        Difference, FieldPath, FieldSet, Schema,
        compare::{compare, is_zero},
        foreign::{removable_parts, without},
    },
    types::{ClusterError, ErrorKind, ObjectKey, RefusedField},
    write::{attempt::Guard, target::Target},
};

/// The server validates in stages, so one removal can bring the next refusal to light.
const MAX_ROUNDS: usize = 4;

/// Refusals about size are never repaired, because that would remove others' data to make room for ours.
const ABOUT_SIZE: [&str; 2] = ["FieldValueTooLong", "FieldValueTooMany"];

/// One object, and the change that the server has refused for it.
pub(super) struct Repair<'a> {
    pub(super) target: &'a Target<'a>,
    pub(super) current: &'a Record,
    pub(super) stored: &'a Value,
    pub(super) desired: &'a Value,
    /// What all other managers own.
    pub(super) others: &'a FieldSet,
    pub(super) schema: Schema<'a>,
}

/// The object with our change, and without the fields that blocked the change.
pub(super) struct Repaired {
    pub(super) object: Value,
    pub(super) removed: Vec<FieldPath>,
}

impl Repair<'_> {
    /// Finds fields to remove from `merged`, the stored object with our change. `None` if no removal makes the server
    /// accept it.
    pub(super) async fn find(&self, mut merged: Value) -> Result<Option<Repaired>, ClusterError> {
        let mut removed = Vec::new();
        for _ in 0..MAX_ROUNDS {
            let Some(refused) = self.refusal_of(&merged).await? else {
                return Ok(Some(Repaired { object: merged, removed }));
            };
            if refused.is_empty() || refused.iter().any(|field| ABOUT_SIZE.contains(&&*field.reason)) {
                break;
            }
            let fields = Vec::from_iter(refused.iter().map(|field| FieldPath::parse(&field.path)));
            let mut parts = removable_parts(&merged, self.desired, self.others, self.schema, &fields);
            // Never remove the replica count, since an autoscaler's value would be reset to the default.
            let replicas = self.target.replicas_path();
            parts.retain(|part| replicas.as_ref().is_none_or(|replicas| !replicas.0.starts_with(&part.0)));
            let Some(needed) = self.least_removal(&merged, &parts, &causes_of(&refused)).await? else {
                break;
            };
            merged = without(&merged, &needed);
            removed.extend(needed.into_iter().cloned());
        }
        Ok(None)
    }

    /// A minimal set of `parts` whose removal ends all of `causes`. Parts that come earlier are preferred.
    async fn least_removal<'p>(
        &self,
        merged: &Value,
        parts: &'p [FieldPath],
        causes: &BTreeSet<(String, String)>,
    ) -> Result<Option<Vec<&'p FieldPath>>, ClusterError> {
        let mut needed = Vec::new();
        if parts.is_empty() || !self.ends(causes, without(merged, &Vec::from_iter(parts))).await? {
            return Ok(None);
        }
        // Invariant: removing `needed` and the first `enough` parts suffices. Bisection finds the last of those parts
        // that is required.
        let mut enough = parts.len();
        loop {
            let mut too_few = 0;
            while too_few + 1 < enough {
                // Try the first part alone, since it is nearest to the refused field and is usually the cause.
                let count = if too_few == 0 { 1 } else { too_few.midpoint(enough) };
                let removed = Vec::from_iter(parts.iter().take(count).chain(needed.iter().copied()));
                if self.ends(causes, without(merged, &removed)).await? {
                    enough = count;
                } else {
                    too_few = count;
                }
            }
            enough -= 1;
            needed.extend(parts.get(enough));
            if enough == 0 || self.ends(causes, without(merged, &needed)).await? {
                return Ok(Some(needed));
            }
        }
    }

    async fn ends(&self, causes: &BTreeSet<(String, String)>, object: Value) -> Result<bool, ClusterError> {
        Ok(self.refusal_of(&object).await?.is_none_or(|refused| causes_of(&refused).is_disjoint(causes)))
    }

    /// The fields that the server refuses in a dry run of `object`, or `None` if it would store the object.
    pub(super) async fn refusal_of(
        &self,
        object: &Value,
    ) -> Result<Option<Box<[RefusedField]>>, ClusterError> {
        let patch = Guard::Uid.json_patch(self.current, self.stored, object, &[]);
        match self.target.dry_run(Call::Patch(patch)).await {
            Ok(_) => Ok(None),
            Err(error)
                if matches!(error.kind(), ErrorKind::Invalid | ErrorKind::Forbidden | ErrorKind::Denied) =>
            {
                Ok(Some(error.refused))
            }
            Err(error) => Err(error),
        }
    }
}

/// The path and reason of each refused field. Paths leave out list indexes, because a removal shifts those.
fn causes_of(refused: &[RefusedField]) -> BTreeSet<(String, String)> {
    let field_names = |path| Vec::from_iter(FieldPath::parse(path).names()).join(".");
    refused.iter().map(|field| (field_names(&field.path), field.reason.clone())).collect()
}

impl Target<'_> {
    /// The fields of `desired` that `stored` holds just as the server would make them for a new object.
    ///
    /// Admission may extend a field only on creation, and the field may then be immutable. Sending our own value again
    /// is refused, although we want no change. A dry-run creation under a random name finds such fields. `None` if the
    /// server would not create the object.
    pub(super) async fn rewritten_on_creation(
        &self,
        desired: &Value,
        stored: &Value,
    ) -> Option<Vec<Difference>> {
        let name = self.key.name();
        let stem = name.get(..name.floor_char_boundary(name.len().saturating_sub(5)))?;
        let free_name = String::from_iter(
            stem.chars().chain(std::iter::repeat_with(|| self.cx.env().random().lowercase()).take(5)),
        );
        let probe = Target::named(self.cx, self.kind, ObjectKey::new(self.key.namespace(), &free_name));
        let patch = probe.apply_patch(desired.clone(), None, Guard::Version);
        let created = probe.dry_run(Call::Patch(patch)).await.ok()?;
        let mut rewrites =
            compare(desired, &probe.json_of(&created).ok()?, &probe.applied_fields(&created, false));
        rewrites.retain(|rewrite| rewrite.path.get(stored) == rewrite.stored.as_ref());
        Some(rewrites)
    }
}

/// Gives the fields that [`rewritten_on_creation`](Target::rewritten_on_creation) has found their stored values.
pub(super) fn keep_as_stored(body: &mut Value, rewrites: &[Difference]) {
    for rewrite in rewrites.iter().filter(|rewrite| !rewrite.desired.as_ref().is_some_and(is_zero)) {
        match &rewrite.stored {
            Some(stored) => rewrite.path.set(body, stored.clone()),
            None => rewrite.path.remove(body),
        }
    }
}
