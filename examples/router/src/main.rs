//! Renders all the Routes of a RouterConfig into one nginx configuration.

mod api;
mod nginx;
mod plan;

use std::time::Duration;

use k8s_openapi::api::core::v1::ConfigMap;
use operator_core::{Fields, GroupHook, Hooks, ReconcileAll, Registry, prelude::*};

use crate::api::{Route, RouterConfig};

struct Routing {
    routers: Cache<RouterConfig>,
    configs: Owned<ConfigMap>,
    router_status: StatusWriter<RouterConfig>,
    route_status: StatusWriter<Route>,
}

impl Controller for Routing {
    const NAME: &str = "routing";

    fn declare(fields: &mut Fields) -> Self {
        Self {
            routers: fields.handle(),
            configs: fields.handle(),
            router_status: fields.handle(),
            route_status: fields.handle(),
        }
    }
}

impl Hooks for Routing {
    type State = ();

    fn register(hooks: &mut Registry<Self>) {
        let by_router = GroupHook::<Route, Key<RouterConfig>>::by(Route::router);
        hooks.reconcile_all(by_router.debounce(Duration::from_millis(250)).max_wait(Duration::from_secs(2)));
    }

    async fn on_init(&self, _: &Cx) -> Result<()> {
        Ok(())
    }
}

impl ReconcileAll<Route, Key<RouterConfig>> for Routing {
    type Access = ();

    async fn reconcile_all(
        &self,
        cx: &Cx,
        routes: &Group<Route, Key<RouterConfig>>,
        (): &mut (),
    ) -> Result<()> {
        let router = self.routers.get(cx, routes.key())?;
        let mut plan = plan::Plan::new(router.as_deref(), routes);
        if let Some(router) = &router {
            if let Some(config_map) = plan.config_map()
                && let Err(error) = self.configs.apply(cx, router, config_map).await
            {
                plan.absorb(error)?;
            }
            self.router_status.set(cx, router, plan.status_of_router()).await?;
        }
        Ok(self.route_status.set_each(cx, routes, |route| plan.status_of(route)).await?)
    }
}

fn main() -> ExitCode {
    Operator::new("router").crd::<RouterConfig>().crd::<Route>().controller::<Routing>().main()
}
