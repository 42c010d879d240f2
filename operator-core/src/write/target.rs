//! The object that a write is about, and the basic operations on it: read, create, delete and dry run.

use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ManagedFieldsEntry;
use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    attempt::{Attempt, Guard, send_with_retries},
    children::remote,
};
use crate::{
    cache::{Observation, Record, record::text_at},
    client::{BodyFields, Call, Failure, Patch, Request, body},
    context::{AnyCx, LiveCx},
    diff::FieldSet,
    events::ObjectRef,
    fence::LONG_WRITE,
    telemetry::{RunEvent, TraceLine},
    types::{ClusterError, Digest, ErrorKind, KindInfo, ObjectKey, Version},
};

#[derive(Clone)]
pub(crate) struct Target<'a> {
    pub(crate) cx: &'a LiveCx,
    pub(crate) kind: &'a Arc<KindInfo>,
    pub(crate) key: ObjectKey,
    /// The field manager that writes, which is usually the controller's.
    pub(super) manager: Arc<str>,
    /// The UID and the version that the writer has read, perhaps live and ahead of the caches.
    seen: Option<(&'a str, Version)>,
}

/// What happens to the objects that a deleted one owns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub(crate) enum Propagation {
    Background,
    Orphan,
}

impl<'a> Target<'a> {
    pub(crate) fn named(cx: &'a LiveCx, kind: &'a Arc<KindInfo>, key: ObjectKey) -> Self {
        Self { cx, kind, key, manager: cx.manager().clone(), seen: None }
    }

    pub(crate) fn of(cx: &'a LiveCx, kind: &'a Arc<KindInfo>, meta: &'a ObjectMeta) -> Self {
        let namespace = meta.namespace.as_deref().filter(|_| kind.namespaced);
        let seen =
            meta.uid.as_deref().map(|uid| (uid, meta.resource_version.as_deref().unwrap_or_default().into()));
        Self {
            seen,
            ..Self::named(cx, kind, ObjectKey::new(namespace, meta.name.as_deref().unwrap_or_default()))
        }
    }

    /// The name of our manager with one of the suffixes in [`managers`](crate::types::managers).
    pub(super) fn manager_with(&self, suffix: &str) -> Arc<str> {
        format!("{}{suffix}", self.manager).into()
    }

    /// Identifies the object by its kind and key, and so stays the same when the object is recreated.
    pub(super) fn object_id(&self) -> Digest {
        Digest::of((self.kind, &self.key))
    }

    pub(super) fn written_by(&self, manager: Arc<str>) -> Self {
        Self { manager, ..self.clone() }
    }

    /// The object from the caches. It is read live if the caches do not cover it, or are behind the version that the
    /// writer has seen.
    pub(crate) async fn newest_known(&self) -> Result<Option<Arc<Record>>, ClusterError> {
        let is_recent = |cached: &Option<Arc<Record>>| {
            self.seen.as_ref().is_none_or(|(uid, version)| {
                cached.as_ref().is_some_and(|cached| *cached.uid == **uid && cached.version >= *version)
            })
        };
        match self.cx.cached(self.kind, &self.key).filter(is_recent) {
            Some(cached) => Ok(cached),
            None => self.cx.reader().read_live(self.kind, &self.key).await,
        }
    }

    /// The object as the server has it, with every manager's entry.
    pub(super) async fn read_with_managers(
        &self,
    ) -> Result<Option<(Arc<Record>, Vec<ManagedFieldsEntry>)>, ClusterError> {
        #[derive(Default, Deserialize)]
        struct WithManagedFields {
            metadata: ObjectMeta,
        }
        let live = self.cx.reader().read_live_json(self.kind, &self.key).await?;
        Ok(live.map(|(record, json)| {
            let object: WithManagedFields = serde_json::from_str(&json).unwrap_or_default();
            (record, object.metadata.managed_fields.unwrap_or_default())
        }))
    }

    /// `record` as a tree, with no `managedFields`.
    pub(super) fn json_of(&self, record: &Record) -> Result<Value, ClusterError> {
        record.read_json(|json| serde_json::from_str(json)).map_err(|_| self.too_deep())
    }

    /// As [`json_of`](Self::json_of), with no member but the status.
    pub(super) fn status_json_of(&self, record: &Record) -> Result<Value, ClusterError> {
        let status = record.read_json(|json| text_at(json, &["status"]).map(serde_json::from_str::<Value>));
        let status = status.transpose().map_err(|_| self.too_deep())?.filter(|status| !status.is_null());
        Ok(Value::from_iter(status.map(|status| ("status", status))))
    }

    fn too_deep(&self) -> ClusterError {
        self.error(ErrorKind::Undecodable, "it is nested too deeply")
    }

    /// The fields that our manager owns by apply. An entry for another API version is ignored, since its field names
    /// may differ.
    pub(super) fn applied_fields(&self, record: &Record, to_status: bool) -> FieldSet {
        let entry = record
            .applied_by(&self.manager, to_status)
            .filter(|entry| *entry.api_version == *self.kind.api_version);
        entry.map(|entry| record.fields_of(entry)).unwrap_or_default()
    }

    /// Sends the call that `plan` returns, if any, and plans again after a conflict. Returns the object as it is
    /// afterwards.
    pub(super) async fn write(
        &self,
        plan: impl Fn(Option<&Record>, Guard) -> Result<Option<Call>, ClusterError>,
    ) -> Result<Option<Observation>, ClusterError> {
        let mut attempt = Attempt::begin(self).await?;
        loop {
            let basis = attempt.basis();
            let Some(call) = plan(basis.as_deref(), attempt.guard())? else {
                return Ok(basis.map(Observation::Present));
            };
            if let Some(reply) = attempt.send(call, &[]).await? {
                self.forget_repeats();
                return Ok(Some(reply));
            }
        }
    }

    pub(crate) fn note_skip(&self) {
        self.cx.meters().skipped_writes.inc();
        self.cx.trace_skip(|| TraceLine::naming(self.kind, &self.key));
        self.cx.tell_observer(|| RunEvent::Skipped(format!("{} {}", self.kind.kind, self.key)));
    }

    /// Records that a child is left as it was, though the hook wants it written. Whatever waits for readiness in this
    /// run then waits for this child too.
    pub(super) fn note_unwritten(&self, reason: &str) {
        self.cx.unwritten().get_or_insert_with(|| format!("{} {}: {reason}", self.kind.kind, self.key));
    }

    pub(crate) async fn create(&self, object: BodyFields) -> Result<Arc<Record>, ClusterError> {
        let mut call = Call::Create(body::identified(object, self.kind, &self.key).into());
        loop {
            let request = Arc::new(self.request(call));
            self.cx.api().throttle().await;
            let error = match send_with_retries(self.cx, &request, None, Guard::Version, &[], None).await {
                Ok(created) => return Ok(created.record().clone()),
                Err(failure) => request.error(&failure),
            };
            call =
                Box::pin(self.with_required_nulls(request.call.clone(), None, &error)).await.ok_or(error)?;
        }
    }

    /// The object as `call` would leave it. Nothing is stored, so the request may safely outlast the leader lock.
    pub(super) async fn dry_run(&self, call: Call) -> Result<Record, ClusterError> {
        let (term, request) = (self.cx.term(), Request { is_dry_run: true, ..self.request(call) });
        self.cx.api().throttle().await;
        let reply = match self.cx.holds_lock() {
            true => self.cx.api().send(&request, LONG_WRITE).await,
            false => Err(Failure::term_is_over()),
        };
        let record = reply.and_then(|reply| {
            term.caches().parser_of(self.kind).parse(&reply).map_err(Failure::undecodable_reply)
        });
        let error = match record {
            Ok(record) => return Ok(record),
            Err(failure) => request.error(&failure),
        };
        let completed = Box::pin(self.with_required_nulls(request.call, None, &error)).await;
        Box::pin(self.dry_run(completed.ok_or(error)?)).await
    }

    /// Deletes the object with the given UID, if `should_delete` accepts it. It is no error if the object is already
    /// gone.
    pub(crate) async fn delete(
        &self,
        uid: &str,
        propagation: Propagation,
        should_delete: impl Fn(&Record) -> bool,
    ) -> Result<(), ClusterError> {
        let deleted = self.write(|current, guard| {
            let Some(object) =
                current.filter(|current| *current.uid == *uid && !current.deleting && should_delete(current))
            else {
                self.note_skip();
                return Ok(None);
            };
            Ok(Some(self.deletion_of(object, propagation, guard)))
        });
        deleted.await.map(drop)
    }

    /// Deletes exactly this version of the object, and never reads it. That is for a kind that we may only list.
    pub(super) async fn delete_version(&self, object: &Arc<Record>) -> Result<(), ClusterError> {
        let request =
            Arc::new(self.request(self.deletion_of(object, Propagation::Background, Guard::Version)));
        self.cx.api().throttle().await;
        match send_with_retries(self.cx, &request, Some(object.clone()), Guard::Version, &[], None).await {
            Err(failure) if failure.is_missing_object() => Ok(()),
            Err(failure) if failure.may_be_a_race() => Err(self.changed_since_read()),
            result => result.map(drop).map_err(|failure| request.error(&failure)),
        }
    }

    fn deletion_of(&self, object: &Record, propagation: Propagation, guard: Guard) -> Call {
        let mut preconditions = json!({"uid": object.uid});
        if guard == Guard::Version || self.kind.holds_data() {
            preconditions["resourceVersion"] = json!(object.version);
        }
        Call::Delete(json!({"propagationPolicy": propagation, "preconditions": preconditions}))
    }

    pub(crate) fn check_named(&self) -> Result<(), ClusterError> {
        if self.key.name().is_empty() {
            return Err(self.error(ErrorKind::Invalid, "it has no name. Set `metadata.name`"));
        }
        self.check_placed()
    }

    pub(crate) fn check_placed(&self) -> Result<(), ClusterError> {
        if self.kind.namespaced && self.key.namespace().is_none() {
            return Err(self.error(ErrorKind::Invalid, "it has no namespace. Set `metadata.namespace`"));
        }
        Ok(())
    }

    /// The UID of an object that a hook says it has read.
    pub(crate) fn uid_in<'m>(&self, meta: &'m ObjectMeta) -> Result<&'m str, ClusterError> {
        let reason = "it has no UID. Pass the object as it was read from the cluster";
        meta.uid.as_deref().ok_or_else(|| self.error(ErrorKind::Invalid, reason))
    }

    /// A server-side apply of `desired`, with the precondition that `guard` asks for.
    pub(super) fn apply_patch(&self, desired: Value, basis: Option<&Record>, guard: Guard) -> Patch {
        Patch::Apply(guard.body(body::identified(body::into_fields(desired), self.kind, &self.key), basis))
    }

    /// `current`, if it is the object with that UID.
    pub(crate) fn same_object<'r>(
        &self,
        current: Option<&'r Record>,
        uid: &str,
    ) -> Result<&'r Record, ClusterError> {
        current.filter(|current| *current.uid == *uid).ok_or_else(|| self.stale("it is gone"))
    }

    /// Records a Warning Event on a child's owner, or else on the object itself.
    pub(super) fn record_warning(
        &self,
        owner: Option<&ObjectRef>,
        current: Option<&Record>,
        reason: &str,
        note: String,
    ) {
        if let Some(object) = owner.cloned().or(current.map(|current| ObjectRef::of(self.kind, current))) {
            let (cx, is_owner) = (self.cx, owner.is_some());
            match cx
                .visit()
                .filter(|_| is_owner && remote::is_at_home(cx, &object.kind, &object.key, &object.uid))
            {
                Some(visit) => {
                    let note = format!("in the cluster {}: {note}", visit.member);
                    cx.home().term().recorder().warn(object, cx.manager(), reason, note)
                }
                None => cx.term().recorder().warn(object, cx.manager(), reason, note),
            }
        }
    }

    /// The error for a hook that acted on outdated data. Marks the run as stale, so that the hook runs again even if it
    /// ignores the error.
    pub(crate) fn stale(&self, reason: &str) -> ClusterError {
        self.cx.mark_stale();
        self.error(ErrorKind::Stale, reason)
    }

    pub(crate) fn changed_since_read(&self) -> ClusterError {
        self.stale("it changed since it was read")
    }

    pub(crate) fn error(&self, kind: ErrorKind, reason: impl std::fmt::Display) -> ClusterError {
        ClusterError::cannot(kind, format_args!("write {} {}", self.kind.kind, self.key), reason)
    }

    pub(super) fn request(&self, call: Call) -> Request {
        Request { manager: Some(self.manager.clone()), ..Request::new(call, self.kind, &self.key) }
    }
}
