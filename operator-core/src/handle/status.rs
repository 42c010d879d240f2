//! The handle for status.

use std::{borrow::Borrow, future::poll_fn, marker::PhantomData, pin::pin, sync::Arc, task::Poll};

use futures::{
    FutureExt, StreamExt,
    future::{Fuse, FusedFuture},
    stream::FuturesUnordered,
};
use k8s_openapi::api;
use kube::core::object::HasStatus;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::sync::Semaphore;

use super::{cache::decoded, impl_clone_and_debug, listing::Undecodable};
use crate::{
    cache::Record,
    client::body,
    context::{AnyCx, LiveCx, Place},
    declare::{Fields, Handle, NoOptions},
    diff::{FieldPath, FieldSet},
    types::{Action, ClusterError, ErrorKind, Kind, KindInfo, Need, Seal, Verb, Version},
    write::{SharedList, StatusWrite, Target, children::prune, status::outdated},
};

/// Each call of [`StatusWriter::set_each`] has one write in flight, and a writer's calls share this many more. Every
/// write in flight needs a connection of its own, whose handshake costs as much as a dozen writes.
const EXTRA_WRITES: usize = 7;

/// Fails if a status no longer fits the object. It also gets the fields that the write would replace.
type UpToDate<'a> = dyn Fn(&Record, &dyn Fn() -> FieldSet) -> Result<(), ClusterError> + Sync + 'a;

/// A kind that has a status. `Origin` tells custom resources from built-in kinds, and is inferred.
#[diagnostic::on_unimplemented(
    message = "`{Self}` has no status",
    note = "give the resource one with `#[kube(status = \"...\")]`"
)]
pub trait WithStatus<Origin> {
    #[doc(hidden)]
    const SEAL: Seal;

    /// The type of the `status` field.
    type Status: Serialize + Send;
}

pub enum Custom {}
pub enum BuiltIn {}

#[diagnostic::do_not_recommend]
impl<K: HasStatus<Status: Serialize + Send>> WithStatus<Custom> for K {
    const SEAL: Seal = Seal;

    type Status = K::Status;
}

macro_rules! built_in_statuses {
    ($($group:ident::$version:ident { $($kind:ident: $status:ident),* })*) => {$($(
        #[diagnostic::do_not_recommend]
        impl WithStatus<BuiltIn> for api::$group::$version::$kind {
            const SEAL: Seal = Seal;

            type Status = api::$group::$version::$status;
        }
    )*)*};
}

built_in_statuses! {
    apps::v1 {
        DaemonSet: DaemonSetStatus, Deployment: DeploymentStatus, ReplicaSet: ReplicaSetStatus,
        StatefulSet: StatefulSetStatus
    }
    autoscaling::v2 { HorizontalPodAutoscaler: HorizontalPodAutoscalerStatus }
    batch::v1 { CronJob: CronJobStatus, Job: JobStatus }
    certificates::v1 { CertificateSigningRequest: CertificateSigningRequestStatus }
    core::v1 {
        Namespace: NamespaceStatus, Node: NodeStatus, PersistentVolume: PersistentVolumeStatus,
        PersistentVolumeClaim: PersistentVolumeClaimStatus, Pod: PodStatus, ResourceQuota: ResourceQuotaStatus,
        Service: ServiceStatus
    }
    networking::v1 { Ingress: IngressStatus }
    policy::v1 { PodDisruptionBudget: PodDisruptionBudgetStatus }
    storage::v1 { VolumeAttachment: VolumeAttachmentStatus }
}

/// Writes the status of objects of kind `K`, by server-side apply.
///
/// A status holds all the fields that this controller wants to own. A field left at `None` is not
/// sent, so another controller can own it, and it is removed if this one had set it.
///
/// ```
/// use k8s_openapi::api::core::v1::{LoadBalancerIngress, LoadBalancerStatus, Service, ServiceStatus};
/// use operator_core::prelude::*;
///
/// #[derive(Controller)]
/// struct Balancer {
///     status: StatusWriter<Service>,
/// }
///
/// #[hooks]
/// impl Balancer {
///     #[reconcile]
///     async fn publish(&self, cx: &Cx, service: &Service) -> Result<()> {
///         let ingress = LoadBalancerIngress { ip: Some("192.0.2.1".into()), ..Default::default() };
///         let load_balancer = Some(LoadBalancerStatus { ingress: Some(vec![ingress]) });
///         self.status.set(cx, service, ServiceStatus { load_balancer, conditions: None }).await?;
///         Ok(())
///     }
/// }
/// ```
pub struct StatusWriter<K> {
    kind: Arc<KindInfo>,
    shared_lists: Vec<SharedList>,
    extra_writes: Arc<Semaphore>,
    place: Place,
    marker: PhantomData<fn() -> K>,
}

impl_clone_and_debug!(StatusWriter { kind, shared_lists, extra_writes, place });

impl<K: Kind + Serialize> Handle for StatusWriter<K> {
    type Options = NoOptions;

    fn declare(fields: &mut Fields<'_>, _: NoOptions, _: Seal) -> Self {
        let kind = KindInfo::of::<K>();
        for action in [Action::on_object(&[Verb::Get]), Action::on("status", Verb::Patch)] {
            fields.need(Need::OnRead(kind.clone(), action));
        }
        let extra_writes = Arc::new(Semaphore::new(EXTRA_WRITES));
        Self { kind, shared_lists: Vec::new(), extra_writes, place: fields.place, marker: PhantomData }
    }
}

impl<K: Kind + Serialize> StatusWriter<K> {
    /// The same writer, for a status with a list that several controllers share, such as an HTTPRoute's `parents`.
    ///
    /// `list` is the path of field names from the status to the list. A write replaces the entries that `is_ours`
    /// accepts with the entries in the new status, and keeps all others in their order. An entry that does not decode
    /// is not ours. Conditions need no rule, since they are told apart by their type.
    ///
    /// ```
    /// use k8s_openapi::api::core::v1::{LoadBalancerIngress, Service};
    /// use operator_core::StatusWriter;
    ///
    /// fn for_our_addresses(status: &StatusWriter<Service>) -> StatusWriter<Service> {
    ///     status.sharing(&["loadBalancer", "ingress"], |entry: &LoadBalancerIngress| {
    ///         entry.ip.as_ref().is_some_and(|ip| ip.starts_with("192.0.2."))
    ///     })
    /// }
    /// ```
    #[must_use]
    pub fn sharing<Entry: DeserializeOwned>(
        &self,
        list: &[&str],
        is_ours: impl Fn(&Entry) -> bool + Send + Sync + 'static,
    ) -> Self {
        let mut writer = self.clone();
        writer.shared_lists.push(SharedList {
            names: list.iter().map(|&name| name.into()).collect(),
            is_ours: Arc::new(move |entry| Entry::deserialize(entry).is_ok_and(|entry| is_ours(&entry))),
        });
        writer
    }

    /// Sets the status of `object`, which is the version that the status was worked out from.
    ///
    /// Nothing is sent if nothing would change. If the object has since been deleted, or its spec or
    /// our own fields have changed, the error is [`ErrorKind::Stale`] and the key quietly runs again.
    /// Other changes do not get in the way.
    ///
    /// On a custom kind that this operator does not define, a write fails with [`ErrorKind::NotOwned`] if it would drop
    /// entries that another writer has put in an atomic list. Use [`sharing`](Self::sharing) to say which entries are
    /// ours.
    pub async fn set<Origin>(&self, cx: &LiveCx, object: &K, status: K::Status) -> Result<(), ClusterError>
    where
        K: WithStatus<Origin>,
    {
        cx.reader().check_place(self.place, self);
        let target = Target::of(cx, &self.kind, object.meta());
        let (uid, generation) = (target.uid_in(object.meta())?, object.meta().generation);
        let check = |current: &Record, fields: &dyn Fn() -> FieldSet| {
            self.check_up_to_date(&target, object, current, fields)
        };
        let status = self.checked_fields(&target, &status)?;
        self.send(&target, uid, generation, status, &check).await
    }

    /// As [`set`](Self::set), for an object that does not decode, so that its status can say so.
    ///
    /// The error is [`ErrorKind::Stale`] if anything in the object has changed since.
    pub async fn set_undecodable<Origin>(
        &self,
        cx: &LiveCx,
        object: &Undecodable<K>,
        status: K::Status,
    ) -> Result<(), ClusterError>
    where
        K: WithStatus<Origin>,
    {
        cx.reader().check_place(self.place, self);
        let seen = &object.entry.record;
        let target = Target::named(cx, &self.kind, seen.key.clone());
        let check = |current: &Record, _: &dyn Fn() -> FieldSet| {
            if current.is_same_version(seen) { Ok(()) } else { Err(target.changed_since_read()) }
        };
        let status = self.checked_fields(&target, &status)?;
        self.send(&target, &seen.uid, seen.field(&["metadata", "generation"]), status, &check).await
    }

    async fn send(
        &self,
        target: &Target<'_>,
        uid: &str,
        generation: Option<i64>,
        status: Value,
        check: &UpToDate<'_>,
    ) -> Result<(), ClusterError> {
        let (cx, shared_lists) = (target.cx, &self.shared_lists);
        if let Some(parts) = cx.own_status().as_mut().filter(|parts| *parts.uid == *uid) {
            let conditions = status.get("conditions").and_then(Value::as_array).into_iter().flatten();
            parts.condition_types =
                conditions.filter_map(|found| Some(found["type"].as_str()?.into())).collect();
            parts.has_observed_generation = status.get("observedGeneration").is_some();
        }
        let write = StatusWrite { target, uid, generation, status, shared_lists, is_partial: false };
        prune::before_status(cx).await?;
        match write.send(|current, fields, _| check(current, fields)).await {
            Ok(written) => {
                cx.note_status(written);
                Ok(())
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let reason =
                    "it has no status subresource. Install the CRD that the operator's `crds` prints";
                Err(target.error(ErrorKind::NotFound, reason))
            }
            Err(error) => Err(error),
        }
    }

    /// Sets the status of many objects, such as the members of a group, several at a time.
    ///
    /// One failure does not stop the rest, and the first is returned at the end. Objects that have
    /// changed meanwhile, or no longer decode, are passed over. It stops early if the run is cancelled.
    pub async fn set_each<'a, Origin, Object: Borrow<K> + 'a>(
        &self,
        cx: &LiveCx,
        objects: impl IntoIterator<Item = &'a Object>,
        mut status_of: impl FnMut(&'a K) -> K::Status,
    ) -> Result<(), ClusterError>
    where
        K: WithStatus<Origin>,
    {
        let mut objects = objects.into_iter().map(Borrow::borrow).collect::<Vec<&K>>().into_iter();
        prune::before_status(cx).await?;
        let mut next_write = || {
            let object = (!cx.is_cancelled()).then(|| objects.next())??;
            Some(self.set(cx, object, status_of(object)))
        };
        // Most writes are skipped at once, and reuse `own_write`. Each of the `extra_writes` needs an allocation, so they
        // start only while `own_write` waits for the server.
        let (mut own_write, mut extra_writes) = (pin!(Fuse::terminated()), FuturesUnordered::new());
        let mut first_failure = None;
        loop {
            let next_result = poll_fn(|task| {
                if !extra_writes.is_empty()
                    && let result @ Poll::Ready(_) = extra_writes.poll_next_unpin(task)
                {
                    return result;
                }
                if own_write.is_terminated()
                    && let Some(write) = next_write()
                {
                    own_write.set(write.fuse());
                }
                if let Poll::Ready(result) = own_write.as_mut().poll(task) {
                    return Poll::Ready(Some(result));
                }
                while let Ok(permit) = self.extra_writes.try_acquire()
                    && let Some(write) = next_write()
                {
                    extra_writes.push(write.inspect(move |_| drop(permit)));
                }
                match extra_writes.poll_next_unpin(task) {
                    Poll::Ready(None) if !own_write.is_terminated() => Poll::Pending,
                    polled => polled,
                }
            });
            match next_result.await {
                Some(Err(error)) if !matches!(error.kind(), ErrorKind::Stale | ErrorKind::Undecodable) => {
                    first_failure.get_or_insert(error);
                }
                // Skipped writes never wait, and a long run of them must not hog the thread.
                Some(_) => tokio::task::coop::consume_budget().await,
                None => break,
            }
        }
        let action = format_args!("set the status of every {}", self.kind.kind);
        let cut_short = || ClusterError::cannot(ErrorKind::Cancelled, action, "the run was cancelled");
        first_failure.or_else(|| objects.next().map(|_| cut_short())).map_or(Ok(()), Err)
    }

    /// Removes a field of the status, whoever owns it, as in `remove(cx, service, &["loadBalancer", "ingress"])`.
    ///
    /// It lands only if the field is still as in `object`. Otherwise the error is [`ErrorKind::Stale`].
    pub async fn remove(&self, cx: &LiveCx, object: &K, path: &[&str]) -> Result<(), ClusterError> {
        cx.reader().check_place(self.place, self);
        let target = Target::of(cx, &self.kind, object.meta());
        let path = FieldPath::of_fields(["status"].iter().chain(path).copied());
        let value_in = |object: &K| {
            Ok::<_, ClusterError>(path.get(&body::to_fields(object, &self.kind)?.into()).cloned())
        };
        prune::before_status(cx).await?;
        let written = target.edit_status(target.uid_in(object.meta())?, |current, stored| {
            if path.get(stored).is_none() {
                target.note_skip();
            } else if value_in(object)? != value_in(&*decoded(current, &self.kind)?)? {
                return Err(target.changed_since_read());
            }
            path.remove(stored);
            Ok(())
        });
        written.await.map(|reply| cx.note_status(reply))
    }

    /// Serializes `status`, and fails if a shared list has an entry that the list's rule rejects. Such an entry would
    /// be mistaken for another controller's, and be added again at each write.
    fn checked_fields(&self, target: &Target, status: &impl Serialize) -> Result<Value, ClusterError> {
        let mut status = body::to_fields(status, &self.kind)?;
        body::drop_unset(&mut status);
        let mut status = Value::Object(status);
        for list in &self.shared_lists {
            let mut are_ours = true;
            list.visit(&mut status, &mut |entries| {
                are_ours &= entries.iter().all(|entry| (list.is_ours)(entry))
            });
            if !are_ours {
                let reason = format_args!(
                    "`status.{}` has an entry that the rule given to `sharing` does not accept, or that does not decode into the rule's type. Pass only this controller's entries",
                    list.names.join(".")
                );
                return Err(target.error(ErrorKind::Invalid, reason));
            }
        }
        Ok(status)
    }

    /// Fails if `current` differs from `seen` in its spec or deletion timestamp, or in the `fields` of the status that
    /// the write would replace.
    fn check_up_to_date(
        &self,
        target: &Target,
        seen: &K,
        current: &Record,
        fields: &dyn Fn() -> FieldSet,
    ) -> Result<(), ClusterError> {
        let seen_version = Version::from(seen.meta().resource_version.as_deref().unwrap_or_default());
        if seen_version == current.version {
            return Ok(());
        }
        // All versions are serialized through `K`, so that equal values have the same JSON.
        let through_type = |record: &Record| body::to_fields(&*decoded::<K>(record, &self.kind)?, &self.kind);
        let (seen, now) = (body::to_fields(seen, &self.kind)?, through_type(current)?);
        let own_write = target.cx.status_written(&current.uid).filter(|own| own.version > seen_version);
        let known = own_write.map(|own| through_type(&own)).transpose()?;
        if outdated::intent_differs(&seen, &now)
            || outdated::status_differs(&fields(), &self.shared_lists, known.as_ref().unwrap_or(&seen), &now)
        {
            return Err(target.changed_since_read());
        }
        Ok(())
    }
}
