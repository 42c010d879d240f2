//! What is left after 200 CRDs have come and gone. The operator runs in this process, whose one test
//! this is, so that its tasks and its bytes can be counted.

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

/// Those of the counted kinds, by the API server's own count.
async fn open_watches(cluster: &Cluster) -> usize {
    // The reply is large. A connection that is kept would keep its grown buffer, in the heap that is measured.
    let request = http::Request::get("/metrics").header("connection", "close").body(Vec::new()).unwrap();
    let metrics = cluster.client().request_text(request).await.unwrap();
    let series = metrics.lines().filter(|line| {
        line.starts_with("apiserver_longrunning_requests") && line.contains(r#"group="example.com""#)
    });
    series.map(|line| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap()).sum()
}

/// Returns the bytes in use while all the kinds were watched.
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
    // With no lock to lose, the restart below cannot end the term, which would free whatever had leaked.
    runtime.spawn(inventory::operator().leader_elect(false).run(cluster.config(), std::future::pending()));
    come_and_go(&cluster, "first", 2).await;
    let (tasks, bytes) = (runtime.metrics().num_alive_tasks(), HEAP.allocated());

    let peak = come_and_go(&cluster, "kind", 200).await;
    // A connection keeps a buffer of up to 400 kB, as large as its worst burst, and idles for up to 180 s.
    cluster.restart_servers().await.unwrap();
    come_and_go(&cluster, "last", 2).await;
    // The number of idle connections varies by a few.
    until("the tasks are gone", async || runtime.metrics().num_alive_tasks() <= tasks + 10).await;
    let left = HEAP.allocated().saturating_sub(bytes);
    println!("{bytes} bytes before, {peak} at the peak, {left} more at the end");
    assert!(left < (peak - bytes) / 10);
}
