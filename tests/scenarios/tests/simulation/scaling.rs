//! The guarantees under every fault, while replicas join and leave, the number of shards changes, and a namespace stops
//! and starts matching the selector.

use std::{collections::BTreeSet, time::Duration};

use k8s_openapi::api::core::v1::ConfigMap;
use operator_core::prelude::*;
use operator_scenarios::{Widget, WidgetStatus};
use operator_testing::{Cluster, Requests};

use crate::{
    check_converged, check_guarantees, label,
    operator::{ELSEWHERE, Shared, around, token},
    simulate,
};

/// Writes the status that `Numberer` would, with no cache of its own, so that other shards' Widgets are only stubs.
#[derive(Controller)]
#[controller(sharded)]
struct Stamper(StatusWriter<Widget>, Given<Shared>);

fn version(widget: &Widget) -> u64 {
    widget.resource_version().unwrap().parse().unwrap()
}

#[hooks]
impl Stamper {
    #[on_init]
    async fn begin(&self, cx: &Cx) -> Result<operator_core::Shard> {
        self.1.lock().initialized.insert(token(cx));
        Ok(cx.shard())
    }

    #[reconcile]
    async fn stamp(&self, cx: &Cx, widget: &Widget, shard: &operator_core::Shard) -> Result<()> {
        let uid = widget.uid().unwrap();
        {
            let outside = &mut *self.1.lock();
            let is_current = outside.written.get(&uid).is_none_or(|written| version(widget) >= *written);
            outside.check(
                is_current || !cx.holds_lock(),
                "G2: a hook has missed a write of the shard's last holder",
            );
            outside.check(shard.contains(&Key::of(widget)), "a hook has got the state of another shard");
        }
        let subject = format!("{uid} {}", widget.spec.value);
        if widget
            .status
            .as_ref()
            .and_then(|status| status.other.as_ref())
            .is_none_or(|other| !other.ends_with(&subject))
        {
            let other = Some(format!("{} {subject}", token(cx)));
            self.0.set(cx, widget, WidgetStatus { other, ..WidgetStatus::seen(&uid) }).await?;
            self.1.lock().written.insert(uid, version(widget) + 1);
        }
        Ok(())
    }

    #[on_gone]
    async fn forget(&self, _: &Cx, widget: &Gone<Widget>) -> Result<()> {
        let outside = &mut *self.1.lock();
        let is_deleted = outside.deleted.contains(widget.uid());
        outside.check(is_deleted, "`on_gone` has run for a Widget that exists");
        Ok(())
    }
}

async fn play(cluster: &Cluster, script: u64) -> operator_testing::Result {
    let (outside, mut random, controllers) =
        (Shared::default(), fastrand::Rng::with_seed(script), (script % 8) as u8);
    let (has_selector, usual_count) = (script % 5 < 2, if script.is_multiple_of(10) { 1 } else { 4 });
    let start = async |count| {
        let (outside, selector) = (outside.clone(), if has_selector { "served=true" } else { "" });
        cluster
            .run(move || {
                around::<Stamper>(&outside, controllers).shards(count).watch_namespace_selector(selector)
            })
            .await
    };
    let delete = async |name: &str| {
        let uid = cluster.get::<Widget>(name).await?.uid();
        outside.lock().deleted.extend(uid);
        cluster.delete::<Widget>(name).await
    };
    for namespace in ["default", ELSEWHERE] {
        label(cluster, namespace, true).await?;
    }
    let (mut replicas, mut live) = (vec![start(usual_count).await?], BTreeSet::new());
    for step in 0..8 {
        for _ in 0..2 {
            let name = random.choice(["a", "b", "c", "d"]).unwrap();
            if random.u8(..4) == 0 && live.remove(name) {
                delete(name).await?;
                continue;
            } else if live.insert(name) {
                cluster.wait_until_gone::<Widget>(name).await?;
            }
            let shelves = Vec::from_iter(
                ["kept", "x", "y"].into_iter().filter(|shelf| *shelf == "kept" || random.bool()),
            );
            cluster.apply(&Widget::with(name, random.choice(["red", "blue"]).unwrap()).on(&shelves)).await?;
        }
        match random.u8(..6) {
            0 | 1 => replicas.push(start(random.choice([usual_count, usual_count, 3, 1]).unwrap()).await?),
            2 | 3 if replicas.len() > 1 => replicas.remove(random.usize(..replicas.len())).stop().await?,
            4 | 5 if has_selector => {
                cluster.settle().await?;
                label(cluster, "default", false).await?;
                cluster.settle().await?;
                check_left_alone(cluster).await?;
                if let Some(name) = live.pop_first() {
                    delete(name).await?;
                    cluster.wait_until_gone::<Widget>(name).await?;
                }
                label(cluster, "default", true).await?;
            }
            _ => {}
        }
        if step == 7 || random.u8(..3) == 0 {
            cluster.settle().await?;
            check_converged(cluster, &outside, controllers).await?;
        } else {
            tokio::time::sleep(Duration::from_millis(random.u64(..30))).await;
        }
    }
    cluster.end_faults().await?;
    check_converged(cluster, &outside, controllers).await
}

/// Checks that a Widget in a namespace that has left is not reconciled.
async fn check_left_alone(cluster: &Cluster) -> operator_testing::Result {
    let writes = || cluster.count(Requests::writes().of::<Widget>().named("stray"));
    let pages = cluster.list::<ConfigMap>().await?.len();
    cluster.apply(&Widget::with("stray", "green").on(&["kept"])).await?;
    cluster.settle().await?;
    assert_eq!(
        (writes(), cluster.list::<ConfigMap>().await?.len()),
        (0, pages),
        "a namespace that has left is served"
    );
    cluster.delete::<Widget>("stray").await?;
    cluster.settle().await
}

#[tokio::test]
async fn no_move_of_a_shard_or_a_namespace_breaks_a_guarantee() -> operator_testing::Result {
    simulate(("0..8", 3), |state| check_guarantees(state, true), play).await
}
