//! Holds back an apply that would restart a workload, until fewer than the allowed number are restarting.
//!
//! Before such an apply, the run adds a claim to the Lease of the [`RestartLimit`]. Any run removes the claims of the
//! workloads that are ready again. So a claim does not depend on its maker, which may have crashed since.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::coordination::v1::Lease;
use serde_json::{Value, json};

use super::{Apply, Comparison, edits::revision_of};
use crate::{
    cache::Record,
    client::{Call, Patch, body},
    context::AnyCx,
    diff::{Difference, fingerprint},
    fence::LONG_WRITE,
    queue::ReadScope,
    readiness::{KindFacts, Readiness},
    term::restarts::{CLAIMS, RestartClaim, RestartLimit, TURN, paced_kind},
    types::{ClusterError, ErrorKind, KindInfo, ObjectKey, marks},
    write::{
        attempt::{Attempt, Guard, send_with_retries},
        children::Owner,
        target::Target,
    },
};

/// If a workload is unchanged this long after its claim, the write that the claim was made for cannot land any more.
const ABANDONED_AFTER: Duration = LONG_WRITE.saturating_mul(3);

/// After this many conflicts on the Lease, the hook runs again.
const MAX_TRIES: usize = 5;

/// What a paced apply needs to know about its owner and its field.
pub(crate) struct Pacing<'a> {
    pub(super) limit: &'a RestartLimit,
    pub(super) owner: &'a Owner<'a>,
    /// The value for [`marks::OWNER_REVISION`].
    pub(crate) revision: String,
    recreates: bool,
}

/// What a run does about the claim of its own workload.
enum OwnClaim {
    Make(RestartClaim),
    /// Removes it if the restart is over.
    Finish,
    /// As `Finish`, and says that the write which the claim was made for has been refused.
    Withdraw,
}

impl<'a> Pacing<'a> {
    pub(crate) fn new(limit: &'a RestartLimit, owner: &'a Owner<'a>, recreates: bool) -> Self {
        Self { limit, owner, revision: revision_of(owner), recreates }
    }
}

pub(super) fn is_in_template(difference: &Difference) -> bool {
    difference.path.names().zip(["spec", "template"]).all(|(name, wanted)| name == wanted)
}

impl Apply<'_> {
    /// Returns whether a restart was claimed. Fails with a wait if the apply would exceed the limit.
    pub(super) async fn claim_any_restart(
        &self,
        pacing: &Pacing<'_>,
        current: &Arc<Record>,
        comparison: &Comparison<'_>,
    ) -> Result<bool, ClusterError> {
        let (target, cx, recorded) =
            (&self.target, self.target.cx, current.annotation(marks::OWNER_REVISION));
        let is_edited = pacing.is_edited(current, &comparison.differences);
        // A plan shows every restart that is to come.
        if is_edited || cx.api().overlay.is_some() || !self.would_restart(pacing, current, comparison).await {
            return Ok(false);
        }
        let claim = RestartClaim {
            kind: target.kind.kind.to_string(),
            namespace: target.key.namespace().unwrap_or_default().into(),
            name: target.key.name().into(),
            before: template_hash(current),
            may_be_recreated: pacing.recreates,
            token: format!("{:016x}", cx.env().random().u64(..)),
        };
        let Some(obstacle) = self.update_claims(pacing.limit, OwnClaim::Make(claim)).await? else {
            return Ok(true);
        };

        // The owner's status is about to show its generation as observed, so only the annotation can tell a later edit.
        if recorded.is_none() {
            let mark = json!({"metadata": {"annotations": {marks::OWNER_REVISION: pacing.revision}}});
            let patch = Patch::Merge(Guard::Uid.body(body::into_fields(mark), Some(current)));
            Attempt::on_any_version(target, current.clone()).send(Call::Patch(patch), &[]).await?;
        }
        let interval = pacing.limit.note_waiting(cx.env().now(), target.object_id());
        let delay = interval.mul_f64(0.5 + cx.env().random().f64());
        cx.with_run(|run| run.rerun_after(delay));
        Err(ClusterError::waiting(format_args!(
            "{TURN} {} {} to restart, which comes after {obstacle}",
            target.kind.kind, target.key
        )))
    }

    /// Gives up the workload's claim if its restart is over or has been refused. If this fails, the claim is left for
    /// the next workload that is to restart.
    pub(crate) async fn release_any_restart(
        &self,
        pacing: &Pacing<'_>,
        written: &Result<Option<Arc<Record>>, ClusterError>,
    ) {
        let Target { kind, key, .. } = &self.target;
        let Some(claim) = pacing.limit.known_claim(kind, key) else { return };
        let change = match written {
            Ok(Some(workload))
                if claim.before != template_hash(workload) && hindrance(kind, workload).is_none() =>
            {
                OwnClaim::Finish
            }
            Err(error) if matches!(error.code, Some(400 | 403 | 422)) => OwnClaim::Withdraw,
            _ => return,
        };
        if let Err(error) = self.update_claims(pacing.limit, change).await {
            tracing::debug!("{error}");
        }
    }

    async fn would_restart(
        &self,
        pacing: &Pacing<'_>,
        current: &Record,
        comparison: &Comparison<'_>,
    ) -> bool {
        let Comparison { stored, desired, differences } = comparison;
        let may_restart = differences
            .iter()
            .any(|found| is_in_template(found) || (pacing.recreates && found.path.is_under("spec")));
        if !may_restart || stored["spec"]["replicas"] == 0 || desired["spec"]["replicas"] == 0 {
            return false;
        }
        // The differences may be only the server's rewrites. A refused apply can still end in a repair or a recreation.
        let patch = self.target.apply_patch(self.annotated(comparison), Some(current), Guard::Uid);
        let result = self.target.dry_run(Call::Patch(patch)).await;
        !result.is_ok_and(|result| template_hash(&result) == template_hash(current))
    }

    /// Removes the claims that are over, and makes a new one if there is room. If there is none, returns what is in the
    /// way.
    async fn update_claims(
        &self,
        limit: &RestartLimit,
        own: OwnClaim,
    ) -> Result<Option<String>, ClusterError> {
        let (Target { cx, kind, key, .. }, leases) = (&self.target, KindInfo::of::<Lease>());
        let lease = Target::named(cx, &leases, ObjectKey::new(Some(cx.operator_namespace()), &limit.lease));
        let wanted = if let OwnClaim::Make(claim) = &own { Some(claim.clone()) } else { None };
        let _editing = limit.editing.lock().await;
        for _ in 0..MAX_TRIES {
            let stored = cx.reader().read_live(&leases, &lease.key).await?;
            let text = stored.as_ref().and_then(|lease| lease.annotation(CLAIMS));
            let old: Vec<RestartClaim> =
                serde_json::from_str(text.as_deref().unwrap_or("[]")).map_err(|_| {
                    lease.error(
                        ErrorKind::Undecodable,
                        "its list of restarts does not parse. Delete the Lease",
                    )
                })?;
            limit.note_claims(cx.env().now(), &old);

            let (mut claims, mut obstacle) = (Vec::new(), None);
            for claim in old.iter().filter(|claim| wanted.is_none() || !claim.is_for(kind, key)) {
                let is_abandoned = limit.age_of(cx.env().now(), claim) >= ABANDONED_AFTER
                    || (matches!(own, OwnClaim::Withdraw) && claim.is_for(kind, key));
                if let Some(reason) = self.why_unfinished(limit, claim, is_abandoned).await? {
                    obstacle.get_or_insert_with(|| format!("{} {}: {reason}", claim.kind, claim.key()));
                    claims.push(claim.clone());
                }
            }
            // A workload keeps its claim even if the limit has been lowered, so that a rollback can reach it.
            if claims.len() < limit.limit || old.iter().any(|claim| claim.is_for(kind, key)) {
                obstacle = None;
                claims.extend(wanted.clone());
            }
            if claims == old {
                return Ok(obstacle);
            }

            let fields = json!({"metadata": {"annotations": {CLAIMS: json!(claims).to_string()}}});
            let fields = body::identified(body::into_fields(fields), &leases, &lease.key);
            let request = Arc::new(lease.request(match &stored {
                Some(stored) => Call::Replace(body::guarded(fields, Some(stored))),
                None => Call::Create(fields.into()),
            }));
            cx.api().throttle().await;
            match send_with_retries(cx, &request, stored, Guard::Version, &[], None).await {
                Ok(_) => {
                    limit.note_claims(cx.env().now(), &claims);
                    return Ok(obstacle);
                }
                Err(failure) if failure.code() == Some(409) => {}
                Err(failure) => return Err(request.error(&failure)),
            }
        }
        Err(lease.stale("it keeps changing"))
    }

    /// Says why the claim still counts, or returns `None` if it is over.
    async fn why_unfinished(
        &self,
        limit: &RestartLimit,
        claim: &RestartClaim,
        is_abandoned: bool,
    ) -> Result<Option<String>, ClusterError> {
        let (cx, key) = (self.target.cx, claim.key());
        let Some(kind) = paced_kind(&claim.kind) else {
            return Ok(Some("this version does not know that kind".into()));
        };
        for store in cx.term().caches().stores_of(&kind).iter().filter(|_| limit.has_few_waiting()) {
            cx.reader().depend(store.id, ReadScope::Name(key.clone()));
        }
        let workload = cx.reader().read_live(&kind, &key).await?.filter(|workload| !workload.deleting);
        let is_pending =
            workload.as_ref().map_or(claim.may_be_recreated, |it| template_hash(it) == claim.before);
        Ok(match is_pending && !is_abandoned {
            true => Some("it is about to restart".into()),
            false => workload.and_then(|workload| hindrance(&kind, &workload)),
        })
    }
}

/// Why the workload is not ready.
fn hindrance(kind: &KindInfo, workload: &Record) -> Option<String> {
    match Readiness::of_record(kind, workload, KindFacts::default()) {
        Readiness::Ready => None,
        Readiness::Waiting(reason) | Readiness::Failed(reason) => Some(reason),
    }
}

fn template_hash(workload: &Record) -> String {
    let template: Option<Value> = workload.field(&["spec", "template"]);
    format!("{:016x}", fingerprint::hash(&json!([workload.uid, template])))
}
