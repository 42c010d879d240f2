//! Renders all the Routes of a RouterConfig into one nginx configuration.

pub mod api;
mod nginx;
pub mod plan;

use k8s_openapi::api::core::v1::ConfigMap;
use operator_core::prelude::*;

use crate::api::{Route, RouterConfig};

#[derive(Controller)]
#[controller(plannable)]
struct Routing {
    routers: Cache<RouterConfig>,
    configs: Owned<ConfigMap>,
    router_status: StatusWriter<RouterConfig>,
    route_status: StatusWriter<Route>,
}

#[hooks]
impl Routing {
    #[reconcile_all(group_by = Route::router, debounce = "250ms", max_wait = "2s")]
    async fn render(&self, cx: &Cx, routes: &Group<Route, Key<RouterConfig>>) -> Result<()> {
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
        self.route_status.set_each(cx, routes, |route| plan.status_of(route)).await?;
        for route in
            routes.undecodable(cx).iter().filter(|route| route.key().namespace() == routes.key().namespace())
        {
            self.route_status.set_undecodable(cx, route, plan::status_of_undecodable(route)).await?;
        }
        Ok(plan.into_result()?)
    }
}

/// The operator, for `main` and for tests.
pub fn operator() -> Operator {
    Operator::new("router").crd::<RouterConfig>().crd::<Route>().controller::<Routing>()
}
