//! The one path that every write takes.
//!
//! A write is planned from the newest known version of its object, and lands only on that version.
//! So it never hits a namesake, and its reply holds our change and nobody else's. If the object has
//! moved on, it is read live and the write is planned again.

use std::{sync::Arc, time::Duration};

use kube::api::ObjectMeta;
use serde_json::json;
use tracing::Instrument;

use super::unchanged::changes_nothing;
use crate::{
    cache::{
        parser::Parser,
        record::{Record, Sighting},
    },
    client::{
        api::{Call, Failure, Request},
        body::{self, Fields},
    },
    context::{ledger::PendingWrite, live::LiveCx, reader::AnyCx, term::Term, witness::Step},
    queue::scheduler::{WriteEffect, WriteTarget},
    vocabulary::{
        cluster_error::{ClusterError, ErrorKind},
        key::ObjectKey,
        kind::KindInfo,
        version::Version,
    },
};

/// After this many lost races or refusals for load, the hook runs again instead.
const MOST_TRIES: usize = 8;

/// The object that a write is about.
pub(crate) struct Target<'a> {
    pub(crate) cx: &'a LiveCx,
    pub(crate) kind: &'a Arc<KindInfo>,
    pub(crate) key: ObjectKey,
    /// The UID and the version that the writer has read, perhaps live and ahead of the caches.
    seen: Option<(&'a str, Version)>,
}

impl<'a> Target<'a> {
    pub(crate) fn named(cx: &'a LiveCx, kind: &'a Arc<KindInfo>, key: ObjectKey) -> Self {
        Self { cx, kind, key, seen: None }
    }

    pub(crate) fn of(cx: &'a LiveCx, kind: &'a Arc<KindInfo>, meta: &'a ObjectMeta) -> Self {
        let namespace = meta.namespace.as_deref().filter(|_| kind.namespaced);
        let seen =
            meta.uid.as_deref().map(|uid| (uid, meta.resource_version.as_deref().unwrap_or_default().into()));
        Self { cx, kind, key: ObjectKey::new(namespace, meta.name.as_deref().unwrap_or_default()), seen }
    }

    /// The object as the caches show it, or if they cannot tell or are behind the writer, as the server does.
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

    /// Sends what `plan` makes of the object, if anything. Returns the object as it is afterwards.
    pub(crate) async fn write(
        &self,
        plan: impl Fn(Option<&Record>) -> Result<Option<Call>, ClusterError>,
    ) -> Result<Option<Sighting>, ClusterError> {
        let written = self.write_unasked(|current| {
            let call = plan(current)?;
            if call.is_none() {
                self.note_skip();
            }
            Ok(call)
        });
        written.await
    }

    pub(crate) fn note_skip(&self) {
        self.cx.meters().skipped_writes.inc();
        self.cx.note(|| Step::Skipped(format!("{} {}", self.kind.kind, self.key)));
    }

    /// As [`write`](Self::write), for one that no hook asked for. It is no news if it is not needed.
    pub(super) async fn write_unasked(
        &self,
        plan: impl Fn(Option<&Record>) -> Result<Option<Call>, ClusterError>,
    ) -> Result<Option<Sighting>, ClusterError> {
        let mut basis = self.newest_known().await?;
        for _ in 0..MOST_TRIES {
            let Some(call) = plan(basis.as_deref())? else { return Ok(basis.map(Sighting::Present)) };
            let request = self.request(call);
            let failure = match self.send(&request, basis.clone()).await {
                Ok(sighting) => return Ok(Some(sighting)),
                Err(failure) if failure.may_be_a_race() => failure,
                Err(failure) => return Err(request.error(&failure)),
            };
            let live = self.cx.reader().read_live(self.kind, &self.key).await?;
            if live.as_ref().map(|live| &live.version) == basis.as_ref().map(|basis| &basis.version) {
                return Err(request.error(&failure));
            }
            basis = live;
        }
        Err(self.stale("it keeps changing"))
    }

    /// Applies `desired`, provided that `check` accepts the object that is there.
    pub(crate) async fn apply(
        &self,
        desired: &Fields,
        check: impl Fn(Option<&Record>) -> Result<(), ClusterError>,
    ) -> Result<Arc<Record>, ClusterError> {
        let written = self.write(|current| {
            check(current)?;
            let is_needless = current.is_some_and(|current| self.would_not_change(desired, current, false));
            Ok((!is_needless).then(|| Call::Apply(self.body(desired.clone(), current))))
        });
        self.record_of(written.await?)
    }

    pub(crate) async fn create(&self, object: Fields) -> Result<Arc<Record>, ClusterError> {
        let request = self.request(Call::Create(body::identified(object, self.kind, &self.key).into()));
        let created = self.send(&request, None).await.map_err(|failure| request.error(&failure))?;
        Ok(created.record().clone())
    }

    /// Whether the server would create `object` if its name were free. It checks the name last.
    pub(crate) async fn lacks_only_its_name(&self, object: &Fields) -> bool {
        let request =
            self.request(Call::DryRun(body::identified(object.clone(), self.kind, &self.key).into()));
        let Term { api, fence, .. } = self.cx.term();
        api.admit().await;
        let Some(timeout) = fence.write_timeout() else { return false };
        api.send(&request, timeout)
            .await
            .is_err_and(|failure| request.error(&failure).kind() == ErrorKind::AlreadyExists)
    }

    /// It is no error if the object is gone. One that `is_meant` does not accept is left alone.
    pub(crate) async fn delete(
        &self,
        uid: &str,
        is_meant: impl Fn(&Record) -> bool,
    ) -> Result<(), ClusterError> {
        let deleted = self.write(|current| {
            Ok(current.filter(|current| *current.uid == *uid && !current.deleting && is_meant(current)).map(
                |doomed| {
                    let preconditions = json!({"uid": doomed.uid, "resourceVersion": doomed.version});
                    Call::Delete(json!({"propagationPolicy": "Background", "preconditions": preconditions}))
                },
            ))
        });
        deleted.await.map(drop)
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

    pub(crate) fn would_not_change(&self, desired: &Fields, current: &Record, to_status: bool) -> bool {
        changes_nothing(desired, current, current.applied_by(self.cx.manager(), to_status), self.kind)
    }

    pub(crate) fn body(&self, fields: Fields, basis: Option<&Record>) -> serde_json::Value {
        body::guarded(body::identified(fields, self.kind, &self.key), basis)
    }

    /// `current`, if it is the object with that UID.
    pub(crate) fn same_object<'r>(
        &self,
        current: Option<&'r Record>,
        uid: &str,
    ) -> Result<&'r Record, ClusterError> {
        current.filter(|current| *current.uid == *uid).ok_or_else(|| self.stale("it is gone"))
    }

    pub(crate) fn record_of(&self, written: Option<Sighting>) -> Result<Arc<Record>, ClusterError> {
        written.map(|sighting| sighting.record().clone()).ok_or_else(|| self.stale("it is gone"))
    }

    /// The hook acted on something that no longer holds. It runs again, whatever it does with the error.
    pub(crate) fn stale(&self, reason: &str) -> ClusterError {
        self.cx.mark_stale();
        self.error(ErrorKind::Stale, reason)
    }

    pub(crate) fn error(&self, kind: ErrorKind, reason: impl std::fmt::Display) -> ClusterError {
        ClusterError::cannot(kind, format_args!("write {} {}", self.kind.kind, self.key), reason)
    }

    fn request(&self, call: Call) -> Request {
        Request { manager: Some(self.cx.manager().clone()), ..Request::new(call, self.kind, &self.key) }
    }

    async fn send(&self, request: &Request, basis: Option<Arc<Record>>) -> Result<Sighting, Failure> {
        let mut tries = 1;
        loop {
            self.cx.term().api.admit().await;
            // In a task of its own, so that the reply reaches the caches even if the hook is dropped.
            let exchange = exchange(self.cx.clone(), request.clone(), basis.clone());
            let result = tokio::spawn(exchange.in_current_span()).await;
            match result.unwrap_or_else(|error| Err(Failure::NoReply(error.to_string()))) {
                // The refusal has braked the pacer, which does the waiting.
                Err(failure) if failure.is_throttling() && tries < MOST_TRIES && !self.cx.is_cancelled() => {
                    tries += 1
                }
                result => return result,
            }
        }
    }
}

/// Enters a write in the ledger if the term still allows one, and says how long it may take.
pub(super) fn pass_fence(cx: &LiveCx, target: &WriteTarget) -> Result<(Duration, PendingWrite), Failure> {
    let passed = cx
        .term()
        .fence
        .write_timeout()
        .and_then(|timeout| Some((timeout, cx.ledger().begin(target, timeout)?)));
    if passed.is_some() { &cx.meters().sent_writes } else { &cx.meters().fenced_writes }.inc();
    passed.ok_or_else(Failure::term_is_over)
}

/// One request, fenced and accounted for.
async fn exchange(cx: LiveCx, request: Request, basis: Option<Arc<Record>>) -> Result<Sighting, Failure> {
    let term = cx.term();
    let target = WriteTarget::new(&request.kind, &request.key);
    let (timeout, pending) = pass_fence(&cx, &target)?;
    cx.schedule(|scheduler, run| scheduler.begin_write(run, target.clone()));

    let reply = term.api.send(&request, timeout).await;
    let result = reply.and_then(|reply| {
        interpret(&request.call, &reply, basis.as_ref(), &term.caches.parser_of(&request.kind))
    });
    cx.note_always(step_of(&request, &result, term.witness.is_some()));
    if let Ok(sighting) = &result {
        term.caches.written(&request.kind, basis.as_ref(), sighting);
    }
    let effect = match &result {
        Ok(Sighting::Present(record))
            if basis.as_ref().is_some_and(|basis| basis.is_same_version(record)) =>
        {
            WriteEffect::None
        }
        Ok(reply) => WriteEffect::Changed { basis: basis.as_deref(), reply },
        Err(failure) if failure.is_inconclusive() => WriteEffect::Unknown,
        Err(_) => WriteEffect::None,
    };
    cx.schedule(|scheduler, run| scheduler.end_write(run, &target, effect));
    if !matches!(effect, WriteEffect::Unknown) {
        pending.conclude();
    }
    result
}

/// Only a test gets the object.
fn step_of(request: &Request, result: &Result<Sighting, Failure>, is_for_test: bool) -> Step {
    let reply = result.as_ref().ok().map(Sighting::record);
    let outcome = match result.as_ref().map_err(Failure::code) {
        Ok(_) => String::new(),
        Err(Some(code)) => format!(" (refused with {code})"),
        Err(None) => " (no reply)".into(),
    };
    let key = reply.map_or(&request.key, |reply| &reply.key);
    let object = reply.filter(|_| is_for_test && !matches!(request.call, Call::Delete(_)));
    let line = format!("{} {} {key}{outcome}", request.call.name(), request.kind.kind);
    Step::Wrote { line, object: object.map(|reply| reply.json().into_owned()) }
}

/// What the reply to a successful write says about the object.
fn interpret(
    call: &Call,
    reply: &str,
    basis: Option<&Arc<Record>>,
    parser: &Parser,
) -> Result<Sighting, Failure> {
    let is_delete = matches!(call, Call::Delete(_));
    let record = match (parser.parse(reply), basis) {
        (Ok(record), _) => Arc::new(record),
        // Most kinds answer a deletion with a Status, which has no name.
        (Err(_), Some(basis)) if is_delete => return Ok(Sighting::Gone(basis.clone())),
        (Err(error), _) => return Err(Failure::garbled(error)),
    };
    let is_gone = if !record.deleting {
        is_delete
    } else if !record.finalizers().is_empty() {
        false
    } else if is_delete {
        record.field(&["metadata", "deletionGracePeriodSeconds"]) == Some(0)
    } else {
        // Removing the last finalizer deletes the object, and returns it under its previous version.
        basis.is_some_and(|basis| basis.is_same_version(&record) && !basis.finalizers().is_empty())
    };
    Ok(if is_gone { Sighting::Gone(record) } else { Sighting::Present(record) })
}
