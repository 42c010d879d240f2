//! What is left after 200 CRDs have come and gone. The operator runs in this process, whose one test
//! this is, so that its tasks and its bytes can be counted.

#[path = "../src/counting.rs"]
mod counting;
mod support;

use std::alloc::System;

use cap::Cap;
use futures::StreamExt;
use operator_core::Operator;
use operator_testing::{ControlPlane, until};
use support::*;

#[global_allocator]
static HEAP: Cap<System> = Cap::new(System, usize::MAX);

/// Returns the bytes in use while all the kinds were watched.
async fn come_and_go(cluster: &ControlPlane, prefix: &str, kinds: usize) -> usize {
    let names: Vec<_> = (0..kinds).map(|number| format!("{prefix}{number}")).collect();
    cluster.apply_all(names.iter().map(|name| crd(name, "v1"))).await.unwrap();
    cluster.apply(&object(&names[0], "v1", "only")).await.unwrap();
    shows(cluster, &Vec::from_iter(names.iter().map(|name| (name.as_str(), usize::from(*name == names[0])))))
        .await;
    until("each kind has one watch", async || cluster.open_watches("example.com").await.unwrap() == kinds)
        .await;
    let peak = HEAP.allocated();
    futures::stream::iter(&names).for_each_concurrent(8, |name| uninstall(cluster, name)).await;
    shows(cluster, &[]).await;
    until("no kind has a watch", async || cluster.open_watches("example.com").await.unwrap() == 0).await;
    peak
}

#[tokio::test]
async fn after_two_hundred_crds_its_watches_tasks_and_memory_are_where_they_began() {
    let cluster = ControlPlane::start().await.unwrap();
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let runtime = Box::leak(Box::new(runtime));
    let operator = Operator::new("inventory").controller::<counting::Counting>();
    runtime.spawn(operator.run(cluster.config(), std::future::pending()));
    come_and_go(&cluster, "first", 2).await;
    let (tasks, bytes) = (runtime.metrics().num_alive_tasks(), HEAP.allocated());

    let peak = come_and_go(&cluster, "kind", 200).await;
    // Connections that a list has left idle are closed after 90 s.
    until("the tasks are gone", async || runtime.metrics().num_alive_tasks() <= tasks).await;
    let left = HEAP.allocated().saturating_sub(bytes);
    println!("{bytes} bytes before, {peak} at the peak, {left} more at the end");
    assert!(left < (peak - bytes) / 10);
}
