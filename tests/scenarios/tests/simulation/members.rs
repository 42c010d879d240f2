//! Members that come and go, and their Secrets. Time is virtual here, so a test can tell how long something has waited.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream::FuturesUnordered};
use k8s_openapi::api::core::v1::{ConfigMap, Event, Secret};
use operator_core::{MemberConfig, MemberSource, prelude::*};
use operator_scenarios::Widget;
use operator_testing::{
    Cluster, Fault, MemberCluster, Requests, Result as TestResult, Simulation, Subject, Verb,
};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

/// Copies each Widget's value into every member.
#[derive(Controller)]
struct Copier {
    members: Members,
    #[handle(in_members)]
    copies: Owned<ConfigMap>,
}

#[hooks]
impl Copier {
    #[reconcile(ready_condition = "Ready")]
    async fn copy(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        let copy = async |cx| {
            Ok(self.copies.apply(&cx, widget, config(&widget.name_any(), &widget.spec.value)).await?)
        };
        self.members.only_in(cx, widget, self.members.list(cx)?, copy).await?.all().map(drop)
    }
}

fn copier() -> Operator {
    Operator::new("copier").crd::<Widget>().controller::<Copier>()
}

pub(crate) fn config(name: &str, value: &str) -> ConfigMap {
    serde_json::from_value(json!({"metadata": {"name": name}, "data": {"value": value}})).unwrap()
}

pub(crate) fn widget(name: &str, value: &str) -> Value {
    json!({"apiVersion": Widget::api_version(&()), "kind": "Widget", "metadata": {"name": name}, "spec": {"value": value}})
}

pub(crate) fn readiness(widget: &Widget) -> String {
    let conditions = json!(widget.status)["conditions"].take();
    let ready = conditions.as_array().into_iter().flatten().find(|condition| condition["type"] == "Ready");
    ready
        .map(|ready| format!("{} {}", ready["status"].as_str().unwrap(), ready["message"].as_str().unwrap()))
        .unwrap_or_default()
}

/// Plays the scenario once, with no faults but its own.
pub(crate) async fn play(
    operator: impl Into<Subject>,
    scenario: impl AsyncFn(&Cluster) -> TestResult + Sync,
) -> TestResult {
    Simulation::new(operator).only("0").run(|_| {}, scenario).await.map(drop)
}

pub(crate) async fn wait_for_value(cluster: &Cluster, name: &str, value: &str) -> TestResult {
    cluster
        .wait_for::<ConfigMap>(name, |copy| copy.data.as_ref().is_some_and(|data| data["value"] == value))
        .await
        .map(drop)
}

fn secret(name: &str, kubeconfig: &str) -> Value {
    let labels = json!({"sigs.k8s.io/multicluster-runtime-kubeconfig": "true"});
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name, "labels": labels}, "stringData": {"kubeconfig": kubeconfig}})
}

async fn notes(cluster: &Cluster, reason: &str) -> TestResult<Vec<String>> {
    let events =
        cluster.list::<Event>().await?.into_iter().filter(|event| event.reason.as_deref() == Some(reason));
    Ok(events.filter_map(|event| event.message).collect())
}

fn lists(member: &MemberCluster) -> usize {
    member.count(Requests::verb(Verb::List))
        + member.count(Requests::watches().with_parameter("sendInitialEvents"))
}

/// Edits more Widgets than there are workers, and returns how long their copies in `healthy` have taken.
async fn time_a_burst(cluster: &Cluster, healthy: &MemberCluster, value: &str) -> TestResult<Duration> {
    let began = Instant::now();
    cluster.apply_all((0..24).map(|number| widget(&format!("w{number}"), value))).await?;
    for number in 0..24 {
        wait_for_value(healthy, &format!("w{number}"), value).await?;
    }
    Ok(began.elapsed())
}

#[tokio::test]
async fn a_member_that_hangs_refuses_or_is_slow_holds_up_no_other_and_is_served_again() -> TestResult {
    let slow = Fault::DelayRequest(Duration::from_secs(3));
    for (requests, fault) in [
        (Requests::all(), Fault::Stall),
        (Requests::all(), Fault::Refuse(401)),
        (Requests::writes(), Fault::Refuse(429)),
        (Requests::writes(), slow),
        (Requests::writes(), Fault::DelayReply(Duration::from_millis(800))),
    ] {
        play(copier, async |cluster| {
            let (bad, healthy) = (cluster.add_member("bad").await?, cluster.add_member("healthy").await?);
            time_a_burst(cluster, &healthy, "0").await?;
            cluster.settle().await?;
            let active = bad.inject(requests.clone(), fault);
            for value in ["1", "2"] {
                assert!(
                    time_a_burst(cluster, &healthy, value).await? < Duration::from_millis(700),
                    "{fault:?}"
                );
            }
            if !matches!(fault, Fault::DelayReply(_)) {
                // The four keys that get to wait for a slow member need not report it, and those can be any keys.
                let names = Vec::from_iter((0..24).map(|number| format!("w{number}")));
                let is_reported = |widget: &Widget| readiness(widget).starts_with("False cluster bad");
                let reports =
                    FuturesUnordered::from_iter(names.iter().map(|name| cluster.wait_for(name, is_reported)));
                reports.take(20).try_collect::<Vec<_>>().await?;
            }
            // A member that is only slow gets all its writes even so.
            let _still_slow = (fault == slow).then_some(active);
            for number in 0..24 {
                wait_for_value(&bad, &format!("w{number}"), "2").await?;
                cluster
                    .wait_for(&format!("w{number}"), |widget| readiness(widget).starts_with("True"))
                    .await?;
            }
            Ok(())
        })
        .await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_run_that_waits_for_a_hung_member_gives_way_to_an_edit_at_once() -> TestResult {
    play(copier, async |cluster| {
        let (hung, healthy) = (cluster.add_member("hung").await?, cluster.add_member("healthy").await?);
        let time_an_edit = async |name: &str, value: &str| {
            let began = Instant::now();
            cluster.apply(&widget(name, value)).await?;
            wait_for_value(&healthy, name, value).await.map(|()| began.elapsed())
        };
        time_a_burst(cluster, &healthy, "0").await?;
        cluster.settle().await?;
        let usual = time_an_edit("w0", "1").await?;
        cluster.settle().await?;
        let _active = hung.inject(Requests::all(), Fault::Stall);
        // The pauses differ, so that the second edits cannot all coincide with a periodic check.
        for (name, pause) in [("w1", 301), ("w2", 308), ("w3", 315)] {
            time_an_edit(name, "1").await?;
            sleep(Duration::from_millis(pause)).await;
            let took = time_an_edit(name, "2").await?;
            assert!(took <= usual, "{name} took {took:?}, and not {usual:?}");
        }
        Ok(())
    })
    .await
}

/// Writes two ConfigMaps to one member at the same time. The second closure begins while the first one's write is in flight.
#[derive(Controller)]
struct Joiner {
    members: Members,
    #[handle(in_members)]
    writer: Writer<ConfigMap>,
}

#[hooks]
impl Joiner {
    #[reconcile]
    async fn copy(&self, cx: &Cx, _: &Widget) -> Result<()> {
        let Some(east) = self.members.get(cx, "east")? else { return Ok(()) };
        let write = async |name: &str, delay: Duration| {
            let mut config = config(name, "0");
            config.metadata.namespace = Some("default".into());
            sleep(delay).await;
            self.members.in_one(cx, &east, async |cx| Ok(self.writer.apply(&cx, config).await?)).await
        };
        let (first, second) =
            tokio::join!(write("first", Duration::ZERO), write("second", Duration::from_millis(30)));
        first.and(second).map(drop)
    }
}

#[tokio::test]
async fn two_closures_of_one_run_work_in_one_member_at_the_same_time() -> TestResult {
    let operator = || Operator::new("joiner").crd::<Widget>().controller::<Joiner>();
    play(operator, async |cluster| {
        let east = cluster.add_member("east").await?;
        cluster.settle().await?;
        let _slow =
            east.inject(Requests::writes().named("first"), Fault::DelayRequest(Duration::from_millis(80)));
        cluster.apply(&widget("a", "0")).await?;
        wait_for_value(&east, "second", "0").await?;
        assert!(!east.has::<ConfigMap>("first").await?, "the second closure has waited for the first");
        wait_for_value(&east, "first", "0").await
    })
    .await
}

#[tokio::test]
async fn a_hand_over_waits_only_for_the_writes_that_a_hung_member_was_sent() -> TestResult {
    for has_sent_a_write in [false, true] {
        play(copier, async |cluster| {
            let (hung, healthy) = (cluster.add_member("hung").await?, cluster.add_member("healthy").await?);
            cluster.apply(&widget("a", "0")).await?;
            cluster.settle().await?;
            hung.freeze_servers()?;
            if !has_sent_a_write {
                sleep(Duration::from_secs(20)).await;
            }
            cluster.apply(&widget("a", "1")).await?;
            wait_for_value(&healthy, "a", "1").await?;
            let began = Instant::now();
            cluster.leader().await?.stop().await?;
            let (shortest, longest) = if has_sent_a_write { (5, 16) } else { (0, 1) };
            assert!((shortest..longest).contains(&began.elapsed().as_secs()), "{:?}", began.elapsed());

            cluster.run(copier).await?;
            cluster.apply(&widget("a", "2")).await?;
            let began = Instant::now();
            wait_for_value(&healthy, "a", "2").await?;
            assert!(began.elapsed() < Duration::from_secs(1), "the start has waited for the hung member");
            hung.thaw_servers()
        })
        .await?;
    }
    Ok(())
}

#[tokio::test]
async fn an_owner_waits_for_a_member_whose_secret_is_broken_until_that_secret_is_deleted() -> TestResult {
    play(copier, async |cluster| {
        let east = cluster.add_member("east").await?;
        cluster.apply(&widget("a", "0")).await?;
        cluster.settle().await?;
        cluster
            .apply(&secret("east", &east.operators_kubeconfig()?.replace(r#""token""#, r#""tokenFile""#)))
            .await?;
        cluster.settle().await?;
        let [note] = &notes(cluster, "KubeconfigRefused").await?[..] else { panic!("no Event") };
        assert!(
            note.contains("Secret default/east") && note.contains("local file") && !note.contains("token-1"),
            "{note}"
        );
        cluster.delete::<Widget>("a").await?;
        cluster.fail_over().await?;
        sleep(Duration::from_mins(10)).await;
        assert!(readiness(&cluster.get("a").await?).contains("local file"));

        east.give_up().await?;
        cluster.wait_until_gone::<Widget>("a").await?;
        cluster.settle().await?;
        assert!(east.has::<ConfigMap>("a").await?);
        assert_eq!(notes(cluster, "MemberGivenUp").await?.len(), 2);
        Ok(())
    })
    .await
}

#[tokio::test]
async fn two_secrets_for_one_cluster_make_one_writer_and_either_can_go() -> TestResult {
    play(copier, async |cluster| {
        let east = cluster.add_member("east").await?;
        cluster.apply_all([secret("twin", &east.operators_kubeconfig()?), widget("a", "0")]).await?;
        cluster.settle().await?;
        assert_eq!(
            (east.open_watches(Requests::all().of::<ConfigMap>()), east.count(Requests::writes())),
            (1, 1)
        );
        assert_eq!(notes(cluster, "DuplicateMember").await?.len(), 1);

        let lists_before = lists(&east);
        east.give_up().await?;
        cluster.apply(&widget("a", "1")).await?;
        wait_for_value(&east, "a", "1").await?;
        assert_eq!(lists(&east), lists_before);
        cluster.delete::<Widget>("a").await?;
        cluster.fail_over().await?;
        cluster.wait_until_gone::<Widget>("a").await?;
        assert!(!east.has::<ConfigMap>("a").await? && notes(cluster, "MemberGivenUp").await?.is_empty());
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_cluster_that_is_down_is_not_given_up_while_it_has_another_secret() -> TestResult {
    play(copier, async |cluster| {
        let east = cluster.add_member("east").await?;
        cluster.apply_all([secret("twin", &east.operators_kubeconfig()?), widget("a", "0")]).await?;
        cluster.settle().await?;
        east.freeze_servers()?;
        cluster.fail_over().await?;
        east.give_up().await?;
        cluster.delete::<Widget>("a").await?;
        sleep(Duration::from_mins(1)).await;
        east.thaw_servers()?;
        cluster.wait_until_gone::<Widget>("a").await?;
        assert!(!east.has::<ConfigMap>("a").await?);
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_secret_that_leads_to_another_cluster_gives_the_first_one_up() -> TestResult {
    play(copier, async |cluster| {
        let (old, new) = (cluster.add_member("old").await?, cluster.add_member("new").await?);
        new.give_up().await?;
        cluster.apply(&widget("a", "0")).await?;
        cluster.settle().await?;
        cluster.apply(&secret("old", &new.operators_kubeconfig()?)).await?;
        wait_for_value(&new, "a", "0").await?;
        cluster.delete::<Widget>("a").await?;
        cluster.wait_until_gone::<Widget>("a").await?;
        assert!(old.has::<ConfigMap>("a").await? && !new.has::<ConfigMap>("a").await?);
        assert_eq!(old.open_watches(Requests::all()), 0);
        old.give_up().await
    })
    .await
}

#[tokio::test]
async fn credentials_that_expire_before_they_are_replaced_cost_no_list() -> TestResult {
    play(copier, async |cluster| {
        let east = cluster.add_member("east").await?;
        cluster.apply(&widget("a", "0")).await?;
        cluster.settle().await?;
        let (lists_before, expired) = (lists(&east), east.inject(Requests::all(), Fault::Refuse(401)));
        cluster.wait_for("a", |widget| readiness(widget).contains("credentials")).await?;
        // The watch ends meanwhile, and cannot be opened again.
        sleep(Duration::from_mins(15)).await;
        east.delete::<ConfigMap>("a").await?;
        drop(expired);
        east.replace_token().await?;
        wait_for_value(&east, "a", "0").await?;
        assert_eq!(lists(&east), lists_before);
        Ok(())
    })
    .await
}

#[tokio::test]
async fn of_cluster_apis_secrets_only_the_kubeconfigs_are_members() -> TestResult {
    let operator = || copier().members(MemberSource::cluster_api().namespaces(["default"]));
    play(operator, async |cluster| {
        let east = cluster.add_member("east").await?;
        let mut authority = secret("east-ca", "");
        authority["metadata"]["labels"] = json!({"cluster.x-k8s.io/cluster-name": "east"});
        cluster.apply_all([authority, secret("plain", "not a member"), widget("a", "0")]).await?;
        cluster.settle().await?;
        assert!(cluster.has::<Secret>("east-kubeconfig").await? && east.has::<ConfigMap>("a").await?);
        assert!(readiness(&cluster.get("a").await?).starts_with("True"));
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_source_of_the_users_own_gives_nothing_up_before_its_first_list() -> TestResult {
    let lists = tokio::sync::watch::Sender::new(None::<Vec<MemberConfig>>);
    let sender = lists.clone();
    let operator = move || {
        let mut receiver = sender.subscribe();
        receiver.mark_changed();
        let next = |mut receiver: tokio::sync::watch::Receiver<Option<Vec<MemberConfig>>>| async move {
            receiver.changed().await.ok()?;
            let list = receiver.wait_for(Option::is_some).await.ok()?.clone()?;
            Some((list, receiver))
        };
        copier().members(MemberSource::stream(futures::stream::unfold(receiver, next)))
    };
    play(operator, async |cluster| {
        let east = cluster.add_member("east").await?;
        let list = Some(vec![MemberConfig::new("east", east.operators_kubeconfig()?)]);
        lists.send_replace(list.clone());
        cluster.apply(&widget("a", "0")).await?;
        wait_for_value(&east, "a", "0").await?;
        lists.send_replace(None);
        for _ in 0..2 {
            cluster.fail_over().await?;
        }
        cluster.delete::<Widget>("a").await?;
        sleep(Duration::from_mins(5)).await;
        assert!(cluster.has::<Widget>("a").await?);
        assert!(cluster.problems().await.iter().any(|problem| problem.contains("no list yet")));
        lists.send_replace(list);
        cluster.wait_until_gone::<Widget>("a").await?;
        assert!(!east.has::<ConfigMap>("a").await?);
        Ok(())
    })
    .await
}
