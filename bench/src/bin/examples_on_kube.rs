//! The examples `router` and `webapp` on plain kube-rs. They use the examples' own code to work out what to store.
//!
//! `router` has kube's defaults, ignores changes of a status, and sends one merge patch for each status that differs.
//! `webapp` is tuned: it strips `managedFields`, watches only the children that have its label, runs 16 reconciles at
//! once, and compares only the few fields that a WebApp can change. Neither has an election, metrics or probes, and
//! neither guards its writes.

use std::sync::Arc;

use futures::StreamExt;
use k8s_openapi::{
    api::{
        apps::v1::Deployment,
        core::v1::{ConfigMap, Service},
    },
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
    jiff::Timestamp,
};
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
    runtime::{
        Config, Controller, WatchStreamExt,
        controller::Action,
        predicates,
        reflector::{ObjectRef, Store},
        watcher,
    },
};
use operator_bench::{
    kube_watch::{Watched, watch},
    work,
};
use operator_core::Conditions;
use router::{
    api::{Route, RouterConfig},
    plan::Plan,
};
use serde::Serialize;
use serde_json::json;
use webapp::api::WebApp;

fn api_beside<K: Watched>(client: &Client, object: &impl Watched) -> Api<K> {
    Api::namespaced(client.clone(), &object.namespace().unwrap_or_default())
}

async fn stored_beside<K: Watched>(store: &Store<K>, object: &impl Watched, name: &str) -> Option<Arc<K>> {
    store.wait_until_ready().await.ok()?;
    store.get(&ObjectRef::new(name).within(object.meta().namespace.as_deref()?))
}

async fn apply<K: Watched + Serialize>(
    client: &Client,
    owner: &impl Watched,
    mut child: K,
) -> kube::Result<K> {
    child.owner_references_mut().extend(owner.controller_owner_ref(&()));
    let ours = PatchParams::apply("on-kube").force();
    api_beside(client, owner).patch(&child.name_any(), &ours, &Patch::Apply(child)).await
}

/// Patches the object's conditions, unless those that are `stored` already say the same.
async fn set_conditions<K: Watched>(
    client: &Client,
    object: &K,
    stored: Option<&Conditions>,
    wanted: Conditions,
) -> kube::Result<()> {
    let mut wanted = Vec::<Condition>::from(wanted);
    for condition in &mut wanted {
        let earlier = stored.and_then(|stored| stored.get(&condition.type_));
        let earlier = earlier.filter(|earlier| earlier.status == condition.status);
        condition.observed_generation = object.meta().generation;
        condition.last_transition_time =
            earlier.map_or_else(|| Time(Timestamp::now()), |earlier| earlier.last_transition_time.clone());
    }
    if stored.is_none_or(|stored| stored.iter().ne(&wanted)) {
        let patch = Patch::Merge(json!({"status": {"conditions": wanted}}));
        api_beside::<K>(client, object).patch_status(&object.name_any(), &Default::default(), &patch).await?;
    }
    Ok(())
}

async fn render(
    router: Arc<RouterConfig>,
    context: Arc<(Client, Store<Route>, Store<ConfigMap>)>,
) -> kube::Result<Action> {
    let (client, routes, configs) = &*context;
    let _ = routes.wait_until_ready().await;
    let routes = routes.state_filter(|route| {
        Some(&route.spec.router_config_name) == router.metadata.name.as_ref()
            && route.metadata.namespace == router.metadata.namespace
    });
    let plan = Plan::new(Some(&router), routes.iter().map(|route| &**route));
    if let Some(config) = plan.config_map() {
        let stored = stored_beside(configs, &*router, &config.name_any()).await;
        if stored.is_none_or(|stored| stored.data != config.data) {
            apply(client, &*router, config).await?;
        }
    }
    let stored = router.status.as_ref().map(|status| &status.conditions);
    set_conditions(client, &*router, stored, plan.status_of_router().conditions).await?;
    for route in &routes {
        let stored = route.status.as_ref().map(|status| &status.conditions);
        set_conditions(client, &**route, stored, plan.status_of(route).conditions).await?;
    }
    work::count_run();
    Ok(Action::await_change())
}

fn has_same_settings(stored: &Deployment, wanted: &Deployment) -> bool {
    let [stored, wanted] = [stored, wanted].map(|deployment| {
        let spec = deployment.spec.as_ref()?;
        let container = spec.template.spec.as_ref()?.containers.first()?;
        let port = container.ports.iter().flatten().next().map(|port| port.container_port);
        Some((spec.replicas, &container.image, port))
    });
    stored == wanted
}

fn port_of(service: &Service) -> Option<i32> {
    Some(service.spec.as_ref()?.ports.as_ref()?.first()?.port)
}

async fn deploy(
    app: Arc<WebApp>,
    context: Arc<(Client, Store<Deployment>, Store<Service>)>,
) -> kube::Result<Action> {
    let ((client, deployments, services), name, wanted) = (&*context, app.name_any(), app.deployment());
    let deployment = match stored_beside(deployments, &*app, &name).await {
        Some(stored) if has_same_settings(&stored, &wanted) => stored,
        _ => Arc::new(apply(client, &*app, wanted).await?),
    };
    match (stored_beside(services, &*app, &name).await, app.service()) {
        (Some(stored), Some(wanted)) if port_of(&stored) == port_of(&wanted) => {}
        (_, Some(wanted)) => drop(apply(client, &*app, wanted).await?),
        (Some(_), None) => {
            drop(api_beside::<Service>(client, &*app).delete(&name, &Default::default()).await?)
        }
        (None, None) => {}
    }
    let stored = app.status.as_ref().map(|status| &status.conditions);
    set_conditions(client, &*app, stored, app.status_from(&deployment).conditions).await?;
    work::count_run();
    Ok(Action::await_change())
}

/// A failed run would distort the figures, so it ends the program.
fn fail<K, Context>(_: Arc<K>, error: &kube::Error, _: Arc<Context>) -> Action {
    eprintln!("{error}");
    std::process::exit(1)
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let (client, all) = (Client::try_default().await?, watcher::Config::default);
    if std::env::args().any(|argument| argument == "router") {
        let (routers, router_changes) = watch::<RouterConfig>(&client, all());
        let (routes, route_changes) = watch::<Route>(&client, all());
        let (configs, config_changes) = watch::<ConfigMap>(&client, all());
        let router_of = |route: Route| {
            Some(ObjectRef::new(&route.spec.router_config_name).within(route.metadata.namespace.as_deref()?))
        };
        Controller::for_stream(
            router_changes.predicate_filter(predicates::generation, Default::default()),
            routers,
        )
        .watches_stream(route_changes.predicate_filter(predicates::generation, Default::default()), router_of)
        .owns_stream(config_changes)
        .run(render, fail, Arc::new((client, routes, configs)))
        .for_each(async |_| {})
        .await;
    } else {
        let ours = || all().labels("webapp.example.com/name");
        let (apps, app_changes) = watch::<WebApp>(&client, all());
        let (deployments, deployment_changes) = watch::<Deployment>(&client, ours());
        let (services, service_changes) = watch::<Service>(&client, ours());
        Controller::for_stream(app_changes, apps)
            .with_config(Config::default().concurrency(work::TUNED_CONCURRENCY))
            .owns_stream(deployment_changes)
            .owns_stream(service_changes)
            .run(deploy, fail, Arc::new((client, deployments, services)))
            .for_each(async |_| {})
            .await;
    }
    Ok(())
}
