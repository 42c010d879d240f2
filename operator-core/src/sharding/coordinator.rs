//! The leader's part in sharding: it watches the members' Leases, evicts the members that have gone silent, and keeps
//! the assignment on the lock.

use std::{convert::Infallible, sync::Arc};

use futures::{TryStreamExt, future::OptionFuture};
use k8s_openapi::api::coordination::v1::Lease;
use serde_json::{Value, json};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::{
    assignment::{Assignment, Layout, Liveness},
    roster::Roster,
};
use crate::{
    cache::{Parser, Record},
    client::{ApiClient, Call, Event, Failure, Request, Start},
    election::{LeaseAnnotations, Lock, LockView, MEMBER_OF, StoredGroups, Timings, annotations::ASSIGNMENT},
    env::BootTime,
    reflector::pages::Pages,
    types::{KindInfo, Selectors, Source, Version},
};

pub(crate) struct Coordinator {
    api: ApiClient,
    source: Arc<Source>,
    namespace: Arc<str>,
    parser: Arc<Parser>,
    timings: Timings,
    wants: Layout,
    roster: Roster,
    assignment: Assignment,
    /// The assignment, once it is stored and the Leases of former members are deleted.
    settled: watch::Sender<Assignment>,
    /// No first shard is granted before this time. Replicas that start together then each load only their own shards.
    first_grant_at: BootTime,
    last_error: Option<String>,
}

/// The Leases of the members of the operator whose lock is called `lock`.
pub(crate) fn members_of(lock: &str) -> Source {
    let selectors = Selectors::labelled(&[(MEMBER_OF, lock)]);
    Source { kind: KindInfo::of::<Lease>(), selectors, metadata_only: false }
}

impl Coordinator {
    /// `namespace` is that of the lock.
    pub(crate) fn new(api: ApiClient, lock: &Lock, namespace: Arc<str>, wants: Layout) -> Self {
        Self {
            first_grant_at: api.env.boot_time() + lock.timings.retry_period(),
            api,
            source: Arc::new(members_of(&lock.name)),
            namespace,
            parser: Arc::new(Parser::new("")),
            timings: lock.timings,
            wants,
            roster: Roster::new(lock.timings.long_duration()),
            assignment: Assignment::default(),
            settled: watch::Sender::default(),
            last_error: None,
        }
    }

    pub(crate) fn wants(&self) -> &Layout {
        &self.wants
    }

    /// Lists the members whenever the leader misses a renewal. If the leader has died, its own Lease then expires soon
    /// after the lock does, and not a whole lease duration later.
    pub(crate) async fn stand_by(&mut self, mut view: watch::Receiver<LockView>) -> Infallible {
        let patience = self.timings.retry_period().mul_f64(1.5);
        loop {
            let last = view.borrow().version;
            let mut renewal = std::pin::pin!(async { _ = view.wait_for(|view| view.version != last).await });
            if timeout(patience, &mut renewal).await.is_err() {
                let _ = self.list().await;
                renewal.await;
            }
        }
    }

    /// Reads the assignment that the last leader has left. The receiver follows it through this term.
    pub(crate) fn begin_term(&mut self, annotations: &LeaseAnnotations) -> watch::Receiver<Assignment> {
        let stored = annotations.get(ASSIGNMENT).map(|text| serde_json::from_str(&text)).transpose();
        if stored.is_err() {
            let wait = self.timings.long_duration();
            tracing::warn!(
                "the lock's annotation {ASSIGNMENT} does not parse. The shards are assigned anew in {wait:?}"
            );
            self.first_grant_at = self.api.env.boot_time() + wait;
        }
        self.assignment = stored.ok().flatten().unwrap_or_default();
        self.roster.begin_term();
        self.settled.send_replace(self.assignment.clone());
        self.settled.subscribe()
    }

    /// Call this after [`begin_term`](Self::begin_term), and drop the future when the term is over.
    pub(crate) async fn lead(&mut self, annotations: &LeaseAnnotations) -> Infallible {
        loop {
            let began = self.api.env.boot_time();
            let failure =
                self.list_and_watch(annotations).await.err().filter(|failure| !failure.may_be_a_race());
            let error =
                failure.map(|failure| failure.to_error("assign the shards", &self.source.kind).to_string());
            if let Some(error) = error.filter(|error| self.last_error.as_ref() != Some(error)) {
                tracing::warn!("{error}");
                self.last_error = Some(error);
            }
            sleep((self.timings.retry_period() / 4).saturating_sub(self.api.env.boot_time().since(began)))
                .await;
        }
    }

    /// Returns when a new list is needed.
    async fn list_and_watch(&mut self, annotations: &LeaseAnnotations) -> Result<(), Failure> {
        let (version, env) = (self.list().await?, self.api.env.clone());
        self.decide(annotations).await?;
        let (start, parser) = (Start::After(&version), self.parser.clone());
        let opening =
            self.api.watch(&self.source, Some(&self.namespace), start, parser, self.api.watch_timeout());
        let Ok(events) = timeout(self.timings.call_timeout(), opening).await else { return Ok(()) };
        let mut events = events?;
        loop {
            let (expiry, first_grant_at) =
                (self.roster.next_expiry(), Some(self.first_grant_at).filter(|_| self.roster.has_news));
            tokio::select! {
                biased;
                // The leader's own replica is a member too, so a silent watch has stalled.
                event = timeout(self.timings.retry_period() * 2, events.try_next()) => match event.unwrap_or(Ok(None))? {
                    Some(Event::Put(record)) => self.roster.observe(env.boot_time(), record),
                    Some(Event::Deleted(last)) => {
                        self.roster.observe(env.boot_time(), last.clone());
                        self.roster.deleted(env.boot_time(), last.key.name());
                    }
                    Some(Event::Bookmark(_) | Event::EndOfList(_)) => {}
                    None => return Ok(()),
                },
                Some(()) = OptionFuture::from(expiry.as_ref().map(|(at, _)| env.sleep_until(*at))) => {
                    self.evict(&expiry.map(|(_, name)| name).unwrap_or_default()).await?;
                }
                Some(()) = OptionFuture::from(first_grant_at.map(|at| env.sleep_until(at))) => {}
            }
            self.last_error = None;
            self.decide(annotations).await?;
        }
    }

    async fn list(&mut self) -> Result<Version, Failure> {
        let (mut pages, mut records) =
            (Pages::of(&self.api, &self.source, Some(&self.namespace), &self.parser), Vec::new());
        let too_slow = |_| Err(Failure::NoReply("the list of the replicas' Leases takes too long".into()));
        while let Some(page) =
            timeout(self.timings.call_timeout(), pages.next()).await.unwrap_or_else(too_slow)?
        {
            records.extend(page);
        }
        self.roster.listed(self.api.env.boot_time(), records, self.assignment.members.keys());
        Ok(pages.version())
    }

    /// Clears the holder of an expired Lease. The write fails if the member has renewed the Lease after all.
    async fn evict(&mut self, name: &str) -> Result<(), Failure> {
        let Some(record) = self.roster.lease_of(name) else {
            self.roster.mark_gone(name);
            return Ok(());
        };
        let mut lease: Value = serde_json::from_str(&record.json()).map_err(Failure::undecodable_reply)?;
        (lease["apiVersion"], lease["kind"]) = (json!(self.source.kind.api_version), json!("Lease"));
        let holder = lease["spec"]["holderIdentity"].take();
        let reply = self.send(Call::Replace(lease), &record).await?;
        tracing::warn!(
            "the replica {holder} has not renewed its Lease {name}, so its shards go to the others"
        );
        let evicted = self.parser.parse(&reply).map_err(Failure::undecodable_reply)?;
        self.roster.observe(self.api.env.boot_time(), Arc::new(evicted));
        Ok(())
    }

    async fn decide(&mut self, annotations: &LeaseAnnotations) -> Result<(), Failure> {
        let is_early = self.assignment.members.is_empty() && self.api.env.boot_time() < self.first_grant_at;
        if is_early || !self.roster.has_news {
            return Ok(());
        }
        self.collect_groups(annotations);
        self.assignment.advance(&self.roster.members, &self.wants);
        let text =
            serde_json::to_string(&self.assignment).ok().filter(|_| !self.assignment.members.is_empty());
        let revision = annotations.set(ASSIGNMENT, text);
        let gone = self.roster.members.iter().filter(|(_, member)| member.liveness == Liveness::Gone);
        for name in Vec::from_iter(gone.map(|(name, _)| name.clone())) {
            // A later leader would have to wait for a member that the lock names and that has no Lease.
            annotations.until_stored(revision).await;
            if let Some(lease) = self.roster.lease_of(&name) {
                let options = json!({"preconditions": {"resourceVersion": lease.version}});
                self.send(Call::Delete(options), &lease).await?;
            }
            self.roster.forget(&name);
        }
        self.roster.has_news = false;
        self.settled.send_replace(self.assignment.clone());
        Ok(())
    }

    /// Copies each member's stored groups to the lock, where the next holder of their shard will find them.
    fn collect_groups(&self, annotations: &LeaseAnnotations) {
        annotations.edit_groups(|groups| {
            for (name, allotment) in &self.assignment.members {
                let (theirs, shards) =
                    (StoredGroups::parse(self.roster.groups_of(name)), allotment.occupied());
                let is_theirs = |hook: &str, key: &_| self.assignment.layout.has_group(&shards, hook, key);
                // A member copies the groups of its shards from the lock before it answers a revision.
                let member = self.roster.members.get(name);
                if member
                    .is_some_and(|member| member.is_witnessed && member.report.revision == allotment.revision)
                {
                    groups.retain(|hook, key| !is_theirs(hook, key) || theirs.has(hook, key));
                }
                groups.copy(&theirs, is_theirs);
            }
        });
    }

    async fn send(&self, call: Call, lease: &Record) -> Result<String, Failure> {
        let request = Request {
            manager: Some("leader-election".into()),
            ..Request::new(call, &self.source.kind, &lease.key)
        };
        self.api.send(&request, self.timings.call_timeout()).await
    }
}
