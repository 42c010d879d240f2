//! Writing a status.
//!
//! A status is written by server-side apply, unless an apply would drop other controllers' entries from an atomic list,
//! or cannot be guarded. The write is then a JSON Patch of our own fields. [`plan`] chooses between the two, after it
//! has stamped the [`conditions`] and examined the [`shared_lists`], whose items [`entries`] matches up. [`outdated`]
//! tells whether a status still fits a newer object. [`error_condition`] shows a hook's error as a condition, and
//! [`ready_condition`] shows how each of its runs has ended.

mod conditions;
mod entries;
mod error_condition;
pub(crate) mod outdated;
mod plan;
pub(crate) mod ready_condition;
mod shared_lists;

use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Value, json};

use self::plan::{Obstacle, Planner, StatusFields, StatusPlan};
pub(crate) use self::shared_lists::SharedList;
use super::{
    at_rest::{Annotation, DesiredState},
    attempt::{Attempt, Guard},
    fight::Repeat,
    target::Target,
};
use crate::{
    cache::Record,
    client::Call,
    diff::{Difference, FieldPath, FieldSet, KindSchema, Mismatch, fingerprint, unchanged},
    term::WriteType,
    types::{ClusterError, ErrorKind, managers},
};

/// A status, and the object that it was worked out for.
pub(crate) struct StatusWrite<'a> {
    pub(crate) target: &'a Target<'a>,
    pub(crate) uid: &'a str,
    pub(crate) generation: Option<i64>,
    /// A JSON object.
    pub(crate) status: Value,
    pub(crate) shared_lists: &'a [SharedList],
    /// Whether `status` has only the conditions that the runtime shows. Missing required fields then get placeholders.
    pub(crate) is_partial: bool,
}

impl StatusWrite<'_> {
    /// Returns the object as it is afterwards.
    ///
    /// `check` is called before each request. It gets the object, the fields that the write would replace, and the
    /// status to be sent.
    pub(crate) async fn send(
        &self,
        check: impl Fn(&Record, &dyn Fn() -> FieldSet, &Value) -> Result<(), ClusterError>,
    ) -> Result<Arc<Record>, ClusterError> {
        match self.target.newest_known().await? {
            Some(current) if self.is_unchanged(&current) => {
                self.note_skip();
                Ok(current)
            }
            current => Box::pin(self.plan_and_send(Attempt::from(self.target, current), check)).await,
        }
    }

    /// Whether a quick look proves that `current` has the status, and that nothing in it is shared with others.
    fn is_unchanged(&self, current: &Record) -> bool {
        let Self { target, uid, generation, status, shared_lists, .. } = self;
        let is_only_applied = || current.managed(true).all(|entry| entry.is_apply);
        let shares_nothing =
            || shared_lists.is_empty() && target.notes(uid, WriteType::Status).conditions.is_empty();
        *current.uid == **uid && is_only_applied() && shares_nothing() && {
            let owned = target.applied_fields(current, true);
            current.read_json(|json| unchanged::has_status(json, status, *generation, &owned))
        }
    }

    async fn plan_and_send(
        &self,
        mut attempt: Attempt<'_>,
        check: impl Fn(&Record, &dyn Fn() -> FieldSet, &Value) -> Result<(), ClusterError>,
    ) -> Result<Arc<Record>, ClusterError> {
        let target = self.target;
        let (mut schema, mut is_apply_refused) = (target.known_schema(), false);
        loop {
            let (guard, current) = (attempt.guard(), attempt.basis());
            let cannot_apply = is_apply_refused || guard == Guard::Uid;
            let current =
                current.filter(|basis| *basis.uid == *self.uid).ok_or_else(|| target.stale("it is gone"))?;
            let others = attempt.managed_fields().map(|entries| {
                let is_ours = |manager: &str| {
                    manager == &*target.manager || manager == &*target.manager_with(managers::SHARED)
                };
                FieldSet::of_entries(
                    entries.iter().filter(|entry| !entry.manager.as_deref().is_some_and(is_ours)),
                )
            });
            let mut plan = match self.plan(&current, schema.as_deref(), others.as_ref(), cannot_apply)? {
                Ok(plan) => plan,
                Err(Obstacle::UnknownSchema) => {
                    schema = Some(Box::pin(target.schema()).await?);
                    continue;
                }
                Err(Obstacle::ForeignEntries(list)) => return Err(self.foreign_entries(&list)),
                Err(Obstacle::NoConditions) => {
                    let reason = "its kind has no `status.conditions`. Add that field, or remove the hook's `error_condition` or `ready_condition`";
                    return Err(target.error(ErrorKind::Invalid, reason));
                }
            };
            if plan.differences.is_empty() {
                self.note_skip();
                self.remember_conditions(&plan);
                return Ok(current);
            }
            let hash = fingerprint::hash_items([&self.status, &json!(self.generation)]);
            let replan = |record: &Record| {
                self.plan(record, schema.as_deref(), others.as_ref(), cannot_apply).ok()?.ok()
            };
            let differences_of =
                |record: &Record| replan(record).map(|plan| plan.differences).unwrap_or_default();
            let state = DesiredState { write: WriteType::Status, hash, differences: &differences_of };
            let call = || self.call(plan.desired.clone(), &plan, &current, Guard::Uid);
            target.learn_from_dropped_write(&state, &current);
            if target.is_at_rest(&state, &current, &plan.differences, Annotation::Unusable, call).await {
                self.note_skip();
                self.remember_conditions(&plan);
                return Ok(current);
            }
            match check(&current, &|| plan.affected_fields(schema.as_deref()), &plan.desired["status"]) {
                // The schema shows which fields need placeholders.
                Err(_) if self.is_partial && schema.is_none() => {
                    schema = Some(Box::pin(target.schema()).await?);
                    continue;
                }
                checked => checked?,
            }
            let repeat = Repeat {
                desired: &state,
                current: Some(&current),
                differences: &plan.differences,
                owner: None,
            };
            if target.postpones(&repeat).await {
                return Ok(current);
            }
            // A patch removes a field even if another manager owns it too, so read the other managers' fields first.
            if plan.patch_removes_a_field && others.is_none() {
                attempt.read_live().await?;
                continue;
            }
            let manager = if plan.shares_by_rule {
                target.manager_with(managers::SHARED)
            } else {
                target.manager.clone()
            };
            self.remember_added_conditions(&plan);
            let id = Some(target.id_of(&state));
            // Nothing below reads `plan.desired`.
            let call = self.call(plan.desired.take(), &plan, &current, guard);
            match attempt.send_as(manager, call, &plan.differences, id).await {
                Ok(None) => {}
                Ok(Some(reply)) => {
                    let mut left = Vec::new();
                    if !self.is_unchanged(reply.record()) {
                        let after =
                            self.plan(reply.record(), schema.as_deref(), others.as_ref(), false)?.ok();
                        self.remember_conditions(after.as_ref().unwrap_or(&plan));
                        left = after.map(|after| after.differences).unwrap_or_default();
                    }
                    target.count_write(&repeat);
                    target.learn_from_patch(&state, &plan.differences, reply.record(), left, guard);
                    return Ok(reply.record().clone());
                }
                // When we drop an entry, an apply keeps the fields that others have added to it, and those may be
                // invalid alone. Retry as a JSON Patch.
                Err(error)
                    if !cannot_apply
                        && plan.patched.is_none()
                        && lacks_what_we_drop(&error, &plan.differences) =>
                {
                    is_apply_refused = true
                }
                // The schema may show that the kind lacks a field which we have added, or requires one.
                Err(error) if error.is_failed_validation() && schema.is_none() => {
                    let read = Box::pin(target.schema()).await.map_err(|_| error.clone())?;
                    let fitted = self.plan(&current, Some(&read), others.as_ref(), cannot_apply)?;
                    if fitted.is_ok_and(|fitted| !fitted.is_fitted) {
                        return Err(error);
                    }
                    schema = Some(read);
                }
                Err(error) => return Err(error),
            }
        }
    }

    fn plan(
        &self,
        current: &Record,
        schema: Option<&KindSchema>,
        others: Option<&FieldSet>,
        cannot_apply: bool,
    ) -> Result<Result<StatusPlan, Obstacle>, ClusterError> {
        let (target, kind) = (self.target, self.target.kind);
        let planner = || Planner {
            write: self,
            fields: StatusFields::of(target, current),
            others,
            schema,
            earlier_conditions: target.notes(self.uid, WriteType::Status).conditions,
            guards_every_list: !kind.is_built_in() && !target.cx.term().replica().defines(kind),
            cannot_apply,
            now: Time(target.cx.now()),
        };
        Ok(match planner().plan(target.status_json_of(current)?) {
            Ok(plan) if plan.patched.is_some() && !plan.differences.is_empty() => {
                planner().plan(target.json_of(current)?)
            }
            planned => planned,
        })
    }

    /// The UID does not guard an apply to a custom resource's status. So with [`Guard::Uid`], an apply is good only for
    /// a dry run. `desired` is `plan.desired`, passed separately so that the caller can move it.
    fn call(&self, desired: Value, plan: &StatusPlan, current: &Record, guard: Guard) -> Call {
        Call::PatchStatus(match &plan.patched {
            Some(patched) => guard.json_patch(current, &plan.stored, patched, intent_pointers(&plan.stored)),
            None => self.target.apply_patch(desired, Some(current), guard),
        })
    }

    fn note_skip(&self) {
        if !self.is_partial {
            self.target.note_skip();
        }
    }

    fn remember_conditions(&self, plan: &StatusPlan) {
        if plan.has_other_conditions_than_before {
            self.target.edit_notes(self.uid, WriteType::Status, |notes| {
                notes.conditions.clone_from(&plan.conditions)
            });
        }
    }

    /// Call this before the request. The conditions may be stored even if the reply is lost or the hook drops the
    /// write, and a later write must be able to remove them.
    fn remember_added_conditions(&self, plan: &StatusPlan) {
        if plan.has_other_conditions_than_before && plan.patched.is_some() {
            self.target.edit_notes(self.uid, WriteType::Status, |notes| {
                notes.conditions.retain(|earlier| !plan.conditions.contains(earlier));
                notes.conditions.extend(&plan.conditions);
            });
        }
    }

    fn foreign_entries(&self, list: &FieldPath) -> ClusterError {
        let names = Vec::from_iter(list.names().skip(1));
        let given = Vec::from_iter(self.shared_lists.iter().map(|rule| &rule.names));
        let given = if given.is_empty() {
            String::new()
        } else {
            format!(". The writer has rules only for {given:?}")
        };
        let reason = format_args!(
            "`{list}` has entries that another writer may have made, and this write would replace them. Pass only this \
             controller's entries, and say how to recognise them: `status.sharing(&{names:?}, |entry: &Entry| ...)`. \
             If no other controller writes the list, give a rule that is always true{given}"
        );
        self.target.error(ErrorKind::NotOwned, reason)
    }
}

fn lacks_what_we_drop(error: &ClusterError, differences: &[Difference]) -> bool {
    let dropped = || differences.iter().filter(|found| found.mismatch == Mismatch::Unwanted);
    let mut required = error.refused.iter().filter(|field| field.reason == "FieldValueRequired");
    required.any(|field| dropped().any(|found| FieldPath::parse(&field.path).overlaps(&found.path)))
}

/// JSON pointers to the fields that show a change of the spec, or a deletion. Some kinds, such as Service, have no
/// generation.
fn intent_pointers(stored: &Value) -> &'static [&'static str] {
    match stored["metadata"].get("generation") {
        Some(_) => &["/metadata/generation", "/metadata/deletionTimestamp"],
        None => &["/spec", "/metadata/deletionTimestamp"],
    }
}

impl Target<'_> {
    /// Changes the status of the object with that UID as `edit` says, whoever owns it. `edit` gets the whole object.
    pub(crate) async fn edit_status(
        &self,
        uid: &str,
        edit: impl Fn(&Record, &mut Value) -> Result<(), ClusterError>,
    ) -> Result<Arc<Record>, ClusterError> {
        let written = self.write(|current, guard| {
            let current = self.same_object(current, uid)?;
            let stored = self.json_of(current)?;
            let mut edited = stored.clone();
            edit(current, &mut edited)?;
            Ok((edited != stored)
                .then(|| Call::PatchStatus(guard.json_patch(current, &stored, &edited, &[]))))
        });
        written.await?.map(|reply| reply.record().clone()).ok_or_else(|| self.stale("it is gone"))
    }
}
