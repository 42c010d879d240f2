//! Explains a change that the server refuses even after a repair, and works out what `recreate` needs to know about it.

use serde_json::Value;

use super::{Apply, repair::Repair};
use crate::{
    diff::{Difference, FieldPath, Mismatch, PathElement, compare::name_fields},
    types::ClusterError,
};

/// At most so many fields are tried one by one, to find those that cannot change.
const MAX_TRIED: usize = 8;

pub(crate) struct Refusal {
    pub(crate) error: ClusterError,
    /// Present if the change itself is refused. Says whether the hook wants something other than at the last write.
    pub(crate) is_newly_desired: Option<bool>,
}

impl From<ClusterError> for Refusal {
    fn from(error: ClusterError) -> Self {
        Self { error, is_newly_desired: None }
    }
}

impl Apply<'_> {
    /// `merged` is the object with our change. `kept_as_stored` lists the fields that admission has rewritten, if those
    /// are known.
    pub(super) async fn refusal(
        &self,
        error: ClusterError,
        repair: &Repair<'_>,
        merged: &Value,
        differences: &[Difference],
        kept_as_stored: Option<&[Difference]>,
    ) -> Refusal {
        let is_kept =
            |found: &Difference| kept_as_stored.into_iter().flatten().any(|kept| kept.path == found.path);
        let changes = Vec::from_iter(
            differences.iter().filter(|found| found.desired != found.stored && !is_kept(found)),
        );
        let recorded = self.stored_fingerprint(repair.stored);
        // No stored hash covers a Secret's data, or a child of an earlier release. There, a difference counts as a
        // change by the hook only if it is known that neither admission nor another manager has caused it.
        let is_the_hooks = |change: &&Difference| {
            let is_covered =
                recorded.is_some() && !(self.target.kind.is_secret() && change.path.is_under("data"));
            let is_theirs = change.mismatch == Mismatch::Unowned && repair.others.touches(&change.path);
            kept_as_stored.is_some() && !(is_covered || is_theirs || change.path.is_under("metadata"))
        };
        let is_newly_desired = recorded.is_some_and(|recorded| recorded.desired != self.public_hash())
            || changes.iter().any(is_the_hooks);
        let forbidden = forbidden_among(changes, &error, repair, merged).await;
        Refusal { error: with_remedy(error, &forbidden), is_newly_desired: Some(is_newly_desired) }
    }
}

/// The changes to immutable fields. The server often names only the whole `spec`, so each field in it is tried alone.
async fn forbidden_among<'d>(
    mut changes: Vec<&'d Difference>,
    error: &ClusterError,
    repair: &Repair<'_>,
    merged: &Value,
) -> Vec<&'d Difference> {
    let immutable = Vec::from_iter(
        error.refused.iter().filter(|field| field.is_immutable).map(|field| FieldPath::parse(&field.path)),
    );
    changes.retain(|change| immutable.iter().any(|field| field.overlaps(&change.path)));
    let field_of = |change: &Difference| {
        let fields = change.path.0.iter().take_while(|element| matches!(element, PathElement::Field(_)));
        FieldPath(fields.cloned().collect())
    };
    let mut fields = Vec::from_iter(changes.iter().map(|change| field_of(change)));
    fields.dedup();
    for field in fields.iter().filter(|_| (2..=MAX_TRIED).contains(&fields.len())) {
        let mut object = repair.stored.clone();
        match field.get(merged) {
            Some(value) => field.set(&mut object, value.clone()),
            None => field.remove(&mut object),
        }
        if repair.refusal_of(&object).await.is_ok_and(|refused| refused.is_none()) {
            changes.retain(|change| field_of(change) != *field);
        }
    }
    changes
}

pub(super) fn with_remedy(error: ClusterError, forbidden: &[&Difference]) -> ClusterError {
    if !forbidden.is_empty() {
        let fields = name_fields(forbidden.iter().copied());
        error.and(format_args!("Nothing was changed, because Kubernetes forbids this change of {fields}. Keep what is stored, or use a new name"))
    } else if error.code == Some(422) && error.refused.iter().any(|field| !field.path.is_empty()) {
        error.and("Nothing was changed. Correct that field")
    } else {
        error
    }
}
