//! Sending one write, and planning it again when its object has changed meanwhile.
//!
//! A write is planned from the newest known version of its object, called the basis, and carries that `resourceVersion`
//! as a precondition. So it never hits a later object of the same name, and its reply holds only our change. Such a
//! write would never succeed on an object that others change constantly, so after a few conflicts the write drops the
//! version precondition and keeps the other guards.

use std::{sync::Arc, time::Duration};

use futures::future::BoxFuture;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ManagedFieldsEntry;
use serde_json::Value;
use tracing::Instrument;

use super::{
    at_rest::{DesiredId, differs_only_in_fingerprints},
    exchange::Exchange,
    target::Target,
    trace::WrittenFields,
};
use crate::{
    cache::{Observation, Parser, Record},
    client::{BodyFields, Call, Failure, Patch, Request, body},
    context::LiveCx,
    diff::{Difference, JsonPatch},
    queue::WriteEffect,
    term::PendingWrite,
    types::ClusterError,
};

/// After this many conflicts, a write no longer asks for the version that it was planned from.
const CONFLICTS_BEFORE_UID_GUARD: usize = 3;

/// After this many conflicts or throttled requests, the write fails and the hook runs again instead.
const MAX_TRIES: usize = 8;

/// After a longer wait for the rate limiter than this, the cache is checked for a newer version of the object.
const NOTABLE_WAIT: Duration = Duration::from_millis(1);

/// What must still hold on the server for a write to land.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Guard {
    /// The object has not changed at all.
    Version,
    /// The object has the same UID. A JSON Patch also tests the fields that it overwrites.
    Uid,
}

impl Guard {
    /// The body of an apply or a merge patch. With no `basis`, the write succeeds only if the object does not exist.
    pub(super) fn body(self, fields: BodyFields, basis: Option<&Record>) -> Value {
        match (self, basis) {
            (Self::Uid, Some(basis)) => body::with_uid(fields, &basis.uid),
            _ => body::guarded(fields, basis),
        }
    }

    /// A JSON Patch from `stored`, which is `basis` as JSON, to `changed`. With [`Guard::Uid`], the patch also tests
    /// that the fields at `pointers` are unchanged.
    pub(super) fn json_patch(
        self,
        basis: &Record,
        stored: &Value,
        changed: &Value,
        pointers: &[&str],
    ) -> Patch {
        let patch = match self {
            Self::Version => JsonPatch::on_version(basis.version.as_str()),
            Self::Uid => JsonPatch::while_unchanged(stored, &[&["/metadata/uid"], pointers].concat()),
        };
        Patch::Json(patch.between(stored, changed))
    }
}

/// The retry state of one write. The caller loops: it plans a call from the [`basis`](Self::basis), and passes the call
/// to [`send`](Self::send).
pub(super) struct Attempt<'a> {
    target: &'a Target<'a>,
    basis: Option<Arc<Record>>,
    /// All the `managedFields` of the basis, if it was read live. A cache keeps only our own.
    managed_fields: Option<Vec<ManagedFieldsEntry>>,
    conflicts: usize,
    /// Whether the rate limiter has let through a request that has not been sent yet.
    has_passed_rate_limiter: bool,
}

impl<'a> Attempt<'a> {
    pub(super) async fn begin(target: &'a Target<'a>) -> Result<Self, ClusterError> {
        Ok(Self::from(target, target.newest_known().await?))
    }

    pub(super) fn from(target: &'a Target<'a>, basis: Option<Arc<Record>>) -> Self {
        Self { target, basis, managed_fields: None, conflicts: 0, has_passed_rate_limiter: false }
    }

    /// Starts with the UID guard, for a write that is safe on any later version of `basis`.
    pub(super) fn on_any_version(target: &'a Target<'a>, basis: Arc<Record>) -> Self {
        Self { conflicts: CONFLICTS_BEFORE_UID_GUARD, ..Self::from(target, Some(basis)) }
    }

    pub(super) fn basis(&self) -> Option<Arc<Record>> {
        self.basis.clone()
    }

    pub(super) fn managed_fields(&self) -> Option<&[ManagedFieldsEntry]> {
        self.managed_fields.as_deref()
    }

    pub(super) fn guard(&self) -> Guard {
        let is_contended = self.conflicts >= CONFLICTS_BEFORE_UID_GUARD && self.basis.is_some();
        if is_contended { Guard::Uid } else { Guard::Version }
    }

    /// Makes the server's version the basis, with its [`managed_fields`](Self::managed_fields).
    pub(super) async fn read_live(&mut self) -> Result<(), ClusterError> {
        let (basis, managed_fields) = self.target.read_with_managers().await?.unzip();
        (self.basis, self.managed_fields) = (basis, Some(managed_fields.unwrap_or_default()));
        Ok(())
    }

    /// Returns the object as the write has left it, which also becomes the basis. `None` means that the object had
    /// changed, and that the write must be planned again. `changes` are the differences that the write should remove;
    /// they are reported to the run observer.
    pub(super) async fn send(
        &mut self,
        call: Call,
        changes: &[Difference],
    ) -> Result<Option<Observation>, ClusterError> {
        self.send_as(self.target.manager.clone(), call, changes, None).await
    }

    /// As [`send`](Self::send), under the given field manager. Pass `desired` if the caller is going to learn the
    /// server's rewrites from the reply.
    pub(super) async fn send_as(
        &mut self,
        manager: Arc<str>,
        call: Call,
        changes: &[Difference],
        desired: Option<DesiredId>,
    ) -> Result<Option<Observation>, ClusterError> {
        if !std::mem::take(&mut self.has_passed_rate_limiter) && self.has_moved_while_waiting().await {
            self.has_passed_rate_limiter = true;
            return Ok(None);
        }
        let request = Arc::new(Request { manager: Some(manager.clone()), ..self.target.request(call) });
        let failure =
            match send_with_retries(self.target.cx, &request, self.basis(), self.guard(), changes, desired)
                .await
            {
                Ok(reply) => {
                    let present = matches!(reply, Observation::Present(_)).then(|| reply.record().clone());
                    (self.basis, self.managed_fields) = (present, None);
                    return Ok(Some(reply));
                }
                Err(failure) if failure.may_be_a_race() => failure,
                Err(failure) => {
                    let (error, basis) = (request.error(&failure), self.basis());
                    let completed =
                        self.target.with_required_nulls(request.call.clone(), basis.as_deref(), &error);
                    return match Box::pin(completed).await {
                        Some(call) => Box::pin(self.send_as(manager, call, changes, desired)).await,
                        None => Err(error),
                    };
                }
            };
        let planned_from = self.basis.as_ref().map(|basis| basis.version.clone());
        self.read_live().await?;
        self.conflicts += 1;
        if self.basis.as_ref().map(|basis| &basis.version) == planned_from.as_ref() {
            return Err(request.error(&failure));
        }
        if self.conflicts < MAX_TRIES { Ok(None) } else { Err(self.target.stale("it keeps changing")) }
    }

    /// Waits for the rate limiter. If the cache has a newer version by then, makes that the basis and returns true.
    async fn has_moved_while_waiting(&mut self) -> bool {
        let (Target { cx, kind, key, .. }, asked) = (self.target, self.target.cx.env().now());
        cx.api().throttle().await;
        // A plan that rests on others' `managedFields` would have to read the object again, and so wait again.
        if cx.env().now() - asked < NOTABLE_WAIT || self.managed_fields.is_some() {
            return false;
        }
        let is_newer =
            |cached: &Arc<Record>| self.basis.as_ref().is_some_and(|basis| cached.version > basis.version);
        let Some(newer) = cx.cached(kind, key).flatten().filter(is_newer) else { return false };
        self.basis = Some(newer);
        true
    }
}

/// Sends a request that has passed the rate limiter, and retries a few times if the server throttles it.
pub(super) async fn send_with_retries(
    cx: &LiveCx,
    request: &Arc<Request>,
    basis: Option<Arc<Record>>,
    guard: Guard,
    changes: &[Difference],
    desired: Option<DesiredId>,
) -> Result<Observation, Failure> {
    let fields = WrittenFields::of(cx, &request.call, changes);
    let mut tries = 1;
    loop {
        // In a task of its own, so that the reply reaches the caches even if the hook is dropped.
        let exchange =
            boxed_exchange(cx.clone(), request.clone(), basis.clone(), guard, fields.clone(), desired);
        let result = cx.env().spawn(exchange.in_current_span()).await;
        match result.unwrap_or_else(|error| Err(Failure::NoReply(error.to_string()))) {
            Err(failure) if failure.is_throttling() && tries < MAX_TRIES && !cx.is_cancelled() => tries += 1,
            result => return result,
        }
        // The server's refusal has paused the rate limiter, so this call waits out the delay.
        cx.api().throttle().await;
    }
}

/// Boxed, so that spawning it copies little, and a user's crate need not compile it again.
fn boxed_exchange(
    cx: LiveCx,
    request: Arc<Request>,
    basis: Option<Arc<Record>>,
    guard: Guard,
    fields: WrittenFields,
    desired: Option<DesiredId>,
) -> BoxFuture<'static, Result<Observation, Failure>> {
    let pending = cx.begin_write(&request.kind, &request.key);
    Box::pin(exchange(cx, pending, request, basis, guard, fields, desired))
}

async fn exchange(
    cx: LiveCx,
    pending: PendingWrite,
    request: Arc<Request>,
    basis: Option<Arc<Record>>,
    guard: Guard,
    fields: WrittenFields,
    desired: Option<DesiredId>,
) -> Result<Observation, Failure> {
    let term = cx.term();
    let exchange = Exchange::begin(&cx, pending).await?;
    let reply = term.api().send(&request, exchange.timeout).await;
    let result = reply.and_then(|reply| {
        interpret(&request.call, &reply, basis.as_ref(), &term.caches().parser_of(&request.kind))
    });
    fields.note_write(&cx, &request, &result);
    if let Ok(observation) = &result {
        term.caches().written(&request.kind, basis.as_ref(), observation);
    }
    // Only with the version guard is every difference in the reply certain to be the server's.
    if let (Some(desired), Ok(Observation::Present(reply)), Guard::Version) = (desired, &result, guard) {
        desired.keep_reply(&cx, reply.clone());
    }
    exchange.end(match (&result, basis.as_deref()) {
        (Ok(Observation::Present(reply)), Some(basis)) if basis.is_same_version(reply) => WriteEffect::None,
        // The reply may hold someone else's change too, which must wake the key.
        (Ok(reply), Some(basis))
            if guard == Guard::Uid && !differs_only_in_fingerprints(basis, reply.record()) =>
        {
            WriteEffect::None
        }
        (Ok(reply), basis) => WriteEffect::Changed { basis, reply },
        (Err(failure), _) if failure.is_inconclusive() => WriteEffect::Unknown,
        (Err(_), _) => WriteEffect::None,
    });
    result
}

/// What the reply to a successful write says about the object.
fn interpret(
    call: &Call,
    reply: &str,
    basis: Option<&Arc<Record>>,
    parser: &Parser,
) -> Result<Observation, Failure> {
    let is_delete = matches!(call, Call::Delete(_));
    let record = match (parser.parse(reply), basis) {
        (Ok(record), _) => Arc::new(record),
        // Most kinds answer a deletion with a Status, which has no name.
        (Err(_), Some(basis)) if is_delete => return Ok(Observation::Gone(basis.clone())),
        (Err(error), _) => return Err(Failure::undecodable_reply(error)),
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
    Ok(if is_gone { Observation::Gone(record) } else { Observation::Present(record) })
}
