//! `uninstall`: removes what `manifests` has installed, apart from the namespace and the CRDs.
//!
//! The command finds the [`objects`] by their names and labels, so it needs none of the flags that `manifests` was
//! given. Each step is safe to repeat. With `--purge`, [`purge`] runs first.

mod objects;
mod purge;

use std::{sync::Arc, time::Duration};

use k8s_openapi::{
    api::{
        admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration},
        apps::v1::Deployment,
        coordination::v1::Lease,
        core::v1::{Pod, Secret, Service, ServiceAccount},
        policy::v1::PodDisruptionBudget,
        rbac::v1::{ClusterRole, ClusterRoleBinding, Role, RoleBinding},
    },
    jiff::Timestamp,
};

use self::objects::{FoundObject, ObjectClient, lines};
use super::{connect, flags::StandardFlags, print};
use crate::{
    controller::QueueHooks,
    election::is_live,
    install::InstallTarget,
    operator::Operator,
    sharding::coordinator::members_of,
    types::{KindInfo, Selectors, Source, marks},
};

#[derive(clap::Args)]
pub(super) struct UninstallFlags {
    /// First delete every custom object and what it owns, and then the CRDs
    #[arg(long)]
    purge: bool,

    /// Do not ask before --purge
    #[arg(long)]
    yes: bool,

    /// How long to wait for objects to go
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = super::flags::duration)]
    timeout: Duration,
}

struct Uninstall<'a> {
    operator: &'a Operator,
    target: InstallTarget<'a>,
    server: String,
    objects: ObjectClient,
}

pub(super) async fn run(
    operator: &Operator,
    target: InstallTarget<'_>,
    flags: &StandardFlags,
    settings: UninstallFlags,
) -> Result<(), String> {
    let connector = connect(operator, flags).await?;
    let objects = ObjectClient { api: connector.client()?, timeout: settings.timeout };
    let uninstall = Uninstall { operator, target, server: connector.server().to_string(), objects };

    let InstallTarget { operator: name, namespace } = target;
    let mut deployments = uninstall.labelled(KindInfo::of::<Deployment>(), None).await?;
    deployments.retain(|found| uninstall.selects_its_pods(found));
    let (ours, others): (Vec<_>, Vec<_>) =
        deployments.into_iter().partition(|found| found.key.namespace() == Some(namespace));
    match others.first().and_then(|other| other.key.namespace()) {
        Some(other) if settings.purge && !ours.is_empty() => {
            return Err(format!(
                "{name} is also installed in the namespace {other}, and needs the same CRDs. Uninstall that first"
            ));
        }
        Some(other) if ours.is_empty() && (settings.purge || uninstall.roles().await?.is_empty()) => {
            return Err(format!(
                "{name} is not installed in the namespace {namespace}, but in {other}. Pass --namespace {other}"
            ));
        }
        _ => {}
    }
    if settings.purge {
        uninstall.purge(settings.yes, !ours.is_empty()).await?;
    }
    // List now, because the list may need the conversion webhook, which is about to be removed.
    let held = uninstall.finalized_objects().await;
    uninstall.remove(&ours).await?;
    uninstall.report(held).await
}

impl Uninstall<'_> {
    /// Deletes the installation. The webhook configurations go first, because they would refuse writes once the pods
    /// are gone. The roles go last, so that the leader can still release its lock.
    async fn remove(&self, deployments: &[FoundObject]) -> Result<(), String> {
        for object in self.webhook_configurations().await?.iter().chain(deployments) {
            self.delete(object).await?;
        }
        let (InstallTarget { operator: name, namespace }, metadata_only) = (self.target, true);
        let selectors =
            Selectors::parse(&format!("app.kubernetes.io/name={name},control-plane=controller-manager"), "")?;
        let pods = Source { kind: KindInfo::of::<Pod>(), selectors, metadata_only };
        let remedy = "The roles are untouched. See why the pods do not stop";
        self.objects
            .await_none(async || self.objects.list(pods.clone(), Some(namespace)).await, remedy)
            .await?;

        let (mut rest, mut roles) = (Vec::new(), self.roles().await?);
        for kind in [KindInfo::of::<PodDisruptionBudget>(), KindInfo::of::<Service>()] {
            let labelled = self.labelled(kind, Some(namespace)).await?;
            rest.extend(labelled.into_iter().filter(|found| self.selects_its_pods(found)));
        }
        rest.extend(self.metrics_objects().await?);
        // An unrelated application with the same name can also have such a ServiceAccount and Role, so these alone are
        // left in place.
        if deployments.is_empty() && roles.iter().all(|role| role.key.name() == name) {
            roles.clear();
        } else {
            let accounts = self.labelled(KindInfo::of::<ServiceAccount>(), Some(namespace)).await?;
            rest.extend(accounts.into_iter().filter(|found| found.key.name() == name));
        }
        let secret = format!("metadata.name={}", self.operator.endpoint(namespace).secret_name());
        let selectors = Selectors::parse(&format!("app.kubernetes.io/managed-by={name}"), &secret)?;
        let secrets = Source { kind: KindInfo::of::<Secret>(), selectors, metadata_only };
        rest.extend(self.objects.list(secrets, Some(namespace)).await?);
        let restarts = Source::named(KindInfo::of::<Lease>(), &self.operator.restarts_lease());
        rest.extend(self.objects.list(restarts, Some(namespace)).await.unwrap_or_default());
        // Keep a Lease that is still held, because its holder would not notice the deletion.
        let members = self
            .objects
            .list(members_of(&self.operator.candidacy.lock.name), Some(namespace))
            .await
            .unwrap_or_default();
        for lock in self
            .locks()
            .await?
            .into_iter()
            .filter(|lock| lock.key.namespace() == Some(namespace))
            .chain(members)
        {
            match is_held(&lock, self.objects.api.env.wall_time()) {
                true => print(&format!("{lock} stays, because a replica holds it\n"))?,
                false => rest.push(lock),
            }
        }
        for object in rest.iter().chain(&roles) {
            self.delete(object).await?;
        }
        Ok(())
    }

    /// The objects for secure metrics. The last two are optional, so a kind that cannot be listed has none.
    async fn metrics_objects(&self) -> Result<Vec<FoundObject>, String> {
        let (namespace, name) = (Some(self.target.namespace), self.target.metrics_name());
        let mut found = self.labelled(KindInfo::of::<Service>(), namespace).await?;
        for kind in [
            KindInfo::new("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies", true),
            KindInfo::new("monitoring.coreos.com/v1", "ServiceMonitor", "servicemonitors", true),
        ] {
            found.extend(self.labelled(kind, namespace).await.unwrap_or_default());
        }
        found.retain(|it| {
            it.key.name() == name && it.json["metadata"]["labels"]["control-plane"] == "controller-manager"
        });
        Ok(found)
    }

    async fn report(&self, held: Result<Vec<FoundObject>, String>) -> Result<(), String> {
        let InstallTarget { operator: name, namespace } = self.target;
        let mut text =
            format!("{name} is not installed in the namespace {namespace} any more. The namespace stays\n");
        let mut crds = self.crds().await?;
        if !crds.is_empty() {
            text += &format!("these CRDs stay, with their objects (--purge deletes them):\n{}", lines(&crds));
        }
        crds.retain(|crd| {
            let conversion = &crd.json["spec"]["conversion"];
            conversion["strategy"] == "Webhook" && self.leads_here(&conversion["webhook"])
        });
        if !crds.is_empty() {
            text += &format!(
                "these have lost their conversion webhook, so an object can be read only in the version that it is stored in:\n{}",
                lines(&crds)
            );
        }
        text += &match held {
            Ok(none) if none.is_empty() => String::new(),
            Ok(held) => format!(
                "these still carry its finalizers, so their deletion waits until it is back or you remove those:\n{}",
                lines(&held)
            ),
            Err(problem) => format!("some objects may still carry its finalizers: {problem}\n"),
        };
        print(&text)
    }

    async fn delete(&self, object: &FoundObject) -> Result<(), String> {
        self.objects.delete(object).await?;
        print(&format!("deleted {object}\n"))
    }

    async fn labelled(
        &self,
        kind: Arc<KindInfo>,
        namespace: Option<&str>,
    ) -> Result<Vec<FoundObject>, String> {
        let selectors = Selectors::parse(&format!("app.kubernetes.io/name={}", self.target.operator), "")?;
        self.objects.list(Source { kind, selectors, metadata_only: false }, namespace).await
    }

    /// Whether `object` has the operator's name and selects the operator's pods. A workload that the operator manages
    /// can have the same name and name label, but not the `control-plane` label too.
    fn selects_its_pods(&self, object: &FoundObject) -> bool {
        let selector = &object.json["spec"]["selector"];
        object.key.name() == self.target.operator
            && selector.get("matchLabels").unwrap_or(selector)["control-plane"] == "controller-manager"
    }

    async fn webhook_configurations(&self) -> Result<Vec<FoundObject>, String> {
        let InstallTarget { operator, namespace } = self.target;
        let mut found = self.labelled(KindInfo::of::<ValidatingWebhookConfiguration>(), None).await?;
        found.extend(self.labelled(KindInfo::of::<MutatingWebhookConfiguration>(), None).await?);
        found.retain(|found| {
            let mut webhooks = found.json["webhooks"].as_array().into_iter().flatten();
            [operator, &format!("{operator}.{namespace}")].contains(&found.key.name())
                && webhooks.all(|webhook| self.leads_here(webhook))
        });
        Ok(found)
    }

    /// Whether a webhook does not name the Service of another installation.
    fn leads_here(&self, webhook: &serde_json::Value) -> bool {
        webhook["clientConfig"]["service"]["namespace"]
            .as_str()
            .is_none_or(|namespace| namespace == self.target.namespace)
    }

    /// Returns the installation's roles and bindings, in all namespaces.
    async fn roles(&self) -> Result<Vec<FoundObject>, String> {
        let mut found = Vec::new();
        for kind in [
            KindInfo::of::<RoleBinding>(),
            KindInfo::of::<Role>(),
            KindInfo::of::<ClusterRoleBinding>(),
            KindInfo::of::<ClusterRole>(),
        ] {
            found.extend(self.labelled(kind, None).await?);
        }
        found.retain(|role| {
            let is_for_readers =
                *role.kind.kind == *"ClusterRole" && role.key.name() == self.target.metrics_reader_name();
            is_for_readers || role.key.name() == self.target.role_name(role.key.namespace())
        });
        Ok(found)
    }

    /// Returns the Leases that have the name of the operator's lock, in all namespaces.
    async fn locks(&self) -> Result<Vec<FoundObject>, String> {
        self.objects
            .list(Source::named(KindInfo::of::<Lease>(), &self.operator.candidacy.lock.name), None)
            .await
    }

    /// Returns the objects that carry one of the operator's finalizers.
    async fn finalized_objects(&self) -> Result<Vec<FoundObject>, String> {
        let mut held = Vec::new();
        let queues =
            self.operator.specs.iter().flat_map(|spec| spec.queues.iter().map(move |queue| (spec, queue)));
        for (spec, queue) in queues {
            if let QueueHooks::Objects(hooks) = &queue.hooks
                && (!hooks.finalizers.is_empty() || hooks.may_finalize_children)
            {
                let kind = &self.operator.declarations.catalog.view_of(queue.trigger.store).source.kind;
                let for_children = marks::finalizer_of(&spec.manager(&self.operator.name));
                let has_ours = |object: &FoundObject| {
                    let mut ours = hooks.finalizers.iter().map(|(name, _)| name).chain([&for_children]);
                    ours.any(|name| object.finalizers().contains(&name.as_str()))
                };
                held.extend(self.objects.all(kind).await?.into_iter().filter(has_ours));
            }
        }
        Ok(held)
    }
}

fn is_held(lease: &FoundObject, now: Timestamp) -> bool {
    serde::Deserialize::deserialize(&lease.json).is_ok_and(|lease| is_live(&lease, now))
}
