//! The handle for status.

use std::{borrow::Borrow, marker::PhantomData, sync::Arc};

use futures::{StreamExt, stream::FuturesUnordered};
use k8s_openapi::{api, apimachinery::pkg::apis::meta::v1::Time};
use kube::core::object::HasStatus;
use serde::{Serialize, de::IgnoredAny};
use serde_json::{Value, json};

use super::{Fields, Handle, NoOptions, Seal, cache::decoded, impl_clone_and_debug};
use crate::{
    cache::record::Record,
    client::{api::Call, body},
    context::live::LiveCx,
    vocabulary::{
        cluster_error::{ClusterError, ErrorKind},
        kind::{Kind, KindInfo},
        need::{Action, Need},
        verb::Verb,
        version::Version,
    },
    write::{guarded::Target, status},
};

/// How many writes of one [`StatusWriter::set_each`] are in flight at once.
const WRITES_AT_ONCE: usize = 8;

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
    marker: PhantomData<fn() -> K>,
}

impl_clone_and_debug!(StatusWriter { kind });

impl<K: Kind + Serialize> Handle for StatusWriter<K> {
    type Options = NoOptions;

    fn declare(fields: &mut Fields<'_>, _: NoOptions, _: Seal) -> Self {
        let kind = KindInfo::of::<K>();
        for action in [Action::on_object(&[Verb::Get]), Action::on("status", Verb::Patch)] {
            fields.need(Need::OnRead(kind.clone(), action));
        }
        Self { kind, marker: PhantomData }
    }
}

impl<K: Kind + Serialize> StatusWriter<K> {
    /// Sets the status of `object`, which is the version that the status was worked out from.
    ///
    /// Nothing is sent if nothing would change. If the object has since been deleted, or its spec or
    /// our own fields have changed, the error is [`ErrorKind::Stale`] and the key quietly runs again.
    /// Other changes do not get in the way.
    pub async fn set<Origin>(&self, cx: &LiveCx, object: &K, status: K::Status) -> Result<(), ClusterError>
    where
        K: WithStatus<Origin>,
    {
        let mut status = body::to_fields(&status, &self.kind)?;
        body::drop_unset(&mut status);
        let target = Target::of(cx, &self.kind, object.meta());
        let uid = target.uid_in(object.meta())?;
        let written = target
            .write(|current| self.plan(&target, object, status.clone(), target.same_object(current, uid)?));
        match written.await {
            Ok(written) => target.record_of(written).map(|reply| cx.note_status(reply)),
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
        let mut writes = FuturesUnordered::new();
        let mut first_failure = None;
        loop {
            while writes.len() < WRITES_AT_ONCE
                && !cx.is_cancelled()
                && let Some(object) = objects.next()
            {
                writes.push(self.set(cx, object, status_of(object)));
            }
            match writes.next().await {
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
        let (target, path) = (Target::of(cx, &self.kind, object.meta()), [&["status"], path].concat());
        let uid = target.uid_in(object.meta())?;
        let value_in = |object: &K| {
            let whole = Value::Object(body::to_fields(object, &self.kind)?);
            Ok::<_, ClusterError>(path.iter().try_fold(&whole, |value, name| value.get(name)).cloned())
        };
        let removal = body::to_fields(
            &path.iter().rfold(Value::Null, |inner, name| json!({*name: inner})),
            &self.kind,
        )?;
        let written = target.write(|current| {
            let current = target.same_object(current, uid)?;
            if current.field::<IgnoredAny>(&path).is_none() {
                return Ok(None);
            } else if value_in(object)? != value_in(&*decoded(current, &self.kind)?)? {
                return Err(target.stale("it changed since it was read"));
            }
            Ok(Some(Call::MergePatchStatus(body::guarded(removal.clone(), Some(current)))))
        });
        target.record_of(written.await?).map(|reply| cx.note_status(reply))
    }

    fn plan(
        &self,
        target: &Target,
        seen: &K,
        mut status: body::Fields,
        current: &Record,
    ) -> Result<Option<Call>, ClusterError> {
        let conditions: Vec<Value> = current.field(&["status", "conditions"]).unwrap_or_default();
        status::stamp_conditions(&mut status, &conditions, seen.meta().generation, &Time(target.cx.now()));
        let desired = body::Fields::from_iter((!status.is_empty()).then(|| ("status".into(), status.into())));
        if target.would_not_change(&desired, current, true) {
            return Ok(None);
        }
        let seen_version = Version::from(seen.meta().resource_version.as_deref().unwrap_or_default());
        if seen_version != current.version
            && self.is_outdated(target, seen, &seen_version, &desired, current)?
        {
            return Err(target.stale("it changed since it was read"));
        }
        Ok(Some(Call::ApplyStatus(target.body(desired, Some(current)))))
    }

    /// Whether `current` differs from `seen` in anything that `desired` rests on or would overwrite.
    fn is_outdated(
        &self,
        target: &Target,
        seen: &K,
        seen_version: &Version,
        desired: &body::Fields,
        current: &Record,
    ) -> Result<bool, ClusterError> {
        // All versions go through `K`, so that they spell equal values alike.
        let through_type = |record: &Record| body::to_fields(&*decoded::<K>(record, &self.kind)?, &self.kind);
        let (seen, now) = (body::to_fields(seen, &self.kind)?, through_type(current)?);
        if status::intent_differs(&seen, &now) {
            return Ok(true);
        }
        let known = match target.cx.status_written(&current.uid).filter(|own| own.version > *seen_version) {
            Some(own) => through_type(&own)?,
            None => seen,
        };
        let owned = current.applied_by(target.cx.manager(), true);
        let owned = owned.and_then(|applied| serde_json::from_str(&applied.fields).ok());
        let wanted = (!desired.is_empty()).then(|| status::shape_of(&json!(desired)));
        let (known, now) = (Value::Object(known), Value::Object(now));
        Ok(owned.iter().chain(&wanted).any(|shape| status::differs_within(shape, &known, &now)))
    }
}
