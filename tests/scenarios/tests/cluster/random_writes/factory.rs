//! The operator under test, which keeps whatever child a Widget's value holds as JSON.

use k8s_openapi::api::{
    apps::v1::DaemonSet,
    autoscaling::v2::HorizontalPodAutoscaler,
    batch::v1::{CronJob, Job},
    core::v1::{LimitRange, PersistentVolumeClaim, ResourceQuota, ServiceAccount},
    networking::v1::{Ingress, NetworkPolicy},
    policy::v1::PodDisruptionBudget,
    rbac::v1::RoleBinding,
};

use crate::support::*;

/// The kinds whose handles in [`Factory`] have the `recreate` option.
pub const RECREATED: [&str; 4] = ["Job", "RoleBinding", "Secret", "PersistentVolumeClaim"];

#[derive(Controller)]
pub struct Factory {
    deployments: Owned<Deployment>,
    stateful_sets: Owned<StatefulSet>,
    daemon_sets: Owned<DaemonSet>,
    cron_jobs: Owned<CronJob>,
    #[handle(recreate)]
    jobs: Owned<Job>,
    services: Owned<Service>,
    #[handle(recreate)]
    claims: Owned<PersistentVolumeClaim>,
    quotas: Owned<ResourceQuota>,
    limits: Owned<LimitRange>,
    policies: Owned<NetworkPolicy>,
    ingresses: Owned<Ingress>,
    budgets: Owned<PodDisruptionBudget>,
    autoscalers: Owned<HorizontalPodAutoscaler>,
    #[handle(recreate)]
    bindings: Owned<RoleBinding>,
    accounts: Owned<ServiceAccount>,
    #[handle(recreate)]
    secrets: Owned<Secret>,
    configs: Owned<ConfigMap>,
    gadgets: Owned<Gadget>,
    status: StatusWriter<Gadget>,
    journal: Given<Journal>,
}

#[hooks]
impl Factory {
    #[reconcile]
    async fn run(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        self.make(cx, widget).await.inspect_err(|error| _ = self.journal.note(format!("error: {error}")))
    }

    async fn make(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        let child: Value = serde_json::from_str(&widget.spec.value)?;
        macro_rules! apply_through {
            ($($field:ident: $kind:ident),*) => {$(
                if child["kind"] == stringify!($kind) {
                    self.$field.apply_only(cx, widget, [serde_json::from_value::<$kind>(child.clone())?]).await?;
                }
            )*};
        }
        apply_through! {
            deployments: Deployment, stateful_sets: StatefulSet, daemon_sets: DaemonSet, cron_jobs: CronJob, jobs: Job,
            services: Service, claims: PersistentVolumeClaim, quotas: ResourceQuota, limits: LimitRange,
            policies: NetworkPolicy, ingresses: Ingress, budgets: PodDisruptionBudget,
            autoscalers: HorizontalPodAutoscaler, bindings: RoleBinding, accounts: ServiceAccount, secrets: Secret,
            configs: ConfigMap, gadgets: Gadget
        }
        if child["kind"] == "Gadget"
            && let Some(gadget) = self.gadgets.get(cx, Key::beside(widget, "gadget"))?
        {
            let status = self.status.sharing(&["parents"], |parent: &Value| parent["controller"] == "us");
            status.set(cx, &gadget, child.get("status").cloned().unwrap_or(json!({}))).await?;
        }
        Ok(())
    }
}
