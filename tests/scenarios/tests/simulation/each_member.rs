//! A controller that runs in each member.

use std::{collections::BTreeSet, time::Duration};

use k8s_openapi::api::core::v1::{ConfigMap, ServiceAccount};
use operator_core::prelude::*;
use operator_scenarios::{Widget, WidgetStatus};
use operator_testing::{Cluster, Fault, Requests, Result as TestResult, Simulation, State};
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::members::{config, play, wait_for_value, widget};

/// Gives each Widget a number that is unique in its cluster, and keeps a ConfigMap for each value.
#[derive(Controller)]
#[controller(each_member)]
struct Numberer {
    widgets: Cache<Widget>,
    accounts: Cache<ServiceAccount>,
    status: StatusWriter<Widget>,
    #[handle(verbs = [create, patch])]
    counts: Writer<ConfigMap>,
}

fn number_of(widget: &Widget) -> Option<u32> {
    widget.status.as_ref()?.other.as_ref()?.parse().ok()
}

fn value_of(widget: &Widget) -> String {
    widget.spec.value.clone()
}

#[hooks]
impl Numberer {
    #[on_init]
    async fn next_number(&self, cx: &Cx) -> Result<u32> {
        if self.accounts.get(cx, Key::new("default", "poison"))?.is_some() {
            return Err(Error::permanent("this cluster is poisoned"));
        }
        Ok(self
            .widgets
            .list(cx)
            .all()?
            .iter()
            .filter_map(|widget| number_of(widget))
            .max()
            .map_or(0, |last| last + 1))
    }

    #[reconcile]
    async fn number(&self, cx: &Cx, widget: &Widget, next: &mut u32) -> Result<()> {
        if number_of(widget).is_none() {
            *next += 1;
            self.status
                .set(cx, widget, WidgetStatus { other: Some((*next - 1).to_string()), ..Default::default() })
                .await?;
        }
        Ok(())
    }

    #[reconcile_all(group_by = value_of)]
    async fn count(&self, cx: &Cx, group: &Group<Widget, String>) -> Result<()> {
        let member = cx.member().ok_or("no member")?;
        let mut count = config(
            group.key(),
            &format!("{} in {member}{}", group.len(), String::from_iter(member.labels().get("tag").cloned())),
        );
        count.metadata.namespace = Some("default".into());
        self.counts.apply(cx, count).await?;
        Ok(())
    }
}

fn numberer() -> Operator {
    Operator::new("numberer").crd::<Widget>().controller::<Numberer>()
}

#[tokio::test]
async fn each_member_has_its_own_state_and_home_has_none() -> TestResult {
    play(numberer, async |cluster| {
        let (east, west) = (cluster.add_member("east").await?, cluster.add_member("west").await?);
        for place in [cluster, &east, &west] {
            place.apply(&widget("a", "red")).await?;
        }
        cluster.settle().await?;
        for (place, number) in [(cluster, None), (&east, Some(0)), (&west, Some(0))] {
            assert_eq!(number_of(&place.get("a").await?), number);
        }
        east.set_labels([("tag", "1")]).await?;
        wait_for_value(&east, "red", "1 in east1").await?;

        // A group that empties while nobody leads still gets its last run.
        cluster.leader().await?.stop().await?;
        west.delete::<Widget>("a").await?;
        cluster.run(numberer).await?;
        wait_for_value(&west, "red", "0 in west").await?;

        east.give_up().await?;
        cluster.settle().await?;
        east.apply(&widget("b", "red")).await?;
        sleep(Duration::from_mins(1)).await;
        assert_eq!((number_of(&east.get("b").await?), east.open_watches(Requests::all())), (None, 0));
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_member_that_hangs_or_fails_its_init_stops_nobody_and_is_served_again() -> TestResult {
    play(numberer, async |cluster| {
        let [hung, poisoned, healthy] = [
            cluster.add_member("hung").await?,
            cluster.add_member("poisoned").await?,
            cluster.add_member("healthy").await?,
        ];
        cluster.settle().await?;
        poisoned
            .apply(&json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "poison"}}))
            .await?;
        // The hook in this member is stuck in a read when its replica is told to stop.
        let hang = hung.inject(Requests::verb(operator_core::Verb::Get), Fault::Stall);
        hung.apply(&widget("a", "red")).await?;
        sleep(Duration::from_secs(2)).await;
        let began = Instant::now();
        cluster.leader().await?.stop().await?;
        cluster.run(numberer).await?;
        for member in [&poisoned, &healthy] {
            member.apply(&widget("a", "red")).await?;
        }
        wait_for_value(&healthy, "red", "1 in healthy").await?;
        assert!(began.elapsed() < Duration::from_secs(2), "{:?}", began.elapsed());

        let leader = cluster.leader().await?;
        sleep(Duration::from_mins(10)).await;
        assert!(leader.leads().await);
        let problems = cluster.problems().await.join("\n");
        assert!(
            problems.contains("the member hung: it does not answer") && problems.contains("is poisoned"),
            "{problems}"
        );
        drop(hang);
        poisoned.delete::<ServiceAccount>("poison").await?;
        wait_for_value(&hung, "red", "1 in hung").await?;
        wait_for_value(&poisoned, "red", "1 in poisoned").await
    })
    .await
}

fn numbers_are_unique_and_never_change(state: &State) {
    for member in ["east", "west"].map(|name| state.member(name)) {
        let mut numbers = BTreeSet::new();
        for widget in member.list::<Widget>() {
            let before = member.before().get(&widget.name_any()).and_then(|before| number_of(&before));
            assert!(
                number_of(&widget).is_none_or(|number| numbers.insert(number)),
                "a number is given twice"
            );
            assert!(before.is_none() || before == number_of(&widget), "a number has changed");
        }
    }
}

#[tokio::test]
async fn no_simulation_makes_two_writers_in_a_member() -> TestResult {
    let scenario = async |cluster: &Cluster| {
        let members = [cluster.add_member("east").await?, cluster.add_member("west").await?];
        for name in ["a", "b", "c"] {
            for member in &members {
                member.apply(&widget(name, "red")).await?;
            }
            // The member is given up and comes back at once, perhaps while a write is on its way.
            members[0].wait_for::<Widget>("a", |widget| number_of(widget).is_some()).await?;
            let mut secret = cluster.get::<k8s_openapi::api::core::v1::Secret>("east").await?;
            cluster.delete::<k8s_openapi::api::core::v1::Secret>("east").await?;
            secret.metadata = kube::api::ObjectMeta {
                name: secret.metadata.name,
                labels: secret.metadata.labels,
                ..Default::default()
            };
            sleep(Duration::from_millis(5)).await;
            cluster.apply(&secret).await?;
        }
        cluster.end_faults().await?;
        for member in &members {
            assert!(member.list::<Widget>().await?.iter().all(|widget| number_of(widget).is_some()));
            wait_for_value(member, "red", &format!("3 in {}", member.name())).await?;
        }
        Ok(())
    };
    Simulation::new(numberer).sample(15, 0).run(numbers_are_unique_and_never_change, scenario).await.map(drop)
}
