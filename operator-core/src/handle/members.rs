//! The handle for member clusters.

use std::{collections::BTreeSet, fmt, sync::Arc};

use futures::future::join_all;
use kube::core::{Selector, SelectorExt};
use parking_lot::Mutex;

use crate::{
    context::{Cx, RemoteFields, Unseen, VisitError, VisitPurpose, Withdrawal},
    declare::{Fields, Handle, NoOptions},
    member::Member,
    queue::ReadScope,
    telemetry::RunEvent,
    types::{AsObject, ClusterError, Error, ErrorKind, NotReady, Result, Seal, Severity},
    write::{Owner, children::teardown::can_add_finalizer},
};

/// Lists the member clusters, and lets a hook work in them through its fields that have `#[handle(in_members)]`.
///
/// ```
/// use k8s_openapi::api::core::v1::{ConfigMap, Namespace};
/// use operator_core::prelude::*;
///
/// /// Announces each of our namespaces in every member.
/// #[derive(Controller)]
/// struct Announcer {
///     members: Members,
///     #[handle(in_members)]
///     configs: Owned<ConfigMap>,
/// }
///
/// #[hooks]
/// impl Announcer {
///     #[reconcile]
///     async fn announce(&self, cx: &Cx, namespace: &Namespace) -> Result<()> {
///         let mut notice = ConfigMap::default();
///         notice.metadata.name = namespace.metadata.name.clone();
///         notice.metadata.namespace = Some("default".into());
///         let apply = async |cx| Ok(self.configs.apply(&cx, namespace, notice.clone()).await?);
///         self.members.in_each(cx, self.members.list(cx)?, apply).await?.all()?;
///         Ok(())
///     }
/// }
/// ```
#[derive(Clone)]
pub struct Members {
    fields: Arc<Mutex<RemoteFields>>,
}

impl Handle for Members {
    type Options = NoOptions;

    fn declare(fields: &mut Fields<'_>, _: NoOptions, _: Seal) -> Self {
        fields.has_members_field = true;
        Self { fields: fields.remote.clone() }
    }
}

impl Members {
    /// Every member, by name, whether or not it answers. The key runs again when a member joins, leaves or gets other
    /// labels. Until the members have been listed, the error is [`ErrorKind::NotSynced`].
    pub fn list(&self, cx: &Cx) -> Result<Vec<Member>, ClusterError> {
        self.select(cx, Selector::default())
    }

    /// As [`list`](Self::list), for the members whose labels match. If several of those lead to one cluster, only the
    /// first is returned.
    pub fn select(&self, cx: &Cx, labels: impl Into<Selector>) -> Result<Vec<Member>, ClusterError> {
        cx.home().note(|| RunEvent::Read("the member clusters".into()));
        cx.depend_on_members(ReadScope::State);
        let (listed, labels, mut clusters) = (cx.listed_members()?, labels.into(), BTreeSet::new());
        let matching = listed.by_name.values().filter(|listed| labels.matches(&listed.member.labels));
        let distinct = matching.filter(|listed| listed.uid.as_ref().is_none_or(|uid| clusters.insert(uid)));
        Ok(distinct.map(|listed| listed.member.clone()).collect())
    }

    /// The member of that name, if there is one. The key runs again when that changes.
    pub fn get(&self, cx: &Cx, name: impl AsRef<str>) -> Result<Option<Member>, ClusterError> {
        cx.home().note(|| RunEvent::Read(format!("the member cluster {}", name.as_ref())));
        cx.depend_on_member(name.as_ref());
        Ok(cx.listed_members()?.by_name.get(name.as_ref()).map(|listed| listed.member.clone()))
    }

    /// Calls `work` with a context that reaches `member`. Reads through that context subscribe, as they do at home.
    ///
    /// While the member does not answer, `work` is not called, and the error makes the hook wait. If the member is
    /// slow, `work` may be dropped at any `.await`, with the same error. The key runs again when the member can go on.
    pub async fn in_one<T, Work: Future<Output = Result<T>>>(
        &self,
        cx: &Cx,
        member: &Member,
        work: impl FnOnce(Cx) -> Work,
    ) -> Result<T> {
        let visited = cx.visit_member(member, begin_call(cx, false), work).await;
        visited.map_err(|error| named(member, conclude(cx, error)))
    }

    /// As [`in_one`](Self::in_one), in all of `members` at the same time. No member waits for another, or is affected
    /// by its failure. End the hook with [`PerMember::all`], so that it is retried or waits as needed.
    ///
    /// If a member is still connecting, or has only just stalled, this returns [`ErrorKind::NotSynced`] once the work
    /// in the others is done. The hook then runs again. So neither a new leader nor a hiccup changes any status.
    pub async fn in_each<T, Work: Future<Output = Result<T>>>(
        &self,
        cx: &Cx,
        members: impl IntoIterator<Item = Member>,
        work: impl Fn(Cx) -> Work,
    ) -> Result<PerMember<T>, ClusterError> {
        visit_each(cx, members.into_iter().collect(), begin_call(cx, false), work).await
    }

    /// As [`in_each`](Self::in_each), and when the hook returns, deletes the children of `owner` in every member that
    /// the hook has not worked in. `owner` must be the object of the `#[reconcile]` hook.
    ///
    /// If the hook fails or waits, it leaves only the members that its first call has chosen before and now leaves out,
    /// and children that hold data stay. Children that are retained or were created once always stay.
    pub async fn only_in<T, Form, Work: Future<Output = Result<T>>>(
        &self,
        cx: &Cx,
        owner: &impl AsObject<Form>,
        members: impl IntoIterator<Item = Member>,
        work: impl Fn(Cx) -> Work,
    ) -> Result<PerMember<T>, ClusterError> {
        if !can_add_finalizer(&Owner::of(cx.home(), owner.as_object())?) {
            let reason = "only that object's own `#[reconcile]` hook can, and only if the controller has an `Owned` or an \
                          `OwnedSet` with `in_members`, and the hook has no `labels` or `fields`";
            return Err(ClusterError::cannot(
                ErrorKind::Invalid,
                "choose the members that an owner has children in",
                reason,
            ));
        }
        let purpose = begin_call(cx, true);
        // A member that is still connecting may turn out to be a cluster that already has children.
        let results = visit_each(cx, members.into_iter().collect(), purpose, work).await?;
        for remote in cx.home().children().iter_mut().map(|log| log.remote.get_or_insert_default()) {
            let all = &mut remote
                .withdrawal
                .get_or_insert(Withdrawal { fields: self.fields.clone(), purpose })
                .purpose;
            (all.follows_a_miss, all.is_listing) =
                (all.follows_a_miss || purpose.follows_a_miss, all.is_listing || purpose.is_listing);
        }
        Ok(results)
    }
}

fn begin_call(cx: &Cx, is_only_in: bool) -> VisitPurpose {
    let is_first = cx.home().children().as_mut().is_some_and(|log| {
        let calls = &mut log.remote.get_or_insert_default().calls;
        *calls += 1;
        *calls == 1
    });
    VisitPurpose { follows_a_miss: cx.home().has_missed_a_member(), is_listing: is_only_in && is_first }
}

async fn visit_each<T, Work: Future<Output = Result<T>>>(
    cx: &Cx,
    members: Vec<Member>,
    purpose: VisitPurpose,
    work: impl Fn(Cx) -> Work,
) -> Result<PerMember<T>, ClusterError> {
    let mut visits = Vec::with_capacity(members.len());
    for member in &members {
        visits.push(cx.visit_member(member, purpose, &work));
    }
    let results = join_all(visits).await;
    let pending = results.iter().position(|result| matches!(result, Err(VisitError::Pending)));
    let results =
        Vec::from_iter(results.into_iter().map(|result| result.map_err(|error| conclude(cx, error))));
    match pending.map(|position| &members[position]) {
        Some(member) => Err(ClusterError::connecting(format_args!("the cluster {member} to answer"))),
        None => Ok(PerMember(members.into_iter().zip(results).collect())),
    }
}

/// Returns the error of a visit. A hook that goes on may lack that member's objects, so it must not prune.
fn conclude(cx: &Cx, error: VisitError) -> Error {
    if !matches!(&error, VisitError::Failed(error) if error.not_ready().is_some()) {
        cx.home().note_unseen(Unseen::Member);
    }
    let error = error.into_error();
    // The hook can return the error of only one member.
    error.retry_after.filter(|_| error.not_ready().is_some()).inspect(|delay| cx.rerun_after(*delay));
    error
}

fn named(member: &Member, error: Error) -> Error {
    error.in_context(format_args!("cluster {member}"))
}

impl fmt::Debug for Members {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Members")
    }
}

/// How the work in each member cluster has ended.
#[derive(Debug)]
#[must_use = "call `all`, so that the hook is retried after a failure in a member"]
pub struct PerMember<T>(Vec<(Member, Result<T>)>);

impl<T> PerMember<T> {
    /// Each member with its result, in the order in which they were given.
    pub fn iter(&self) -> impl Iterator<Item = (&Member, Result<&T, &Error>)> {
        self.0.iter().map(|(member, result)| (member, result.as_ref()))
    }

    /// The value from each member. If there are errors, returns the one that asks for the most, and names its member: a
    /// failure that is retried comes before a permanent one, and that before a wait.
    pub fn all(self) -> Result<Vec<T>> {
        let (mut values, mut errors) = (Vec::new(), Vec::new());
        for (member, result) in self.0 {
            result.map(|value| values.push(value)).unwrap_or_else(|error| errors.push((member, error)));
        }
        let worst = errors.into_iter().min_by_key(|(_, error)| match (error.severity(), error.not_ready()) {
            (Severity::Fatal, _) => 0,
            (Severity::Transient, None) => 1,
            (Severity::Permanent, _) | (_, Some(NotReady::Failed)) => 2,
            (Severity::Transient, Some(NotReady::Waiting)) => 3,
        });
        worst.map_or(Ok(values), |(member, error)| Err(named(&member, error)))
    }
}
