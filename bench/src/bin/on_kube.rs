//! The benchmark's workloads, implemented on plain kube-rs, either with its defaults or tuned.
//!
//! Each kind has one watch, which feeds both the store and the controller. A change to a Router triggers no Route, and
//! there are no metrics. This program therefore does less work than the framework does.

use std::{sync::Arc, time::Duration};

use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{Patch, PatchParams},
    runtime::{
        Config, Controller,
        controller::Action,
        reflector::{ObjectRef, Store},
    },
};
use kube_lease_manager::LeaseManagerBuilder;
use operator_bench::{
    kinds::*,
    kube_watch::{Watched, watch},
    work::{self, GIVEN, Work},
};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

async fn cache<K: Watched>(client: &Client) -> anyhow::Result<Store<K>> {
    let (store, changes) = watch(client, Default::default());
    tokio::spawn(changes.for_each(async |_| {}));
    store.wait_until_ready().await?;
    Ok(store)
}

fn controller<K: Watched>(client: &Client) -> Controller<K> {
    let (store, changes) = watch(client, Default::default());
    let concurrency = if GIVEN.is_variant { work::TUNED_CONCURRENCY } else { 0 };
    Controller::for_stream(changes, store).with_config(Config::default().concurrency(concurrency))
}

fn retry<K, Context>(_: Arc<K>, _: &kube::Error, _: Arc<Context>) -> Action {
    Action::requeue(Duration::from_secs(1))
}

fn router_of(route: &Route) -> ObjectRef<Router> {
    ObjectRef::new(&route.spec.router).within(route.metadata.namespace.as_deref().unwrap_or_default())
}

async fn accept(route: Arc<Route>, context: Arc<(Client, Store<Router>)>) -> kube::Result<Action> {
    let (client, routers) = &*context;
    let status = work::reconcile(&route, routers.get(&router_of(&route)).as_deref());
    if GIVEN.work == Work::Statuses && !(GIVEN.is_variant && route.status.as_ref() == Some(&status)) {
        let patch = Patch::Apply(
            json!({"apiVersion": Route::api_version(&()), "kind": Route::kind(&()), "status": status}),
        );
        let api = Api::<Route>::namespaced(client.clone(), &route.namespace().unwrap_or_default());
        api.patch_status(&route.name_any(), &PatchParams::apply(work::MANAGER).force(), &patch).await?;
    }
    work::count_run();
    Ok(Action::await_change())
}

/// Finds the Router's Routes by scanning the whole store, because a kube-rs store has no index.
async fn render(router: Arc<Router>, routes: Arc<Store<Route>>) -> kube::Result<Action> {
    // This wait cannot deadlock. The controller's own stream fills the store, and keeps running while the reconcile
    // waits.
    let _ = routes.wait_until_ready().await;
    let is_member = |route: &Route| {
        Some(&route.spec.router) == router.metadata.name.as_ref()
            && route.metadata.namespace == router.metadata.namespace
    };
    let members = routes.state_filter(is_member);
    work::reconcile_group(members.iter().map(|route| &**route));
    Ok(Action::await_change())
}

async fn run(client: Client) -> anyhow::Result<()> {
    match GIVEN.work {
        Work::Routes | Work::SlowRoutes | Work::BusyRoutes | Work::FailingRoutes | Work::Statuses => {
            let (routes, routers) = (controller::<Route>(&client), cache(&client).await?);
            routes.run(accept, retry, Arc::new((client, routers))).for_each(async |_| {}).await;
        }
        Work::Groups => {
            let (routes, changes) = watch::<Route>(&client, Default::default());
            let routers =
                controller::<Router>(&client).watches_stream(changes, |route| Some(router_of(&route)));
            routers.run(render, retry, Arc::new(routes)).for_each(async |_| {}).await;
        }
        Work::Pods { reads } => {
            let pods = cache::<Pod>(&client).await?;
            (0..reads).for_each(|_| pods.state().iter().for_each(|pod| work::read(&**pod)));
            work::synced(pods.len());
        }
        Work::SlimPods => work::synced(cache::<SlimPod>(&client).await?.len()),
    }
    std::future::pending().await
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let (client, mut terminate) = (Client::try_default().await?, signal(SignalKind::terminate())?);
    if !GIVEN.elects {
        return run(client).await;
    }
    // Use the framework's default lease duration of 15 s. The lease manager's own default is 30 s.
    let lease = LeaseManagerBuilder::new(client.clone(), "on-kube").with_duration(15).build().await?;
    let (mut leads, manager) = lease.watch().await;
    work::say(work::STANDING_BY);
    let lead = async {
        leads.wait_for(|leads| *leads).await?;
        run(client).await
    };
    tokio::select! {
        result = lead => result?,
        _ = terminate.recv() => {}
    }
    // Dropping the receiver makes the manager release the Lease.
    drop(leads);
    manager.await??;
    std::process::exit(0)
}
