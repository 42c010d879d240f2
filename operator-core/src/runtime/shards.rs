//! Works on the shards that the leader gives this replica. Each shard has a term of its own.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{
    FutureExt, StreamExt,
    future::{BoxFuture, OptionFuture},
    stream::FuturesUnordered,
};
use k8s_openapi::api::coordination::v1::Lease;
use serde_json::{Value, json};
use tokio::{sync::watch, time::sleep_until};

use super::{
    namespaces,
    supervisor::{Candidacy, Supervisor},
    term::{TermDriver, TermResult, TermStart, make_current},
};
use crate::{
    cache::{Caches, Handover, Informer, ResidentShards},
    client::{ApiClient, Call, Request},
    controller::ControllerSpec,
    election::{Elector, LeaseAnnotations, Lock, LockView, LockWriter, StoredGroups, annotations::REPORT},
    reflector::load::load,
    sharding::{Layout, MemberReport, Membership, ShardHandover, assignment::Allotment},
    term::{EndReason, Mandate, TermRole},
    types::{KindInfo, ObjectKey, Shard, ShardSet},
};

/// How long a replica that is told to stop keeps working on its shards, while the other replicas load them. It
/// leaves time for a clean stop within a pod's default grace period of 30 s.
pub(crate) const HANDOVER_TIME: Duration = Duration::from_secs(20);

impl Supervisor {
    /// Joins with a new Lease, works until that Lease is lost or given up, and joins again.
    pub(super) async fn work_on_shards(
        &self,
        specs: &[Arc<ControllerSpec>],
        candidacy: &Candidacy,
        wants: Layout,
        mut view: watch::Receiver<LockView>,
    ) -> Result<(), String> {
        let _holds = Vec::from_iter(self.informers_of(specs).iter().map(Informer::hold));
        self.health.shards.send_modify(|status| (status.wanted, status.count) = (wants.count, wants.count));
        let mut result = Ok(());
        while result.is_ok() && !self.leaving.is_cancelled() {
            result = self.work_as_a_member(specs, candidacy, &wants, &mut view).await;
        }
        self.stop_at_once();
        self.health.shards.send_modify(|status| status.has_left = true);
        result
    }

    async fn work_as_a_member(
        &self,
        specs: &[Arc<ControllerSpec>],
        candidacy: &Candidacy,
        wants: &Layout,
        view: &mut watch::Receiver<LockView>,
    ) -> Result<(), String> {
        let (lock, began) = (candidacy.lock.for_member(self.env()), self.env().boot_time());
        let mut elector =
            Elector::start_with(&self.replica.cluster.connector, &lock).map_err(|error| error.to_string())?;
        let last_loss = elector.status.last_loss.clone();
        let Some(joined) = self.leaving.run_until_cancelled(elector.campaign()).await else {
            elector.stop().await;
            return Ok(());
        };
        let lease = joined.map_err(|error| error.to_string())?;
        let election = self.health.election.get();
        let mut worker = ShardWorker {
            supervisor: self,
            specs,
            informers: self.informers_of(specs),
            api: self.replica.client_for_hooks(lease.fence.clone())?,
            annotations: lease.annotations.clone(),
            membership: Membership::new(lock.name.clone(), lease.fence.clone(), began),
            report: MemberReport {
                replica: election.map(|status| status.identity.clone()).unwrap_or_default(),
                wants: wants.clone(),
                ..MemberReport::default()
            },
            allotment: Allotment::default(),
            count: 0,
            terms: BTreeMap::new(),
            loaded: ShardSet::new(),
            loading: ShardSet::new(),
            ended: None,
        };
        let ended = worker.run(view).await;
        // Unloading takes time, and the next holders of the shards are waiting for a replica that leaves.
        if !self.leaving.is_cancelled() {
            self.replica.cluster.caches.set_resident(ResidentShards::default());
        }
        specs.iter().flat_map(|spec| &spec.gauges).for_each(|gauge| gauge.clear(None));
        if ended.has_stopped {
            lease.release().await;
            if worker.membership.allotment().is_none() {
                self.delete_lease(&lock).await;
            }
        }
        if let Some((election, loss)) = election.zip(last_loss.lock().take()) {
            *election.last_loss.lock() = Some(loss);
        }
        if ended.reason == EndReason::Lost && candidacy.exit_on_loss {
            return Err("the lock was lost for this replica's shards, and the operator is set to exit when that happens".into());
        }
        self.conclude(ended, &[], lock.timings).await
    }

    /// A sharded leader deletes the Leases of former members, but an unsharded one would leave them.
    async fn delete_lease(&self, lock: &Lock) {
        let connector = &self.replica.cluster.connector;
        let key =
            ObjectKey::new(lock.namespace.as_deref().or(Some(connector.default_namespace())), &lock.name);
        if let Ok(api) = connector.unlimited_client() {
            let request = Request::new(Call::Delete(json!({})), &KindInfo::of::<Lease>(), &key);
            let _ = api.send(&request, Duration::from_secs(1)).await;
        }
    }
}

/// The work of one member, from the creation of its Lease until all its terms have ended.
struct ShardWorker<'a> {
    supervisor: &'a Supervisor,
    specs: &'a [Arc<ControllerSpec>],
    informers: Vec<Arc<Informer>>,
    /// The client that all the shards share.
    api: ApiClient,
    annotations: Arc<LeaseAnnotations>,
    membership: Membership,
    report: MemberReport,
    /// The allotment that was last acted on, and the count of shards under which it was made.
    allotment: Allotment,
    count: u32,
    terms: BTreeMap<u32, Arc<TermDriver>>,
    /// The incoming shards that are loaded, and those that are being loaded.
    loaded: ShardSet,
    loading: ShardSet,
    /// Set once the membership is ending.
    ended: Option<TermResult>,
}

type RunningTerm<'a> = BoxFuture<'a, (u32, TermResult)>;

impl<'a> ShardWorker<'a> {
    fn caches(&self) -> &'a Arc<Caches> {
        &self.supervisor.replica.cluster.caches
    }

    async fn run(&mut self, view: &mut watch::Receiver<LockView>) -> TermResult {
        let (Supervisor { leaving, shutdown, .. }, fence) = (self.supervisor, self.membership.fence.clone());
        let (mut running, mut loading, mut leave_by) =
            (FuturesUnordered::<RunningTerm>::new(), None, None::<Instant>);
        view.mark_changed();
        loop {
            tokio::select! {
                biased;
                Some(first) = running.next() => {
                    let others = std::iter::from_fn(|| running.next().now_or_never().flatten());
                    self.note_ended([first].into_iter().chain(others).collect());
                }
                () = shutdown.cancelled(), if self.ended.is_none() => self.end(EndReason::Shutdown),
                () = fence.closed(), if self.ended.is_none() => self.end(EndReason::Lost),
                () = leaving.cancelled(), if leave_by.is_none() => leave_by = Some(self.supervisor.env().now() + HANDOVER_TIME),
                Some(()) = OptionFuture::from(leave_by.map(|at| sleep_until(at.into()))), if !shutdown.is_cancelled() => shutdown.cancel(),
                Ok(()) = view.changed() => {
                    let view = view.borrow_and_update().clone();
                    running.extend(self.follow(&view));
                }
                Some(()) = OptionFuture::from(loading.as_mut()) => {
                    self.loaded.append(&mut self.loading);
                    loading = None;
                }
            }
            let is_staying_put = self.membership.allotment().is_some_and(|own| own.leaving)
                && !self.membership.assignment.has_a_taker();
            if leave_by.is_some() && (self.terms.is_empty() || is_staying_put) {
                shutdown.cancel();
            }
            if self.loading.is_empty() {
                self.loading = &self.allotment.incoming - &self.loaded;
                loading = (!self.loading.is_empty()).then(|| self.load().boxed());
            }
            self.report.leaving = leaving.is_cancelled() || self.ended.is_some();
            self.publish(view.borrow().writer);
            // Unloading takes time, so it comes after the report, for which the next holder is waiting.
            if self.ended.is_none() && !leaving.is_cancelled() {
                self.update_residency();
            }
            if let Some(ended) = self.ended.take_if(|_| self.terms.is_empty()) {
                return ended;
            }
        }
    }

    /// Ends the terms of the shards that are recalled, and returns the terms of those that are granted.
    fn follow(&mut self, view: &LockView) -> Vec<RunningTerm<'a>> {
        let Some(allotment) = self.membership.observe(view).filter(|_| self.ended.is_none()) else {
            return Vec::new();
        };
        let layout = self.membership.assignment.layout.clone();
        let recalled = self.terms.iter().filter(|(index, _)| !allotment.shards.contains(index));
        recalled.for_each(|(_, term)| term.end(EndReason::Moved));
        let held = ShardSet::from_iter(self.terms.keys().copied());
        let (occupied, on_the_lock) = (allotment.occupied(), StoredGroups::parse(view.groups.as_deref()));
        let not_held = &occupied - &held;
        self.annotations.edit_groups(|groups| {
            groups.retain(|hook, key| layout.has_group(&occupied, hook, key));
            groups.copy(&on_the_lock, |hook, key| layout.has_group(&not_held, hook, key));
        });
        namespaces::recall(self.caches(), view.namespaces.as_deref());

        let is_same_count = std::mem::replace(&mut self.count, layout.count) == layout.count;
        let loaded = Some(self.loaded.clone()).filter(|_| is_same_count).unwrap_or_default();
        for shards in [&mut self.loaded, &mut self.loading] {
            shards.retain(|shard| is_same_count && allotment.incoming.contains(shard));
        }
        let mut granted = &allotment.shards - &held;
        // In the revisions that this replica has missed, a shard of its note may have been elsewhere and come back.
        self.report.handover.take_if(|_| allotment.revision > self.report.revision + 1);
        (self.report.revision, self.allotment) = (allotment.revision, allotment);
        self.update_residency();
        if granted.is_empty() || layout.controllers != self.report.wants.controllers {
            return Vec::new();
        }
        tracing::info!("starting {}", describe(&granted, layout.count));
        self.report.handover.iter_mut().for_each(|note| note.shards.retain(|shard| !granted.contains(shard)));
        // A shard that comes with no note, or that is not loaded, needs a new list, which also loads it.
        let mut batches = Vec::from_iter(self.membership.assignment.handovers.iter().map(|note| {
            let shards =
                granted.extract_if(.., |shard| note.shards.contains(shard) && loaded.contains(shard));
            (ShardSet::from_iter(shards), note.caches.clone())
        }));
        batches.push((granted, Value::Null));
        batches.into_iter().flat_map(|(shards, note)| self.begin_terms(shards, note, view.version)).collect()
    }

    /// Begins a term for each of `shards`. They share one proof that the caches are current.
    fn begin_terms(&mut self, shards: ShardSet, note: Value, token: Option<u64>) -> Vec<RunningTerm<'a>> {
        let (caches, informers, supervisor) =
            (self.caches().clone(), self.informers.clone(), self.supervisor);
        let proof = async move {
            make_current(&caches, &informers, &serde_json::from_value(note).unwrap_or_default()).await
        };
        let (proof, first) = (proof.boxed().shared(), shards.first().copied());
        let begin = |index| {
            let mandate = Mandate {
                role: TermRole::Shard(Shard { index, count: self.count }),
                fence: self.membership.fence.child(token),
                annotations: Some(self.annotations.clone()),
                api: self.api.clone(),
            };
            let (fence, term) = (mandate.fence.clone(), TermDriver::new(supervisor, self.specs, mandate));
            self.terms.insert(index, term.clone());
            let start = TermStart {
                ready: proof.clone().boxed(),
                note: None,
                reports_managers: first == Some(index),
            };
            let run = async move {
                let ended = term.run(supervisor, start).await;
                fence.close();
                (index, ended)
            };
            run.boxed()
        };
        shards.into_iter().map(begin).collect()
    }

    fn note_ended(&mut self, ended: Vec<(u32, TermResult)>) {
        let (mut stopped, mut covered) = (ShardSet::new(), ShardSet::new());
        for (index, TermResult { reason, has_stopped, is_accounted_for }) in ended {
            self.terms.remove(&index);
            if reason != EndReason::Moved || !has_stopped {
                self.end(reason);
            }
            self.ended.iter_mut().for_each(|ended| ended.has_stopped &= has_stopped);
            stopped.extend(has_stopped.then_some(index));
            covered.extend(is_accounted_for.then_some(index));
        }
        self.report.held.retain(|shard| !stopped.contains(shard));
        if !covered.is_empty() && self.membership.fence.is_open() {
            // The caches only move forward, so the new note also covers the shards of an earlier one.
            covered.extend(self.report.handover.take().into_iter().flat_map(|note| note.shards));
            let caches = json!(Handover::of(self.caches(), &self.informers));
            self.report.handover = Some(ShardHandover { shards: covered, caches });
        }
        if !stopped.is_empty() {
            tracing::info!("stopped {}", describe(&stopped, self.count));
        }
    }

    /// Begins to end every term. A fatal error replaces any other reason.
    fn end(&mut self, reason: EndReason) {
        if matches!(reason, EndReason::Fatal(_)) {
            self.supervisor.stop_at_once();
        }
        let ended = self.ended.get_or_insert(TermResult {
            reason: reason.clone(),
            has_stopped: true,
            is_accounted_for: false,
        });
        if matches!(reason, EndReason::Fatal(_)) && !matches!(ended.reason, EndReason::Fatal(_)) {
            ended.reason = reason;
        }
        // A term notices by itself that the process shuts down or that the Lease is lost.
        if !matches!(ended.reason, EndReason::Shutdown | EndReason::Lost) {
            self.terms.values().for_each(|term| term.end(EndReason::Moved));
        }
    }

    fn update_residency(&self) {
        let mut shards = &self.allotment.shards | &self.allotment.incoming;
        shards.extend(self.terms.keys());
        self.caches().set_resident(ResidentShards { count: self.count, shards });
    }

    fn load(&self) -> impl Future<Output = ()> + use<> {
        let divided = self.caches().declared().iter().filter(|store| store.routes().is_some());
        let (informers, api) = (self.caches().informers_of(divided.map(|store| &store.id)), self.api.clone());
        async move { load(&api, &informers, None).await }
    }

    /// Sends the report to the leader, and shows the state to the probes, the metrics and the test tools.
    fn publish(&mut self, writer: LockWriter) {
        let (own, report) = (self.membership.allotment(), &mut self.report);
        report.held.extend(self.terms.keys());
        report.loaded.clone_from(&self.loaded);
        // Once the leader has taken a shard back, it has passed the note on.
        let occupied = own.map(Allotment::occupied).unwrap_or_default();
        report.handover.iter_mut().for_each(|note| note.shards.retain(|shard| occupied.contains(shard)));
        report.handover.take_if(|note| note.shards.is_empty());
        self.annotations.set(REPORT, serde_json::to_string(report).ok());

        let (assignment, is_unsharded) = (&self.membership.assignment, writer == LockWriter::Unsharded);
        self.supervisor.health.shards.send_modify(|status| {
            status.member = Some(self.membership.name.clone());
            status.count =
                if is_unsharded { 0 } else { own.map_or(status.wanted, |_| assignment.layout.count) };
            status.held.clone_from(&report.held);
            let holders = assignment.members.values();
            status.holders =
                holders.map(|allotment| (allotment.replica.clone(), allotment.occupied())).collect();
            status.is_at_rest = !report.leaving
                && (is_unsharded
                    || own.is_some_and(|own| own.shards == report.held && assignment.is_at_rest()));
        });
    }
}

fn describe(shards: &ShardSet, count: u32) -> String {
    const MAX_NAMED: usize = 12;
    match Vec::from_iter(shards.iter().map(u32::to_string)) {
        indexes if indexes.len() > MAX_NAMED => format!("{} of the {count} shards", indexes.len()),
        indexes => {
            format!("the shard{} {} of {count}", if indexes.len() > 1 { "s" } else { "" }, indexes.join(", "))
        }
    }
}
