//! Showing a hook's error as a condition of its object.
//!
//! The condition is written by a separate field manager, so that the write neither removes nor repeats the rest of the
//! status.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{
    StatusWrite,
    plan::StatusFields,
    ready_condition::{NotDone, WAITING},
};
use crate::{
    cache::{Record, SharedStore},
    client::{BodyFields, Call},
    diff::{FieldPath, PathElement},
    types::{ClusterError, Conditions, ErrorKind, conditions::CONDITIONS, managers},
    write::{attempt::Guard, target::Target},
};

/// The prefixes of the error messages that the runtime puts in the condition.
const MESSAGES: [&str; 8] = [
    "`reconcile` ",
    "`finalize` ",
    "`on_gone` ",
    "pruning failed: ",
    "deleting the children failed: ",
    "adding the finalizer failed: ",
    "removing the finalizer failed: ",
    "the read after a lost reply failed: ",
];

impl Target<'_> {
    /// Sets the condition `type_` to `False`. `seen` is the object as the run found it in `store`.
    pub(crate) async fn show_error(
        &self,
        store: &SharedStore,
        seen: &Record,
        type_: &str,
        NotDone { reason, message, .. }: &NotDone,
    ) -> Result<(), ClusterError> {
        let status = BodyFields::from_iter([(
            CONDITIONS.into(),
            json!(Conditions::new().with(type_, false, reason, message)),
        )]);
        self.written_by(self.manager_with(managers::ERRORS)).show(store, seen, status).await
    }

    /// Writes the part of a status that the runtime, and not a hook, sets.
    pub(super) async fn show(
        &self,
        store: &SharedStore,
        seen: &Record,
        status: BodyFields,
    ) -> Result<(), ClusterError> {
        let (uid, generation) = (&seen.uid, seen.field(&["metadata", "generation"]));
        let write = StatusWrite {
            target: self,
            uid,
            generation,
            status: status.into(),
            shared_lists: &[],
            is_partial: true,
        };
        let shown = write.send(|current, _, status| self.check_decodes(store, current, status)).await;
        // If the object is gone or keeps changing, its key runs again anyway.
        shown.map(drop).or_else(|error| if error.kind() == ErrorKind::Stale { Ok(()) } else { Err(error) })
    }

    /// Fails if the object would not decode with the new `status`, since it would then never be reconciled again.
    fn check_decodes(
        &self,
        store: &SharedStore,
        current: &Record,
        status: &Value,
    ) -> Result<(), ClusterError> {
        let mut object = self.json_of(current)?;
        let stored = object["status"].as_object().cloned().unwrap_or_default();
        let mut members = status.as_object().into_iter().flatten();
        if !stored.is_empty() && members.all(|(name, _)| name == CONDITIONS || stored.contains_key(name)) {
            return Ok(());
        }
        object["metadata"]["resourceVersion"] = json!("");
        object["status"] = status.clone();
        stored.into_iter().for_each(|(name, value)| object["status"][name] = value);
        match self.cx.term().caches().parser_of(self.kind).parse(&object.to_string()).map(Arc::new) {
            Ok(record) if store.entry(&record).error.is_none() => Ok(()),
            _ => Err(self.error(
                ErrorKind::Invalid,
                "its status would not decode with nothing but a condition and empty values. Make the other fields of its Rust type optional",
            )),
        }
    }

    /// Takes back the error that [`show_error`](Self::show_error) has shown, if there is one.
    pub(crate) async fn withdraw_error(&self, seen: &Record, type_: &str) -> Result<(), ClusterError> {
        let target = self.written_by(self.manager_with(managers::ERRORS));
        let may_have_failed =
            self.cx.attempt() > 1 || self.cx.keyed().is_some_and(|(_, item)| item.first_pass);
        let plan = |current: Option<&Record>, guard: Guard| {
            let Some(current) = current.filter(|current| current.uid == seen.uid) else { return Ok(None) };
            let has_applied = current.applied_by(&target.manager, true).is_some();
            if !(has_applied || may_have_failed || current.updated_by(&target.manager, true).is_some()) {
                return Ok(None);
            }
            if let Some(shown) = target.shown_error(current, type_, may_have_failed) {
                let stored = target.json_of(current)?;
                let mut withdrawn = stored.clone();
                shown.remove(&mut withdrawn);
                // If the error was all that the status held, its placeholders go with it.
                if current.has_placeholder_status && withdrawn["status"][CONDITIONS] == json!([]) {
                    PathElement::field("status").remove_from(&mut withdrawn);
                }
                return Ok(Some(Call::PatchStatus(guard.json_patch(current, &stored, &withdrawn, &[]))));
            }
            // The hook has set the condition itself. An empty apply releases the fields that we still co-own with the
            // hook's manager.
            let is_due = has_applied && guard == Guard::Version && !target.holds_placeholders_alone(current);
            Ok(is_due.then(|| Call::PatchStatus(target.apply_patch(json!({}), Some(current), guard))))
        };
        // One write removes the condition, and another may have to give up the placeholders that the hook has set too.
        let left = target.write(plan).await?;
        if left.is_some_and(|left| left.record().applied_by(&target.manager, true).is_some()) {
            target.write(plan).await?;
        }
        Ok(())
    }

    /// The path of the condition, if it still shows our error. In an atomic list, only the condition's message can show
    /// that.
    fn shown_error(&self, current: &Record, type_: &str, may_have_failed: bool) -> Option<FieldPath> {
        let list = FieldPath::of_fields(["status", CONDITIONS]);
        let StatusFields { applied, owned, of_operator, .. } = StatusFields::of(self, current);
        let is_keyed = of_operator.at(&list).is_some_and(|list| !list.is_leaf());
        if is_keyed && owned.at(&list).is_none() {
            return None;
        }
        let element = PathElement::of_item(&json!({"type": type_}), &["type".into()]);
        let conditions: Value = current.field(&["status", CONDITIONS])?;
        let condition = element.get(&conditions).filter(|condition| condition["status"] == "False")?;
        let is_ours = match is_keyed {
            true => {
                owned.at(&list.join(element.clone())).is_some_and(|fields| fields.field("message").is_some())
            }
            false => {
                let message = condition["message"].as_str().unwrap_or_default();
                let is_an_error = MESSAGES.iter().any(|start| message.starts_with(start))
                    || (condition["reason"] == WAITING && message.contains("waiting for "));
                applied.at(&list).is_some() || (is_an_error && (may_have_failed || owned.at(&list).is_some()))
            }
        };
        is_ours.then(|| list.join(element))
    }

    /// Whether a required field has no value but our placeholder, which the server would not let us remove.
    fn holds_placeholders_alone(&self, current: &Record) -> bool {
        let other_managers = current.managed(true).filter(|entry| *entry.manager != *self.manager);
        let other_managers = Vec::from_iter(other_managers.map(|entry| current.fields_of(entry)));
        let is_shared = |name: &str| {
            other_managers.iter().any(|fields| fields.at(&FieldPath::of_fields(["status", name])).is_some())
        };
        !StatusFields::of(self, current).placeholders().all(is_shared)
    }
}
