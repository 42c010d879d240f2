//! Checks that the operator leaks no watches, tasks or memory when 200 CRDs are installed and removed. The operator
//! runs in the test process, and this file has only one test, so that the operator's tasks and heap can be measured.

#[path = "inventory/fruit.rs"]
mod fruit;

use std::alloc::System;

use cap::Cap;
use fruit::*;
use futures::StreamExt;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition as Crd;
use operator_testing::{Cluster, until};

#[global_allocator]
static HEAP: Cap<System> = Cap::new(System, usize::MAX);

async fn shows(cluster: &Cluster, counts: &[(&str, usize)]) {
    cluster.wait_for("inventory", |inventory| has_counts(inventory, counts)).await.unwrap();
}

/// Returns the number of open watches on the test's kinds, according to the API server's metrics.
async fn open_watches(cluster: &Cluster) -> usize {
    // The reply is large, so close the connection. A pooled connection would keep its grown buffer in the heap that the
    // test measures.
    let request = http::Request::get("/metrics").header("connection", "close").body(Vec::new()).unwrap();
    let metrics = cluster.client().request_text(request).await.unwrap();
    let series = metrics.lines().filter(|line| {
        line.starts_with("apiserver_longrunning_requests") && line.contains(r#"group="example.com""#)
    });
    series.map(|line| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap()).sum()
}

/// Installs `kinds` CRDs and removes them again. Returns the heap bytes in use while all the kinds were watched.
async fn come_and_go(cluster: &Cluster, prefix: &str, kinds: usize) -> usize {
    let names: Vec<_> = (0..kinds).map(|number| format!("{prefix}{number}")).collect();
    cluster.apply_all(names.iter().map(|name| crd(name, "v1"))).await.unwrap();
    cluster.apply(&object(&names[0], "v1", "only")).await.unwrap();
    shows(cluster, &Vec::from_iter(names.iter().map(|name| (name.as_str(), usize::from(*name == names[0])))))
        .await;
    until("each kind has one watch", async || open_watches(cluster).await == kinds).await;
    let peak = HEAP.allocated();
    let uninstall = async |name| cluster.delete::<Crd>(&format!("{name}s.example.com")).await.unwrap();
    futures::stream::iter(&names).for_each_concurrent(8, uninstall).await;
    shows(cluster, &[]).await;
    until("no kind has a watch", async || open_watches(cluster).await == 0).await;
    peak
}

#[tokio::test]
async fn after_two_hundred_crds_its_watches_tasks_and_memory_are_where_they_began() {
    let cluster = Cluster::builder().dedicated().start().await.unwrap();
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let runtime = Box::leak(Box::new(runtime));
    // Leader election is off, so that the API server's restart below cannot end the operator's leadership term. The end
    // of a term would free whatever had leaked.
    runtime.spawn(inventory::operator().leader_elect(false).run(cluster.config(), std::future::pending()));
    come_and_go(&cluster, "first", 2).await;
    let (tasks, bytes) = (runtime.metrics().num_alive_tasks(), HEAP.allocated());

    let peak = come_and_go(&cluster, "kind", 200).await;
    // Restart the servers to close idle connections. Each connection keeps a buffer as large as its largest burst, up
    // to 400 kB, and can stay idle for up to 180 s.
    cluster.restart_servers().await.unwrap();
    come_and_go(&cluster, "last", 2).await;
    // Allow a few extra tasks, because the number of idle connections varies.
    until("the tasks are gone", async || runtime.metrics().num_alive_tasks() <= tasks + 10).await;
    let left = HEAP.allocated().saturating_sub(bytes);
    println!("{bytes} bytes before, {peak} at the peak, {left} more at the end");
    assert!(left < (peak - bytes) / 10);
}
