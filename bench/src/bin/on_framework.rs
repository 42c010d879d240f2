//! The benchmark's workloads, implemented on this framework.

use k8s_openapi::api::core::v1::Pod;
use operator_bench::{
    kinds::*,
    work::{self, GIVEN, Work},
};
use operator_core::{Kind, prelude::*};

#[derive(Controller)]
struct Routing {
    routers: Cache<Router>,
    status: StatusWriter<Route>,
}

#[hooks]
impl Routing {
    #[reconcile]
    async fn accept(&self, cx: &Cx, route: &Route) -> Result<()> {
        let status = work::reconcile(route, self.routers.get(cx, router_of(route))?.as_deref());
        if GIVEN.work == Work::Statuses {
            self.status.set(cx, route, status).await?;
        }
        work::count_run();
        if GIVEN.work == Work::FailingRoutes {
            let error = format!(
                "cannot reach {} for Route {}: connection refused",
                route.spec.backend,
                Key::of(route)
            );
            return Err(Error::permanent(error));
        }
        Ok(())
    }
}

#[derive(Controller)]
struct Busy(Waker);

#[hooks]
impl Busy {
    #[reconcile]
    async fn spin(&self, _: &Cx, route: &Route) -> Result<()> {
        work::reconcile(route, None);
        tokio::time::sleep(work::BUSY_RUN).await;
        if route.namespace().as_deref() == Some(work::BUSY_NAMESPACE) {
            self.0.wake(Key::of(route));
        }
        work::count_run();
        Ok(())
    }
}

#[derive(Controller)]
struct Grouping;

#[hooks]
impl Grouping {
    /// The debounce is zero for a fair comparison, because kube-rs does not debounce by default.
    #[reconcile_all(group_by = router_of, debounce = "0s")]
    async fn render(&self, _: &Cx, routes: &Group<Route, Key<Router>>) -> Result<()> {
        work::reconcile_group(routes);
        Ok(())
    }
}

#[derive(Controller)]
struct Census<K: Kind>(Cache<K>);

#[hooks]
impl<K: Kind> Census<K> {
    #[on_init]
    async fn count(&self, cx: &Cx) -> Result<()> {
        if let Work::Pods { reads } = GIVEN.work {
            for _ in 0..reads {
                self.0.list(cx).all()?.iter().for_each(|pod| work::read(&**pod));
            }
        }
        work::synced(self.0.list(cx).len());
        Ok(())
    }
}

fn router_of(route: &Route) -> Key<Router> {
    Key::beside(route, &route.spec.router)
}

fn main() -> ExitCode {
    let operator = Operator::new("bench").leader_elect(GIVEN.elects).warm_standby(!GIVEN.is_variant);
    let operator = GIVEN.namespace.iter().fold(operator, Operator::watch_namespace);
    match GIVEN.work {
        Work::Routes | Work::SlowRoutes | Work::FailingRoutes | Work::Statuses => {
            operator.controller::<Routing>()
        }
        Work::BusyRoutes => operator.controller::<Busy>(),
        Work::Groups => operator.controller::<Grouping>(),
        Work::Pods { .. } => operator.controller::<Census<Pod>>(),
        Work::SlimPods => operator.controller::<Census<SlimPod>>(),
    }
    .main()
}
