//! Checks that memory does not grow as objects come and go, watches relist, and leadership terms end. The operator runs
//! in the test process, and this file has only one test, so that the operator's heap can be measured.

use std::{
    alloc::System,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

use cap::Cap;
use futures::StreamExt;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use operator_core::prelude::*;
use operator_testing::{Cluster, Requests, Verb, until};
use serde_json::json;

#[global_allocator]
static HEAP: Cap<System> = Cap::new(System, usize::MAX);

const OBJECTS: usize = 20_000;
const CHURN: usize = 200;

#[derive(Default)]
struct Counts {
    reconciled: AtomicUsize,
    gone: AtomicUsize,
    must_step_down: AtomicBool,
}

/// Each reconcile reads another object and waits for a topic, so that a leak of either subscription shows too.
#[derive(Controller)]
struct Hoarder {
    #[handle(own_namespace)]
    configs: Cache<ConfigMap>,
    counts: Given<Arc<Counts>>,
}

#[hooks]
impl Hoarder {
    #[reconcile(own_namespace)]
    async fn run(&self, cx: &Cx, config: &ConfigMap) -> Result<()> {
        // Long names make a leak of the deleted objects' keys large enough to notice.
        let name = config.name_any().repeat(if config.name_any().starts_with("steady") { 2 } else { 400 });
        self.configs.get(cx, Key::beside(config, &name))?;
        cx.wait_for(name);
        self.counts.reconciled.fetch_add(1, SeqCst);
        if self.counts.must_step_down.swap(false, SeqCst) {
            cx.step_down();
        }
        Ok(())
    }

    #[on_gone]
    async fn gone(&self, _: &Cx, _: &Gone<ConfigMap>) -> Result<()> {
        self.counts.gone.fetch_add(1, SeqCst);
        Ok(())
    }
}

async fn create(configs: &Api<ConfigMap>, names: &[String]) {
    let create = async |name: &String| {
        let mut config = ConfigMap::default();
        config.metadata.name = Some(name.clone());
        configs.create(&Default::default(), &config).await.unwrap();
    };
    futures::stream::iter(names).for_each_concurrent(16, create).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn memory_is_flat_under_relists_churn_and_repeated_terms() {
    let cluster = Cluster::builder().dedicated().start().await.unwrap();
    let configs = cluster.api();
    let names = |prefix: &str, count| Vec::from_iter((0..count).map(|number| format!("{prefix}-{number}")));
    let steady = names("steady", OBJECTS).into_iter().map(|name| {
        let metadata = json!({"name": name, "namespace": cluster.namespace(), "uid": name});
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata})
    });
    cluster.plant("configmaps", steady).await.unwrap();
    let (empty, counts) = (HEAP.allocated(), Arc::new(Counts::default()));
    let operator = Operator::new("hoarder").given(counts.clone()).controller::<Hoarder>();
    cluster.run(operator).await.unwrap();
    let reconciled =
        async |count| until("they are reconciled", async || counts.reconciled.load(SeqCst) >= count).await;
    reconciled(OBJECTS).await;

    let watches =
        || cluster.count(Requests::verb(Verb::Watch).to("configmaps").with_parameter("resourceVersion"));
    let mut sizes = Vec::new();
    for round in 0..6 {
        let (churn, gone) = (names(&format!("round-{round}"), CHURN), counts.gone.load(SeqCst));
        let before = counts.reconciled.load(SeqCst);
        create(&configs, &churn).await;
        reconciled(before + CHURN).await;
        for name in &churn {
            configs.delete(name, &Default::default()).await.unwrap();
        }
        until("they are gone", async || counts.gone.load(SeqCst) == gone + CHURN).await;
        let before = watches();
        cluster.expire_watches(Requests::all());
        until("it has listed again", async || watches() > before).await;
        sizes.push(HEAP.allocated() - empty);
    }
    // Run enough terms that every object would be kept decoded, if the reads of different terms were added up.
    for term in 0..4 {
        let before = counts.reconciled.load(SeqCst);
        counts.must_step_down.store(true, SeqCst);
        create(&configs, &names(&format!("steady-term-{term}"), 1)).await;
        reconciled(before + OBJECTS + term + 2).await;
        sizes.push(HEAP.allocated() - empty);
    }
    println!("bytes in use after each round and term: {sizes:?}");
    // The margin allows for the proxy's record of requests, which grows too. One round's leaked keys would be about 900
    // kB.
    assert!(sizes[2..].iter().all(|size| *size < sizes[1] + 1_500_000), "{sizes:?}");
}
