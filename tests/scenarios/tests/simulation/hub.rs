//! A controller at home that reads and writes members through its fields.

use std::time::Duration;

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, PersistentVolumeClaim, Secret, ServiceAccount},
};
use operator_core::{parse_label_selector, prelude::*};
use operator_scenarios::Widget;
use operator_testing::{Cluster, Fault, Requests, Result as TestResult, Simulation, State};
use serde_json::json;
use tokio::time::sleep;

use crate::members::{config, play, readiness, wait_for_value, widget};

/// Mirrors at home the ServiceAccounts of every member, and carelessly ignores a member's failure.
#[derive(Controller)]
struct Collector {
    members: Members,
    #[handle(in_members, namespaces = ["default"])]
    accounts: Cache<ServiceAccount>,
    mirrors: Owned<ConfigMap>,
}

#[hooks]
impl Collector {
    #[reconcile]
    async fn collect(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        let found = self
            .members
            .in_each(cx, self.members.list(cx)?, async |cx| Ok(self.accounts.list(&cx).all()?))
            .await?;
        let mirrors = found.iter().flat_map(|(member, accounts)| {
            accounts
                .into_iter()
                .flatten()
                .map(move |account| config(&format!("{member}-{}", account.name_any()), ""))
        });
        self.mirrors.apply_only(cx, widget, Vec::from_iter(mirrors)).await?;
        Ok(())
    }
}

#[tokio::test]
async fn a_remote_read_subscribes_and_a_member_that_does_not_answer_has_nothing_pruned() -> TestResult {
    play(
        || Operator::new("collector").crd::<Widget>().controller::<Collector>(),
        async |cluster| {
            let (east, west) = (cluster.add_member("east").await?, cluster.add_member("west").await?);
            cluster.apply(&widget("a", "")).await?;
            cluster.settle().await?;
            let account = json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "bot"}});
            east.apply(&account).await?;
            cluster.settle().await?;
            assert!(cluster.has::<ConfigMap>("east-bot").await?);

            east.freeze_servers()?;
            cluster.fail_over().await?;
            west.apply(&account).await?;
            wait_for_value(cluster, "west-bot", "").await?;
            sleep(Duration::from_mins(5)).await;
            assert!(cluster.has::<ConfigMap>("east-bot").await?);

            east.delete::<ServiceAccount>("bot").await?;
            east.thaw_servers()?;
            cluster.wait_until_gone::<ConfigMap>("east-bot").await
        },
    )
    .await
}

/// A Widget's value is a selector of members, and its annotation `extra` asks for more children.
#[derive(Controller)]
struct Placer {
    members: Members,
    #[handle(in_members)]
    configs: Owned<ConfigMap>,
    #[handle(in_members, kinds = ["secrets", "deployments.apps", "persistentvolumeclaims"])]
    set: OwnedSet,
    receipts: Owned<ConfigMap>,
}

#[hooks]
impl Placer {
    #[reconcile(ready_condition = "Ready")]
    async fn place(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        let (name, extra) = (&widget.name_any(), widget.annotations().get("extra").map(String::as_str));
        let chosen = self.members.select(cx, parse_label_selector(&widget.spec.value)?)?;
        let place = async |cx| {
            self.configs.apply_only(&cx, widget, (extra == Some("config")).then(|| config(name, ""))).await?;
            let mut objects = format!("{{apiVersion: v1, kind: Secret, metadata: {{name: {name}}}}}");
            if extra == Some("workload") {
                let (labels, claim) =
                    ("{app: a}", "{accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}");
                let template = format!(
                    "{{metadata: {{labels: {labels}}}, spec: {{containers: [{{name: a, image: a}}]}}}}"
                );
                objects += &format!(
                    "\n---\n{{apiVersion: apps/v1, kind: Deployment, metadata: {{name: {name}}}, spec: {{selector: {{matchLabels: {labels}}}, template: {template}}}}}\
                     \n---\n{{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {{name: {name}}}, spec: {claim}}}"
                );
            }
            Ok(self
                .set
                .apply_only(&cx, widget, Manifests::new().yaml("objects", &objects))
                .await?
                .ready(&cx)?)
        };
        self.members.only_in(cx, widget, chosen, place).await?.all()?;
        self.receipts.apply_only(cx, widget, [config(name, &widget.spec.value)]).await?;
        Ok(())
    }
}

fn placer() -> Operator {
    Operator::new("placer").crd::<Widget>().controller::<Placer>()
}

async fn place(cluster: &Cluster, name: &str, selector: &str, extra: &str) -> TestResult {
    let mut widget = widget(name, selector);
    widget["metadata"]["annotations"] = json!({"extra": extra});
    cluster.apply(&widget).await.map(drop)
}

#[tokio::test]
async fn an_owner_waits_for_readiness_in_a_member_and_data_leaves_a_member_only_after_success() -> TestResult
{
    play(placer, async |cluster| {
        let (east, west) = (cluster.add_member("east").await?, cluster.add_member("west").await?);
        east.set_labels([("east", "")]).await?;
        place(cluster, "a", "east", "workload").await?;
        for (member, next) in [(&east, Some("!east")), (&west, None)] {
            cluster.settle().await?;
            assert!(
                readiness(&cluster.get("a").await?)
                    .starts_with(&format!("False cluster {}: waiting for", member.name()))
            );
            assert!(east.has::<PersistentVolumeClaim>("a").await?);
            assert_eq!(east.has::<Deployment>("a").await?, next.is_some());
            member.make_ready::<PersistentVolumeClaim>("a").await?;
            member.make_ready::<Deployment>("a").await?;
            cluster.wait_for("a", |widget| readiness(widget).starts_with("True")).await?;
            if let Some(selector) = next {
                place(cluster, "a", selector, "workload").await?;
            }
        }
        assert!(!east.has::<PersistentVolumeClaim>("a").await?);
        // Once the owner has left a member, it no longer waits for that member.
        east.freeze_servers()?;
        cluster.delete::<Widget>("a").await?;
        cluster.wait_until_gone::<Widget>("a").await?;
        assert!(!west.has::<PersistentVolumeClaim>("a").await?);
        east.thaw_servers()
    })
    .await
}

#[tokio::test]
async fn an_owner_stays_until_a_child_with_a_finalizer_is_really_gone() -> TestResult {
    play(placer, async |cluster| {
        let east = cluster.add_member("east").await?;
        place(cluster, "a", "", "config").await?;
        cluster.settle().await?;
        let held = |kind, names: &[&str]| json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": "a", "finalizers": names}});
        east.apply_all(["ConfigMap", "Secret"].map(|kind| held(kind, &["example.com/hold"]))).await?;
        cluster.delete::<Widget>("a").await?;
        for kind in ["Secret", "ConfigMap"] {
            cluster.settle().await?;
            assert!(readiness(&cluster.get("a").await?).contains(&format!("{kind} default/a: it is being deleted")));
            east.apply(&held(kind, &[])).await?;
        }
        cluster.wait_until_gone::<Widget>("a").await
    })
    .await
}

#[tokio::test]
async fn an_owner_waits_out_a_creation_that_may_still_land() -> TestResult {
    play(placer, async |cluster| {
        let east = cluster.add_member("east").await?;
        let late = east
            .inject_once(Requests::writes().of::<ConfigMap>(), Fault::DelayRequest(Duration::from_secs(8)));
        place(cluster, "a", "", "config").await?;
        late.struck().await;
        cluster.delete::<Widget>("a").await?;
        cluster.wait_until_gone::<Widget>("a").await?;
        sleep(Duration::from_mins(1)).await;
        assert!(!east.has::<ConfigMap>("a").await?);
        Ok(())
    })
    .await
}

#[tokio::test]
async fn an_owner_waits_for_a_member_that_forbids_the_kinds_of_its_set() -> TestResult {
    play(placer, async |cluster| {
        let east = cluster.add_member("east").await?;
        for (name, requests) in [("a", Requests::all()), ("b", Requests::writes())] {
            place(cluster, name, "", "").await?;
            cluster.settle().await?;
            let forbidden = east.inject(requests.of::<Secret>(), Fault::Refuse(403));
            cluster.fail_over().await?;
            cluster.delete::<Widget>(name).await?;
            sleep(Duration::from_secs(30)).await;
            drop(forbidden);
            cluster.wait_until_gone::<Widget>(name).await?;
            assert!(!east.has::<Secret>(name).await?);
        }
        Ok(())
    })
    .await
}

/// Rolls a value out to the canaries, and only then to the other members.
#[derive(Controller)]
struct Waves {
    members: Members,
    #[handle(in_members)]
    configs: Owned<ConfigMap>,
}

#[hooks]
impl Waves {
    #[reconcile]
    async fn roll_out(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        for wave in ["wave=1", "wave=2"] {
            let apply =
                async |cx| Ok(self.configs.apply(&cx, widget, config("a", &widget.spec.value)).await?);
            self.members
                .only_in(cx, widget, self.members.select(cx, parse_label_selector(wave)?)?, apply)
                .await?
                .all()?;
        }
        Ok(())
    }
}

#[tokio::test]
async fn a_hook_that_waits_leaves_only_the_members_that_its_first_call_has_dropped() -> TestResult {
    play(
        || Operator::new("waves").crd::<Widget>().controller::<Waves>(),
        async |cluster| {
            let [hung, dropped, later] = [
                cluster.add_member("hung").await?,
                cluster.add_member("dropped").await?,
                cluster.add_member("later").await?,
            ];
            for (member, wave) in [(&hung, "1"), (&dropped, "1"), (&later, "2")] {
                member.set_labels([("wave", wave)]).await?;
            }
            cluster.apply(&widget("a", "0")).await?;
            cluster.settle().await?;
            hung.freeze_servers()?;
            cluster.apply(&widget("a", "1")).await?;
            dropped.set_labels([]).await?;
            dropped.wait_until_gone::<ConfigMap>("a").await?;
            sleep(Duration::from_mins(1)).await;
            assert_eq!(later.count(Requests::writes()), 1);
            hung.thaw_servers()?;
            wait_for_value(&later, "a", "1").await
        },
    )
    .await
}

fn no_child_outlives_its_owner(state: &State) {
    for member in ["east", "west"].map(|name| state.member(name)) {
        let (configs, secrets) = (member.list::<ConfigMap>(), member.list::<Secret>());
        for name in configs
            .iter()
            .map(kube::ResourceExt::name_any)
            .chain(secrets.iter().map(kube::ResourceExt::name_any))
        {
            assert!(state.get::<Widget>(&name).is_some(), "{name} has a stray child");
        }
    }
}

#[tokio::test]
async fn no_simulation_leaves_a_child_in_a_member() -> TestResult {
    for script in crate::scripts("0..3") {
        let scenario = async |cluster: &Cluster| {
            let (members, mut random) = (
                [cluster.add_member("east").await?, cluster.add_member("west").await?],
                fastrand::Rng::with_seed(script),
            );
            members[0].set_labels([("east", "")]).await?;
            let mut wanted = std::collections::BTreeMap::new();
            for number in 0..6 {
                let name = random
                    .choice(Vec::from_iter(wanted.keys().cloned()))
                    .filter(|_| random.u8(..4) > 0)
                    .unwrap_or(format!("w{number}"));
                if wanted.contains_key(&name) && random.u8(..3) == 0 {
                    cluster.delete::<Widget>(&name).await?;
                    wanted.remove(&name);
                } else {
                    let wish =
                        (["", "east", "!east", "none"][random.usize(..4)], ["", "config"][random.usize(..2)]);
                    place(cluster, &name, wish.0, wish.1).await?;
                    wanted.insert(name, wish);
                }
                sleep(Duration::from_millis([0, 5, 30, 300][random.usize(..4)])).await;
            }
            cluster.end_faults().await?;
            assert_eq!(cluster.list::<Widget>().await?.len(), wanted.len());
            for (member, selector) in members.iter().zip(["east", "!east"]) {
                let there = || wanted.iter().filter(|(_, wish)| ["", selector].contains(&wish.0));
                assert_eq!(member.list::<Secret>().await?.len(), there().count());
                assert_eq!(
                    member.list::<ConfigMap>().await?.len(),
                    there().filter(|(_, wish)| wish.1 == "config").count()
                );
            }
            Ok(())
        };
        Simulation::new(placer).sample(6, script << 32).run(no_child_outlives_its_owner, scenario).await?;
    }
    Ok(())
}

/// Uses each field with the context of the wrong cluster.
#[derive(Controller)]
struct Confused {
    members: Members,
    at_home: Owned<ConfigMap>,
    #[handle(in_members)]
    remote: Owned<ConfigMap>,
}

#[hooks]
impl Confused {
    #[reconcile(ready_condition = "Ready")]
    async fn confuse(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        if widget.spec.value == "remote" {
            self.remote.apply(cx, widget, config("a", "")).await?;
        }
        let work = async |cx| Ok(self.at_home.apply(&cx, widget, config("a", "")).await?);
        self.members.in_each(cx, self.members.list(cx)?, work).await?.all().map(drop)
    }
}

#[tokio::test]
async fn a_field_that_is_used_in_the_wrong_cluster_writes_nothing_and_names_the_remedy() -> TestResult {
    play(
        || Operator::new("confused").crd::<Widget>().controller::<Confused>(),
        async |cluster| {
            let east = cluster.add_member("east").await?;
            for (value, remedy) in
                [("remote", "Use it in the closure"), ("home", "Give it `#[handle(in_members)]`")]
            {
                cluster.apply(&widget("a", value)).await?;
                cluster.wait_for("a", |widget| readiness(widget).contains(remedy)).await?;
            }
            assert!(!cluster.has::<ConfigMap>("a").await? && !east.has::<ConfigMap>("a").await?);
            cluster.delete::<Widget>("a").await
        },
    )
    .await
}
