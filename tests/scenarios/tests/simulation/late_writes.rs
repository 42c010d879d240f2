//! A write lands after its Widget was deleted, because its connection broke or its hook did not wait for it. Each kind
//! of last hook must still clean it up.

use std::time::Duration;

use futures::FutureExt;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::ObjectMeta;
use operator_core::prelude::*;
use operator_scenarios::Widget;
use operator_testing::{Cluster, Fault, Requests, Simulation, Subject, Verb};

async fn publish(cx: &Cx, writer: &Writer<ConfigMap>) -> Result<()> {
    let metadata =
        ObjectMeta { name: Some("page".into()), namespace: Some("default".into()), ..Default::default() };
    writer.apply(cx, ConfigMap { metadata, ..ConfigMap::default() }).await?;
    Ok(())
}

async fn withdraw(cx: &Cx, pages: &Cache<ConfigMap>, writer: &Writer<ConfigMap>) -> Result<()> {
    if let Some(page) = pages.get(cx, Key::new("default", "page"))? {
        writer.delete(cx, &page).await?;
    }
    Ok(())
}

#[derive(Controller)]
struct Finalizing(Cache<ConfigMap>, Writer<ConfigMap>);

#[hooks]
impl Finalizing {
    #[reconcile]
    async fn keep(&self, cx: &Cx, _: &Widget) -> Result<()> {
        publish(cx, &self.1).await
    }

    #[finalize("test.example.com/page")]
    async fn clean_up(&self, cx: &Cx, _: &Widget) -> Result<Cleanup> {
        withdraw(cx, &self.0, &self.1).await.map(|()| Cleanup::Done)
    }
}

#[derive(Controller)]
struct Noticing(Cache<ConfigMap>, Writer<ConfigMap>);

#[hooks]
impl Noticing {
    #[reconcile]
    async fn keep(&self, cx: &Cx, _: &Widget) -> Result<()> {
        publish(cx, &self.1).await
    }

    #[on_gone]
    async fn clean_up(&self, cx: &Cx, _: &Gone<Widget>) -> Result<()> {
        withdraw(cx, &self.0, &self.1).await
    }
}

#[derive(Controller)]
struct Grouping(Cache<ConfigMap>, Writer<ConfigMap>);

#[hooks]
impl Grouping {
    #[reconcile_all(group_by = |widget: &Widget| widget.spec.value.clone(), debounce = "1ms")]
    async fn keep(&self, cx: &Cx, widgets: &Group<Widget, String>) -> Result<()> {
        if widgets.is_empty() { withdraw(cx, &self.0, &self.1).await } else { publish(cx, &self.1).await }
    }
}

/// `write` is the number of the write that creates the ConfigMap.
async fn check_cleans_up(operator: impl Into<Subject>, write: usize) -> operator_testing::Result {
    let scenario = async |cluster: &Cluster| {
        cluster.settle().await?;
        cluster.apply(&Widget::with("a", "red")).await?;
        tokio::time::sleep(Duration::from_millis(200)).await;
        cluster.delete::<Widget>("a").await?;
        cluster.settle().await?;
        assert!(!cluster.has::<ConfigMap>("page").await?, "the ConfigMap has outlived its Widget");
        Ok(())
    };
    let simulation = Simulation::on(Cluster::builder().crd::<Widget>().operator(operator));
    // The seed decides whether the connection breaks, and how late the write lands.
    for seed in 0..8 {
        simulation.clone().only(format!("{seed} late-request@w{write}")).run(|_| {}, scenario).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_finalizer_waits_for_a_late_write() -> operator_testing::Result {
    check_cleans_up(|| Operator::new("test").controller::<Finalizing>(), 2).await
}

#[tokio::test]
async fn on_gone_waits_for_a_late_write() -> operator_testing::Result {
    check_cleans_up(|| Operator::new("test").controller::<Noticing>(), 1).await
}

#[tokio::test]
async fn an_emptied_group_waits_for_a_late_write() -> operator_testing::Result {
    check_cleans_up(|| Operator::new("test").controller::<Grouping>(), 1).await
}

/// Drops its write as soon as that is on its way, as `try_join!` does when another of its futures fails.
#[derive(Controller)]
struct Dropping(Cache<ConfigMap>, Writer<ConfigMap>);

#[hooks]
impl Dropping {
    #[reconcile]
    async fn keep(&self, cx: &Cx, _: &Widget) -> Result<()> {
        tokio::time::sleep(Duration::from_secs(1)).await;
        publish(cx, &self.1).now_or_never().unwrap_or(Ok(()))
    }

    #[on_gone]
    async fn clean_up(&self, cx: &Cx, _: &Gone<Widget>) -> Result<()> {
        withdraw(cx, &self.0, &self.1).await
    }
}

#[tokio::test]
async fn a_run_waits_for_a_write_that_the_previous_run_has_dropped() -> operator_testing::Result {
    let scenario = async |cluster: &Cluster| {
        cluster.settle().await?;
        let creations = Requests::verb(Verb::Patch).of::<ConfigMap>().named("page");
        let _slow = cluster.inject(creations.clone(), Fault::DelayRequest(Duration::from_secs(2)));
        cluster.apply(&Widget::with("a", "red")).await?;
        tokio::time::sleep(Duration::from_millis(500)).await;
        cluster.delete::<Widget>("a").await?;
        cluster.settle().await?;
        assert_eq!(cluster.count(creations), 1);
        assert!(!cluster.has::<ConfigMap>("page").await?, "the ConfigMap has outlived its Widget");
        Ok(())
    };
    let operator = || Operator::new("test").controller::<Dropping>();
    let simulation = Simulation::on(Cluster::builder().crd::<Widget>().operator(operator));
    // The seed decides whether the next run or the write's task starts first.
    for seed in 0..24 {
        simulation.clone().only(seed.to_string()).run(|_| {}, scenario).await?;
    }
    Ok(())
}

/// Stops waiting for its deletion, and lets the run go on to the Widget that has taken the name.
#[derive(Controller)]
struct Hurrying(Cache<ConfigMap>, Writer<ConfigMap>);

#[hooks]
impl Hurrying {
    #[reconcile]
    async fn keep(&self, cx: &Cx, _: &Widget) -> Result<()> {
        self.0.get(cx, Key::new("default", "page"))?;
        publish(cx, &self.1).await?;
        tokio::time::sleep(Duration::from_secs(3)).await;
        Ok(())
    }

    #[on_gone]
    async fn clean_up(&self, cx: &Cx, _: &Gone<Widget>) -> Result<()> {
        withdraw(cx, &self.0, &self.1).now_or_never().unwrap_or(Ok(()))
    }
}

#[tokio::test]
async fn a_hook_waits_for_a_write_that_the_previous_hook_of_its_run_has_dropped() -> operator_testing::Result
{
    let scenario = async |cluster: &Cluster| {
        cluster.settle().await?;
        let deletions = Requests::verb(Verb::Delete).of::<ConfigMap>().named("page");
        let _slow = cluster.inject(deletions.clone(), Fault::DelayRequest(Duration::from_secs(1)));
        cluster.apply(&Widget::with("a", "red")).await?;
        tokio::time::sleep(Duration::from_millis(500)).await;
        cluster.delete::<Widget>("a").await?;
        cluster.apply(&Widget::with("a", "blue")).await?;
        cluster.settle().await?;
        assert_eq!(cluster.count(deletions), 1);
        assert!(cluster.has::<ConfigMap>("page").await?, "the new Widget has lost its ConfigMap");
        Ok(())
    };
    let operator = || Operator::new("test").controller::<Hurrying>();
    let simulation = Simulation::on(Cluster::builder().crd::<Widget>().operator(operator));
    simulation.only("0").run(|_| {}, scenario).await.map(drop)
}
