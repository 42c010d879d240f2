//! A visit is a part of a run that works in one member cluster, with a context of its own.
//!
//! A visit begins only if the member's caches can be trusted, so an object of a member that does not answer never reads
//! as absent. It is dropped when waiting for the member would hold up other work. Its key then runs again when the
//! member can go on. A write that was already sent still completes, because writes run in tasks of their own.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{
    cached::Cx,
    child_log::{ChildLog, MemberLog},
    live::LiveCx,
    patience::{AtHome, EndOfVisit, Patience},
};
use crate::{
    cache::StoreId,
    client::ApiClient,
    member::{Member, MemberCluster},
    queue::{Dependency, ReadScope},
    term::{Hindrance, ListedMembers, Term},
    types::{ClusterError, Error, ErrorKind, ObjectKey, Result},
};

/// The clusters that a field reaches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    /// The cluster of the controller's own keys.
    Home,
    Members,
}

/// What the context of a visit has besides that of a run.
pub(crate) struct Visit {
    pub(crate) home: LiveCx,
    pub(crate) member: Member,
    pub(crate) cluster: Arc<MemberCluster>,
    pub(crate) placement: Arc<Placement>,
    pub(super) api: ApiClient,
    pub(super) children: Arc<Mutex<Option<ChildLog>>>,
    pub(crate) purpose: VisitPurpose,
    patience: Arc<Patience>,
}

/// What the visits of one call of a method of `Members` have in common.
#[derive(Clone, Copy, Default)]
pub(crate) struct VisitPurpose {
    /// Whether the hook had already gone on without a member's result, in which case the visit prunes nothing.
    pub(crate) follows_a_miss: bool,
    /// Whether the call is `only_in`, and is the hook's first call that works in members.
    pub(crate) is_listing: bool,
}

/// One cluster in the annotation [`marks::placement_of`](crate::types::marks::placement_of).
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub(crate) struct RecordedCluster {
    /// The members that are known to lead to the cluster.
    pub(crate) names: BTreeSet<String>,
    /// Whether only a listing visit has ever written children there. A run that fails or waits may not have reached its
    /// other visits, so it leaves only such a cluster.
    pub(crate) listed: bool,
}

/// By the UID of each cluster.
pub(crate) type RecordedClusters = BTreeMap<String, RecordedCluster>;

/// The clusters that are recorded on the hook's own object. The visits of one hook share this, so that they add
/// themselves in one write.
#[derive(Default)]
pub(crate) struct Placement {
    /// The clusters that visits are about to write children to.
    pub(crate) wanted: Mutex<RecordedClusters>,
    stored: tokio::sync::Mutex<Option<RecordedClusters>>,
}

pub(crate) enum VisitError {
    /// The member is still connecting, or has stalled for a moment. That is not worth a report yet.
    Pending,
    /// The work was not begun or was dropped, for this reason.
    Unavailable(Arc<str>),
    Failed(Error),
}

impl VisitError {
    pub(crate) fn into_error(self) -> Error {
        match self {
            Self::Pending => ClusterError::connecting("the cluster to answer").into(),
            Self::Unavailable(reason) => {
                ClusterError::waiting(format_args!("the cluster, since {reason}")).into()
            }
            Self::Failed(error) => error,
        }
    }
}

/// The right to write to the hook's own object from a visit. Only one visit of a hook has it at a time.
pub(crate) struct OwnerWrite<'a> {
    /// The record of clusters as it was last read or written.
    pub(crate) recorded: tokio::sync::MutexGuard<'a, Option<RecordedClusters>>,
    _at_home: AtHome<'a>,
}

impl Visit {
    /// The token that is cancelled when the visit ends.
    pub(super) fn end(&self) -> CancellationToken {
        self.patience.ended.clone()
    }

    pub(crate) async fn begin_owner_write(&self) -> OwnerWrite<'_> {
        let _at_home = self.patience.at_home();
        OwnerWrite { recorded: self.placement.stored.lock().await, _at_home }
    }
}

impl LiveCx {
    /// Runs the key again when the member changes. `name` is a member's name, or the UID of its cluster.
    pub(crate) fn depend_on_member(&self, name: &str) {
        self.depend_on_members(ReadScope::Name(ObjectKey::new(None, name)));
    }

    pub(crate) fn depend_on_members(&self, scope: ReadScope) {
        self.schedule(|scheduler, run| scheduler.depend(run, Dependency { store: StoreId::MEMBERS, scope }));
    }

    /// The members, or an error until their source has listed them.
    pub(crate) fn listed_members(&self) -> Result<Arc<ListedMembers>, ClusterError> {
        if self.is_init() {
            let reason =
                "one member would hold up every controller. Use a `#[while_leading]` task, or `each_member`";
            return Err(ClusterError::cannot(
                ErrorKind::Invalid,
                "use the member clusters in `#[on_init]`",
                reason,
            ));
        }
        let listed = || self.home().term().members()?.listed();
        let unlisted = || ClusterError::connecting("the list of the member clusters");
        listed().ok_or(()).or_else(|()| {
            self.depend_on_members(ReadScope::State);
            listed().ok_or_else(unlisted)
        })
    }

    pub(crate) async fn visit_member<T, Work: Future<Output = Result<T>>>(
        &self,
        member: &Member,
        purpose: VisitPurpose,
        work: impl FnOnce(Cx) -> Work,
    ) -> Result<T, VisitError> {
        let home = self.home();
        home.depend_on_member(&member.name);
        home.children()
            .iter_mut()
            .for_each(|log| _ = log.remote.get_or_insert_default().wanted.insert(member.name.clone()));
        let (term, cluster) = home.term_in(member)?;
        let patience = Arc::new(Patience::new(home.clone(), cluster.clone()));
        let (_end, cx) = (EndOfVisit(patience.clone()), home.enter(member, term, &patience, purpose));
        let prepared = async {
            cx.catch_up().await?;
            work(Cx(cx.clone())).await.map_err(VisitError::Failed)
        };
        let result = tokio::select! {
            biased;
            result = prepared.instrument(tracing::error_span!("member", cluster = member.name())) => result,
            reason = cluster.until_outage() => Err(VisitError::Unavailable(reason)),
            () = cx.term().closing().cancelled() => Err(VisitError::Unavailable("it is no longer a member".into())),
            () = patience.until_impatient() => Err(cx.postpone()),
        };
        if let Some(child) = cx.unwritten().take() {
            home.unwritten().get_or_insert(format!("{child}, in the cluster {member}"));
        }
        for remote in home.children().iter_mut().flat_map(|log| &mut log.remote) {
            remote
                .visited
                .get_mut(&cluster.uid)
                .into_iter()
                .for_each(|log| log.is_incomplete |= result.is_err());
        }
        result
    }

    fn term_in(&self, member: &Member) -> Result<(Arc<Term>, Arc<MemberCluster>), VisitError> {
        let gone = || VisitError::Unavailable("it is no longer a member".into());
        let listed = self.listed_members().map_err(|error| VisitError::Failed(error.into()))?;
        match listed.by_name.get(&member.name).ok_or_else(gone)?.term_for(self.position(), self.env().now()) {
            Ok(term) => Ok((term.clone(), term.member_cluster().ok_or_else(gone)?.clone())),
            Err(Hindrance::Failing(reason)) => Err(VisitError::Unavailable(reason)),
            Err(Hindrance::Connecting(time_left)) => {
                self.with_run(|run| run.rerun_after(time_left));
                Err(VisitError::Pending)
            }
        }
    }

    /// Returns the context of a visit. The visits of one hook to one cluster share their log of children.
    fn enter(
        &self,
        member: &Member,
        term: Arc<Term>,
        patience: &Arc<Patience>,
        purpose: VisitPurpose,
    ) -> Self {
        let cluster = patience.cluster.clone();
        let shared = self.children().as_mut().map(|log| {
            let remote = log.remote.get_or_insert_default();
            let visited = remote.visited.entry(cluster.uid.clone()).or_insert_with(|| MemberLog {
                member: member.clone(),
                children: Arc::new(Mutex::new(Some(ChildLog::default()))),
                is_incomplete: false,
                purpose,
            });
            visited.purpose.follows_a_miss |= purpose.follows_a_miss;
            (visited.children.clone(), remote.placement.clone())
        });
        let ((children, placement), mut api, asked) =
            (shared.unwrap_or_default(), term.api().clone(), patience.clone());
        api.admits = Some(Arc::new(move || asked.admits_request()));
        let visit = Visit {
            home: self.clone(),
            member: member.clone(),
            cluster,
            placement,
            api,
            children,
            purpose,
            patience: patience.clone(),
        };
        self.visiting(term, visit)
    }

    /// Makes sure that the member's caches show the key's earlier writes, as a run does for its own cluster. The
    /// writes of a visit that is still going on are not earlier, but concurrent.
    async fn catch_up(&self) -> Result<(), VisitError> {
        let Some(key) = self.keyed().map(|(run, _)| &run.queue_key) else { return Ok(()) };
        let (pending, failed) =
            (self.pending_writes(), |error: ClusterError| VisitError::Failed(error.into()));
        if pending.has_writes_of_ended_visits_for(key) {
            return Err(self.postpone());
        }
        for target in pending.unread_by(key) {
            self.refresh(&target).await.map_err(failed)?;
            pending.mark_read(key, &target);
        }
        if self.home().is_last_hook() {
            self.wait_out_remote_writes().await?;
        }
        Ok(())
    }

    /// Fails while one of the key's writes to this member may still land. After that, reads their objects live.
    pub(crate) async fn wait_out_remote_writes(&self) -> Result<(), VisitError> {
        let Some(key) = self.keyed().map(|(run, _)| &run.queue_key) else { return Ok(()) };
        for (target, deadline) in self.pending_writes().recent_of(key, self.env().now()) {
            if let Some(time_left) =
                deadline.checked_duration_since(self.env().now()).filter(|left| !left.is_zero())
            {
                self.with_run(|run| run.postpone(time_left));
                return Err(VisitError::Unavailable(
                    "a write that it has not answered may still land".into(),
                ));
            }
            self.refresh(&target).await.map_err(|error| VisitError::Failed(error.into()))?;
            self.pending_writes().forget_recent(key, &target, self.env().now());
        }
        Ok(())
    }

    /// Has the key run again when the member can take its requests.
    fn postpone(&self) -> VisitError {
        if let Some(((run, _), cluster)) = self.keyed().zip(self.term().member_cluster()) {
            cluster.postponed.push(run.queue_key.clone());
            if !cluster.responsiveness.is_slow(self.env().now()) {
                return VisitError::Pending;
            }
        }
        VisitError::Unavailable("it is slow to answer".into())
    }
}
