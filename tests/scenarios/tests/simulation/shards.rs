//! How shards are spread and what their hooks see, with virtual time and no faults.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use k8s_openapi::api::{coordination::v1::Lease, core::v1::ConfigMap};
use kube::api::ObjectMeta;
use operator_core::{Hooks, prelude::*};
use operator_scenarios::{Widget, WidgetStatus};
use operator_testing::{Cluster, Replica, Requests, Verb};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::calmly;

const LEASE: Duration = Duration::from_secs(15);

/// What the hooks of all replicas have done.
pub type Notes = Arc<Mutex<Vec<String>>>;

pub fn count(notes: &Notes, start: &str) -> usize {
    notes.lock().iter().filter(|note| note.starts_with(start)).count()
}

pub fn page(name: &str) -> ConfigMap {
    ConfigMap {
        metadata: ObjectMeta { name: Some(name.into()), ..ObjectMeta::default() },
        ..ConfigMap::default()
    }
}

fn operator<C: Controller + Hooks>(
    notes: &Notes,
    shards: u32,
) -> impl Fn() -> Operator + Send + Sync + use<C> {
    let notes = notes.clone();
    move || {
        operator_core::inspection::offer(Operator::new("test"), notes.clone())
            .controller::<C>()
            .shards(shards)
    }
}

async fn add_widgets(cluster: &Cluster, count: usize) -> operator_testing::Result {
    cluster
        .apply_all((0..count).map(|number| Widget::with(&format!("w{number}"), &format!("v{}", number % 7))))
        .await
}

async fn sizes(replicas: &[Replica]) -> BTreeSet<usize> {
    let mut sizes = BTreeSet::new();
    for replica in replicas {
        sizes.insert(replica.shards().await.len());
    }
    sizes
}

#[derive(Controller)]
#[controller(sharded)]
struct Keeper(Owned<ConfigMap>, StatusWriter<Widget>, Given<Notes>);

#[hooks]
impl Keeper {
    #[on_init]
    async fn begin(&self, cx: &Cx) -> Result<()> {
        self.2.lock().push(format!("init {}", cx.shard().index()));
        Ok(())
    }

    #[reconcile]
    async fn keep(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        self.0.apply_only(cx, widget, [page(&widget.name_any())]).await?;
        Ok(self.1.set(cx, widget, WidgetStatus::seen(&widget.spec.value)).await?)
    }

    #[on_gone]
    async fn forget(&self, _: &Cx, widget: &Gone<Widget>) -> Result<()> {
        self.2.lock().push(format!("gone {}", widget.key()));
        Ok(())
    }

    #[reconcile_all(group_by = |widget: &Widget| widget.spec.value.clone(), debounce = "1ms")]
    async fn tally(&self, _: &Cx, widgets: &Group<Widget, String>) -> Result<()> {
        self.2.lock().push(format!("{} members in {}", widgets.len(), widgets.key()));
        Ok(())
    }
}

#[tokio::test]
async fn fifty_replicas_share_a_thousand_shards_and_a_move_changes_nothing() -> operator_testing::Result {
    calmly(50, async |cluster: &Cluster| {
        let (notes, began) = (Notes::default(), Instant::now());
        add_widgets(cluster, 70).await?;
        cluster.run(operator::<Keeper>(&notes, 1000)).await?;
        cluster.settle().await?;
        assert!(began.elapsed() < LEASE * 2);
        assert_eq!((sizes(&cluster.replicas()).await, count(&notes, "init")), ([20].into(), 1000));
        assert!(
            cluster.list::<Widget>().await?.iter().all(|widget| widget.seen() == Some(&widget.spec.value))
        );

        let (writes, began) = (cluster.count(Requests::writes()), Instant::now());
        let joiner = cluster.run(operator::<Keeper>(&notes, 1000)).await?;
        cluster.settle().await?;
        assert!(began.elapsed() < LEASE * 2);
        assert_eq!((sizes(&cluster.replicas()).await, count(&notes, "init")), ([19, 20].into(), 1019));
        joiner.stop().await?;
        cluster.settle().await?;
        assert_eq!((sizes(&cluster.replicas()).await, count(&notes, "init")), ([20].into(), 1038));
        assert_eq!(cluster.count(Requests::writes()), writes);
        assert_eq!([count(&notes, "gone"), count(&notes, "0 members")], [0, 0]);
        assert_eq!(
            count(&notes, "10 members"),
            notes.lock().len() - 1038,
            "a group has run with some of its members"
        );

        let renewals = || cluster.count(Requests::verb(Verb::Update).of::<Lease>());
        let before = renewals();
        sleep(Duration::from_secs(2)).await;
        assert!(
            (50..=52).contains(&(renewals() - before)),
            "one write for each replica, and one for the lock"
        );
        Ok(())
    })
    .await
}

#[tokio::test]
async fn the_shards_of_a_leader_that_crashes_move_soon_and_the_others_never_stop() -> operator_testing::Result
{
    calmly(1, async |cluster: &Cluster| {
        let notes = Notes::default();
        add_widgets(cluster, 6).await?;
        for _ in 0..3 {
            cluster.run(operator::<Keeper>(&notes, 6)).await?;
        }
        cluster.settle().await?;
        let began = Instant::now();
        cluster.leader().await?.crash().await;
        cluster.settle().await?;
        assert!(
            (LEASE - Duration::from_secs(2)..LEASE.mul_f64(1.5)).contains(&began.elapsed()),
            "{:?}",
            began.elapsed()
        );
        assert_eq!((count(&notes, "init"), cluster.list::<Lease>().await?.len()), (6 + 2, 3));
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_group_that_empties_while_its_holder_is_dead_still_runs() -> operator_testing::Result {
    for successors_count in [4, 3, 1] {
        calmly(1, async |cluster: &Cluster| {
            let notes = Notes::default();
            let holder = cluster.run(operator::<Keeper>(&notes, 4)).await?;
            add_widgets(cluster, 2).await?;
            cluster.settle().await?;
            holder.crash().await;
            cluster.delete::<Widget>("w1").await?;
            cluster.run(operator::<Keeper>(&notes, successors_count)).await?;
            cluster.settle().await?;
            assert_eq!([count(&notes, "0 members in v1"), count(&notes, "0 members")], [1, 1]);
            Ok(())
        })
        .await?;
    }
    Ok(())
}

/// Each run takes a second, and notes its beginning and its end.
#[derive(Controller)]
#[controller(sharded)]
struct Slow(StatusWriter<Widget>, Given<Notes>);

#[hooks]
impl Slow {
    #[reconcile(concurrency = 3)]
    async fn work(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        self.1.lock().push("begin".into());
        sleep(Duration::from_secs(1)).await;
        self.1.lock().push("end".into());
        Ok(self.0.set(cx, widget, WidgetStatus::seen("yes")).await?)
    }
}

#[tokio::test]
async fn a_hooks_concurrency_holds_for_all_the_shards_of_a_replica_together() -> operator_testing::Result {
    calmly(1, async |cluster: &Cluster| {
        let notes = Notes::default();
        add_widgets(cluster, 30).await?;
        cluster.run(operator::<Slow>(&notes, 8)).await?;
        cluster.settle().await?;
        let running = |running: &mut i32, note: &String| {
            *running += if note == "begin" { 1 } else { -1 };
            Some(*running)
        };
        let most = notes.lock().iter().scan(0, running).max();
        assert_eq!((most, count(&notes, "end")), (Some(3), 30));
        Ok(())
    })
    .await
}

/// A Widget with a shelf reads the child of the Widget that the shelf names. Every other Widget has a child.
#[derive(Controller)]
#[controller(sharded)]
struct Nosy(Owned<ConfigMap>, StatusWriter<Widget>);

#[hooks]
impl Nosy {
    #[reconcile(changes = [spec])]
    async fn peek(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        let Some(other) = widget.spec.shelves.first() else {
            return Ok(self.0.apply(cx, widget, page(&widget.name_any())).await.map(drop)?);
        };
        let has_child = self.0.get(cx, Key::beside(widget, other))?.is_some();
        Ok(self.1.set(cx, widget, WidgetStatus::seen(has_child.to_string())).await?)
    }
}

#[tokio::test]
async fn a_child_of_another_shard_is_never_taken_for_absent() -> operator_testing::Result {
    calmly(2, async |cluster: &Cluster| {
        add_widgets(cluster, 8).await?;
        cluster.run(operator::<Nosy>(&Notes::default(), 2)).await?;
        cluster.settle().await?;
        let logs = || String::from_iter(cluster.replicas().iter().map(|replica| replica.log()));
        assert!(!logs().contains("of all shards in memory"));
        for number in 0..8 {
            cluster.apply(&Widget::with("reader", "").on(&[&format!("w{number}")])).await?;
            cluster.settle().await?;
            assert_eq!(cluster.get::<Widget>("reader").await?.seen(), Some("true"));
        }
        assert_eq!(cluster.count(Requests::writes().of::<Widget>()), 1);
        assert_eq!(logs().matches("keeping the configmaps of all shards in memory").count(), 1);
        Ok(())
    })
    .await
}

/// Each Widget with a shelf keeps a child for the Widget that the shelf names, whose name is its own value.
#[derive(Controller)]
#[controller(sharded)]
struct Proxy(Owned<ConfigMap>, Cache<Widget>);

#[hooks]
impl Proxy {
    #[reconcile]
    async fn keep(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        for name in &widget.spec.shelves {
            let owner = self.1.get(cx, Key::beside(widget, name))?.ok_or("it is missing")?;
            self.0.apply_only(cx, &owner, [page(&format!("{name}-{}", widget.spec.value))]).await?;
        }
        Ok(())
    }
}

#[tokio::test]
async fn the_children_of_an_owner_in_another_shard_are_pruned_too() -> operator_testing::Result {
    calmly(2, async |cluster: &Cluster| {
        add_widgets(cluster, 6).await?;
        for value in ["old", "new"] {
            cluster.apply(&Widget::with("proxy", value).on(&["w0", "w1", "w2", "w3", "w4", "w5"])).await?;
            let replicas = cluster.run(operator::<Proxy>(&Notes::default(), 2)).await?;
            cluster.settle().await?;
            let names = Vec::from_iter(cluster.list::<ConfigMap>().await?.iter().map(|page| page.name_any()));
            assert_eq!(names, Vec::from_iter((0..6).map(|number| format!("w{number}-{value}"))));
            replicas.stop().await?;
        }
        cluster.run(operator::<Proxy>(&Notes::default(), 2)).await.map(drop)
    })
    .await
}

/// A Widget waits for a topic until some Widget has had the value `go`.
#[derive(Controller)]
#[controller(sharded)]
struct Waiter(StatusWriter<Widget>, Given<Notes>);

#[hooks]
impl Waiter {
    #[reconcile]
    async fn wait(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        if widget.spec.value == "go" {
            self.1.lock().push("go".into());
            cx.notify_all("go");
        } else if self.1.lock().is_empty() {
            cx.wait_for("go");
            return Ok(());
        }
        Ok(self.0.set(cx, widget, WidgetStatus::seen("gone")).await?)
    }
}

#[tokio::test]
async fn a_key_does_not_wait_for_ever_for_a_topic_that_another_replica_notifies() -> operator_testing::Result
{
    calmly(2, async |cluster: &Cluster| {
        add_widgets(cluster, 6).await?;
        cluster.run(operator::<Waiter>(&Notes::default(), 2)).await?;
        cluster.settle().await?;
        cluster.apply(&Widget::with("starter", "go")).await?;
        for number in 0..6 {
            cluster.wait_for(&format!("w{number}"), |widget: &Widget| widget.seen().is_some()).await?;
        }
        Ok(())
    })
    .await
}

/// `Slow` under the same name, in a release that does not shard it.
#[derive(Controller)]
#[controller(name = "slow")]
struct Whole(Given<Notes>);

#[hooks]
impl Whole {
    #[while_leading]
    async fn announce(&self, _: &Cx) -> Result<()> {
        self.0.lock().push("whole".into());
        Ok(())
    }
}

#[tokio::test]
async fn a_release_that_stops_sharding_a_controller_waits_for_its_shards() -> operator_testing::Result {
    calmly(1, async |cluster: &Cluster| {
        let notes = Notes::default();
        let release = |add: fn(Operator) -> Operator| {
            let make = operator::<Waiter>(&notes, 4);
            move || add(make())
        };
        notes.lock().push("go".into());
        let old_leader = cluster.run(release(Operator::controller::<Slow>)).await?;
        cluster.settle().await?;
        let old_member = cluster.run(release(Operator::controller::<Slow>)).await?;
        let new = cluster.run(release(Operator::controller::<Whole>)).await?;
        sleep(LEASE).await;
        assert_eq!((old_member.shards().await.len(), new.shards().await.len()), (2, 0));
        // Only the new replica can take the lock, while the old one is in the middle of its runs.
        let _blind = cluster.inject(
            Requests::verb(Verb::Update).named("test").by(&old_member),
            operator_testing::Fault::Refuse(500),
        );
        add_widgets(cluster, 12).await?;
        old_leader.stop().await?;
        sleep(LEASE).await;
        let notes = notes.lock().clone();
        let whole = notes.iter().position(|note| note == "whole").unwrap();
        assert_eq!((notes.len() - whole, new.shards().await.len()), (1, 4), "{notes:?}");
        let tally = BTreeMap::from_iter(
            ["begin", "end"].map(|what| (what, notes.iter().filter(|note| *note == what).count())),
        );
        assert_eq!(tally["begin"], tally["end"]);
        old_member.stop().await
    })
    .await
}

/// A Widget with the shelf `set` has a set, and every Widget gets a status.
#[derive(Controller)]
#[controller(sharded)]
struct Installer(#[handle(kinds = ["configmaps"])] OwnedSet, StatusWriter<Widget>);

#[hooks]
impl Installer {
    #[reconcile]
    async fn install(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        if widget.spec.shelves == ["set"] {
            let page = "{apiVersion: v1, kind: ConfigMap, metadata: {name: page}}";
            self.0.apply_only(cx, widget, Manifests::new().yaml("the page", page)).await?;
        }
        Ok(self.1.set(cx, widget, WidgetStatus::seen(&widget.spec.value)).await?)
    }
}

#[tokio::test]
async fn a_set_whose_kind_cannot_be_listed_holds_up_no_shard_that_arrives() -> operator_testing::Result {
    calmly(1, async |cluster: &Cluster| {
        cluster.apply(&Widget::with("w0", "old").on(&["set"])).await?;
        let mut replicas = Vec::new();
        for _ in 0..2 {
            replicas.push(cluster.run(operator::<Installer>(&Notes::default(), 2)).await?);
        }
        cluster.settle().await?;
        let lists = || Requests::verb(Verb::List).of::<ConfigMap>();
        let has_set =
            |replica: &Replica| cluster.open_watches(Requests::all().of::<ConfigMap>().by(replica)) > 0;
        let other = replicas.iter().find(|replica| !has_set(replica)).unwrap();
        let refusal = cluster.inject(lists(), operator_testing::Fault::Refuse(500));
        other.crash().await;
        sleep(LEASE * 2).await;
        for name in (1..20).map(|number| format!("w{number}")) {
            cluster.apply(&Widget::with(&name, "new")).await?;
            cluster.wait_for(&name, |widget: &Widget| widget.seen().is_some()).await?;
        }
        cluster.apply(&Widget::with("w0", "new").on(&["set"])).await?;
        sleep(LEASE).await;
        assert_eq!(
            cluster.get::<Widget>("w0").await?.seen(),
            Some("old"),
            "a set has used an outdated cache"
        );
        drop(refusal);
        cluster.wait_for("w0", |widget: &Widget| widget.seen() == Some("new")).await.map(drop)
    })
    .await
}
