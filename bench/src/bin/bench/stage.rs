//! Starts a control plane, and fills it with objects.

use std::{fs, path::PathBuf};

use anyhow::Result;
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, ResourceExt,
    api::{DynamicObject, ListParams, Patch, PatchParams},
};
use operator_bench::{
    kinds::{Route, Router},
    work,
};
use operator_testing::{Cluster, ClusterBuilder, until};
use serde_json::{Value, json};

use crate::{Settings, data};

pub fn setup(settings: &Settings) -> ClusterBuilder {
    settings.etcd.iter().fold(Cluster::builder().dedicated(), ClusterBuilder::etcd)
}

/// Starts a cluster with `count` Routes and their Routers. `edit` may change each Route but the first before it is
/// stored.
pub async fn with_routes(settings: &Settings, count: usize, edit: impl Fn(&mut Route)) -> Result<Cluster> {
    eprintln!("making {count} Routes");
    let cluster = setup(settings).crd::<Route>().crd::<Router>().start().await?;
    add_namespaces(&cluster, count).await?;
    cluster.apply_all((0..count).step_by(data::IN_A_GROUP).map(data::router_of)).await?;

    let (first, router) = (data::route(0), data::router_of(0));
    cluster.apply(&first).await?;
    let status_of = |route: &Route| {
        json!(work::status_of(
            &Route {
                metadata: kube::api::ObjectMeta { generation: Some(1), ..Default::default() },
                ..route.clone()
            },
            Some(&router)
        ))
    };
    let patch = Patch::Apply(
        json!({"apiVersion": "bench.example.com/v1", "kind": "Route", "status": status_of(&first)}),
    );
    let model = routes_beside(&cluster, &first)
        .patch_status(&first.name_any(), &PatchParams::apply(work::MANAGER), &patch)
        .await?;
    multiply(&cluster, "routes", &json!(model), 1..count, |number, copy| {
        let mut route = data::route(number);
        edit(&mut route);
        (copy["spec"], copy["status"]) = (json!(route.spec), status_of(&route));
        for (field, value) in [
            ("name", json!(route.name_any())),
            ("namespace", json!(route.namespace())),
            ("labels", json!(route.labels())),
        ] {
            copy["metadata"][field] = value;
        }
    })
    .await?;
    Ok(cluster)
}

pub fn routes_beside(cluster: &Cluster, route: &Route) -> Api<Route> {
    Api::namespaced(cluster.client(), &route.namespace().unwrap_or_default())
}

/// For each of `numbers`, writes an edited copy of `model` directly into etcd. `model` must be an object that the API
/// server returned. Waits until the API server lists the copies.
pub async fn multiply(
    cluster: &Cluster,
    plural: &str,
    model: &Value,
    numbers: std::ops::Range<usize>,
    edit: impl Fn(usize, &mut Value),
) -> Result<()> {
    let copy = |number| {
        let mut copy = model.clone();
        copy["metadata"].as_object_mut().map(|metadata| metadata.remove("resourceVersion"));
        copy["metadata"]["uid"] = json!(data::uid((plural, number)));
        edit(number, &mut copy);
        copy
    };
    let (Some(last), model) =
        (numbers.clone().last().map(copy), serde_json::from_value::<DynamicObject>(model.clone())?)
    else {
        return Ok(());
    };
    let kind = kube::core::GroupVersionKind::try_from(model.types.unwrap_or_default())?;
    cluster.plant(&format!("{}/{plural}", kind.group), numbers.map(copy)).await?;

    let api = Api::<DynamicObject>::all_with(
        cluster.client(),
        &kube::api::ApiResource::from_gvk_with_plural(&kind, plural),
    );
    let in_its_cache = ListParams::default()
        .match_any()
        .fields(&format!("metadata.name={}", last["metadata"]["name"].as_str().unwrap_or_default()));
    until("the API server has them all", async || {
        api.list(&in_its_cache).await.is_ok_and(|list| !list.items.is_empty())
    })
    .await;
    Ok(())
}

pub async fn add_pods(cluster: &Cluster, count: usize) -> Result<()> {
    eprintln!("making {count} Pods");
    add_namespaces(cluster, count).await?;
    let make = async |number| {
        let (pod, pods) =
            (data::pod(number), Api::<Pod>::namespaced(cluster.client(), &data::namespace_of(number)));
        let made = pods.create(&Default::default(), &serde_json::from_value(pod.clone())?).await?;
        let kubelet = PatchParams { field_manager: Some("kubelet".into()), ..Default::default() };
        let whole = pods
            .patch_status(
                &made.name_any(),
                &kubelet,
                &Patch::Merge(json!({"status": data::pod_status(number, &pod)})),
            )
            .await?;
        anyhow::Ok(json!(whole).to_string().len())
    };
    let sizes: Vec<_> = futures::stream::iter(0..count).map(make).buffer_unordered(8).try_collect().await?;
    eprintln!("each has about {} bytes", sizes.iter().sum::<usize>() / count);
    Ok(())
}

/// Writes a copy of the cluster's kubeconfig with `url` as the server's address, and returns its path.
pub fn kubeconfig_for(cluster: &Cluster, url: &str) -> Result<PathBuf> {
    let mut kubeconfig: Value = serde_json::from_slice(&fs::read(cluster.kubeconfig())?)?;
    kubeconfig["clusters"][0]["cluster"]["server"] = json!(url);
    let file = cluster.folder().join(data::digits(url, 16));
    fs::write(&file, kubeconfig.to_string())?;
    Ok(file)
}

async fn add_namespaces(cluster: &Cluster, objects: usize) -> Result<()> {
    let names = (0..objects).step_by(data::IN_A_NAMESPACE).map(data::namespace_of);
    Ok(cluster
        .apply_all(
            names.map(|name| json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})),
        )
        .await?)
}
