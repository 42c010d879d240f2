//! Keeps a Deployment, a Service and a ServiceMonitor for each WebApp.

pub mod api;
mod children;

use k8s_openapi::api::{apps::v1::Deployment, core::v1::Service};
use operator_core::prelude::*;

use crate::api::{ServiceMonitor, WebApp};

#[derive(Controller)]
#[controller(plannable, sharded)]
struct Deployer {
    deployments: Owned<Deployment>,
    services: Owned<Service>,
    #[handle(optional)]
    monitors: Owned<ServiceMonitor>,
    status: StatusWriter<WebApp>,
}

#[hooks]
impl Deployer {
    #[reconcile(error_condition = "Ready")]
    async fn deploy(&self, cx: &Cx, app: &WebApp) -> Result<()> {
        let deployment = self.deployments.apply(cx, app, app.deployment()).await?;
        self.services.apply_only(cx, app, app.service()).await?;
        self.monitors.apply_only(cx, app, [app.monitor()]).await?;
        Ok(self.status.set(cx, app, app.status_from(&deployment)).await?)
    }
}

/// The operator, for `main` and for tests.
pub fn operator() -> Operator {
    Operator::new("webapp").crd::<WebApp>().controller::<Deployer>()
}
