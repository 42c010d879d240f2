//! Shards between real processes. The tests of the simulation cover the same with many more replicas and faults.

use std::collections::BTreeSet;

use operator_core::Hooks;

use crate::support::*;

const WIDGETS: usize = 24;

fn divided(shards: u32) -> Binary {
    subject().env("DIVIDED", "").args(SHORT_LEASE).args(SERVING).args([format!("--shards={shards}")])
}

async fn set_all(site: &Site, value: &str) {
    site.apply_all((0..WIDGETS).map(|number| Widget::with(&format!("w{number}"), value))).await.unwrap();
}

/// The Widgets that `replica` has reconciled with this value.
fn reconciled(replica: &Replica, value: &str) -> BTreeSet<String> {
    let (log, end) = (replica.log(), format!(" with {value}"));
    log.lines()
        .filter_map(|line| Some(line.split_once("running ")?.1.split_once(&end)?.0.to_owned()))
        .collect()
}

/// Changes every Widget, and asserts that exactly one of `replicas` reconciles each.
async fn assert_shared_by(site: &Site, replicas: &[&Replica], value: &str) {
    // A shard that moved meanwhile would run its Widgets on both replicas.
    site.settle().await.unwrap();
    set_all(site, value).await;
    site.settle().await.unwrap();
    let counts = || Vec::from_iter(replicas.iter().map(|replica| reconciled(replica, value).len()));
    until("every run is logged", async || counts().iter().sum::<usize>() >= WIDGETS).await;
    assert!(counts().iter().sum::<usize>() == WIDGETS && !counts().contains(&0), "{:?}", counts());
}

async fn metric(replica: &Replica, name: &str) -> f64 {
    let (_, text) = fetch(replica, "metrics", "/metrics").await;
    let lines = text.lines().filter(|line| line.split([' ', '{']).next() == Some(name));
    lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
}

#[tokio::test]
async fn replicas_share_the_shards_and_a_move_writes_to_no_users_object() {
    let site = Site::new().await;
    let a = site.run(divided(6)).await;
    assert_shared_by(&site, &[&a], "1").await;
    let writes = site.count(Requests::writes());
    let (b, c) = (site.run(divided(6)).await, site.run(divided(6)).await);
    site.settle().await.unwrap();
    assert_eq!(site.count(Requests::writes()), writes);
    assert_shared_by(&site, &[&a, &b, &c], "2").await;
    for replica in [&a, &b, &c] {
        assert_eq!(
            (metric(replica, "operator_shards").await, metric(replica, "operator_shards_held").await),
            (6.0, 2.0)
        );
        assert_eq!(
            metric(replica, "subject_widget").await,
            reconciled(replica, "2").len() as f64,
            "a gauge outlives its shard"
        );
        assert_eq!(fetch(replica, "health-probe", "/readyz").await.0, 200);
        let status: Value = fetch(replica, "status", "/status.json").await.1.parse().unwrap();
        assert_eq!(
            (&status["shards"]["held"], status["queues"].as_array().unwrap().len()),
            (&json!(replica.shards().await), 1)
        );
    }

    let (kept, writes) = (b.shards().await, site.count(Requests::writes()));
    a.stop().await.unwrap();
    site.settle().await.unwrap();
    let now = b.shards().await;
    assert!(now.len() == 3 && kept.iter().all(|shard| now.contains(shard)), "{kept:?} became {now:?}");
    assert_eq!((site.count(Requests::writes()), site.lines_with("is gone").len()), (writes, 0));

    for replica in [b, c] {
        replica.stop().await.unwrap();
    }
    let leases = site.list::<Lease>().await.unwrap();
    assert_eq!((leases.len(), &*site.holder("subject").await), (1, ""), "{leases:?}");
}

#[tokio::test]
async fn a_replica_that_was_frozen_in_a_run_writes_nothing_when_it_wakes() {
    let site = Site::new().await;
    let leader = site.run(divided(4)).await;
    leader.logged("took the lock").await;
    let sleeper = site.run(divided(4)).await;
    assert_shared_by(&site, &[&leader, &sleeper], "1").await;
    let (its_shards, name) = (sleeper.shards().await, reconciled(&sleeper, "1").pop_first().unwrap());
    // The run cannot finish before the freeze, however loaded the machine is.
    let stall = site.inject(Requests::writes().by(&sleeper), Fault::Refuse(503));
    site.widget(&name, "slow").await;
    sleeper.logged("with slow").await;
    sleeper.signal(Signal::Freeze);
    site.shows(&name, "slow").await;
    drop(stall);
    let writes = site.count(Requests::writes().by(&sleeper));
    sleeper.signal(Signal::Thaw);
    sleeper.logged("lost this replica's shards").await;
    site.settle().await.unwrap();
    assert_eq!(site.count(Requests::writes().by(&sleeper)), writes);
    assert_eq!(sleeper.shards().await.len(), its_shards.len(), "it has joined again");
}

/// A replica with one shard treats the lock exactly as release 0.1 does.
#[tokio::test]
async fn a_rollout_to_shards_then_to_another_count_and_back_never_has_two_replicas_on_a_key() {
    let site = Site::new().await;
    let old = site.run(divided(1)).await;
    old.logged("took the lock").await;
    let (a, b) = (site.run(divided(4)).await, site.run(divided(4)).await);
    assert_shared_by(&site, &[&old], "1").await;
    assert_eq!([&a, &b].map(|replica| reconciled(replica, "1").len()), [0, 0]);
    old.stop().await.unwrap();
    assert_shared_by(&site, &[&a, &b], "2").await;

    let (c, back) = (site.run(divided(3)).await, site.run(divided(1)).await);
    back.logged("standing by").await;
    a.stop().await.unwrap();
    site.settle().await.unwrap();
    assert_shared_by(&site, &[&b, &c], "3").await;
    assert_eq!(metric(&c, "operator_shards").await, 4.0);
    b.stop().await.unwrap();
    site.settle().await.unwrap();
    assert_shared_by(&site, &[&c], "4").await;
    assert_eq!((c.shards().await, back.log().contains("took the lock")), (vec![0, 1, 2], false));

    c.stop().await.unwrap();
    assert_eq!(site.get::<Lease>("subject").await.unwrap().annotations().get("operator-core/shards"), None);
    assert_shared_by(&site, &[&back], "5").await;
}

macro_rules! unshardable {
    ($name:ident, [$($option:tt)*], {$($hook:tt)*}) => {
        #[derive(Controller)]
        #[controller(sharded, $($option)*)]
        struct $name;

        #[hooks]
        impl $name {
            #[reconcile]
            async fn keep(&self, _: &Cx, _: &Widget) -> Result<()> {
                Ok(())
            }

            $($hook)*
        }
    };
}

unshardable!(Plain, [], {});
unshardable!(Spanning, [spans_namespaces], {});
unshardable!(Everywhere, [every_replica], {});
unshardable!(Serial, [serial_group = "all"], {});
unshardable!(Elected, [], {
    #[on_elected]
    async fn begin(&self, _: &LiveCx) -> Result<()> {
        Ok(())
    }
});
unshardable!(Leading, [], {
    #[while_leading]
    async fn lead(&self, _: &Cx) -> Result<()> {
        Ok(())
    }
});

#[test]
fn what_cannot_be_sharded_safely_is_refused_with_the_reason() {
    fn of<C: Controller + Hooks>() -> Operator {
        Operator::new("test").controller::<C>()
    }
    let migrating = operator_core::election::Lock::new("test")
        .lock_type(operator_core::election::LockType::ConfigMapsLeases);
    for (operator, reason) in [
        (of::<Spanning>(), "`spanning` cannot be sharded: its state spans namespaces"),
        (of::<Everywhere>(), "it runs on every replica"),
        (of::<Serial>(), "its `serial_group`"),
        (of::<Elected>(), "its `on_elected` would run once for each shard"),
        (of::<Leading>(), "Make it a `while_running`"),
        (of::<Plain>().shards(0), "from 1 to 1024"),
        (of::<Plain>().shards(1025), "from 1 to 1024"),
        (of::<Plain>().shards(2).leader_elect(false), "there is no election"),
        (of::<Plain>().shards(2).lock(migrating), "the lock has a ConfigMap"),
    ] {
        let problem = operator_core::inspection::describe(&operator, "default").unwrap_err();
        assert!(problem.contains(reason), "{problem}");
    }
    for (flag, reason) in [
        ("--shards=2", "no controller is sharded"),
        ("--shards=0", "from 1 to 1024"),
        ("--shards=-1", "from 1 to 1024"),
        ("--watch-namespace-selector=a in (", "is not a label selector"),
        ("--watch-namespace-selector=", "To serve every namespace, leave the flag out"),
    ] {
        let output = std::process::Command::new(SUBJECT).args([flag, "describe"]).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && said.contains(reason), "{said}");
    }
}

#[test]
fn a_program_keeps_its_own_flags_and_variables_that_have_the_same_names() {
    let describe = |variables: &[(&str, &str)], flags: &[&str]| {
        let output = std::process::Command::new(SUBJECT)
            .envs(variables.iter().copied())
            .args(flags)
            .arg("describe")
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    };
    describe(&[("KEEPER", ""), ("WATCH_NAMESPACE_SELECTOR", "not a selector")], &["--shards=many"]);
    describe(&[("SHARDS", "many")], &[]);
}
