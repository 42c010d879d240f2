//! What each reconcile does, and what it prints for the benchmark to read.

use std::{
    env,
    hint::black_box,
    sync::{
        LazyLock,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant, UNIX_EPOCH},
};

use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use crate::kinds::{Route, RouteStatus, Router};

pub const ORDERS: &str = "BENCH_ORDERS";
/// The field manager of each status.
pub const MANAGER: &str = "bench/routing";
/// The annotation that the benchmark changes. Its value only grows.
pub const SERIAL: &str = "bench.example.com/serial";

/// How many objects the set of the program `installer` has.
pub const IN_A_SET: usize = 500;

/// The Router whose existence makes each run of the program `sharded` wait for an [`OUTSIDE_CALL`].
pub const PACE: &str = "pace";
pub const OUTSIDE_CALL: Duration = Duration::from_millis(50);
/// That program prints this, the shard and the time when it has stopped working on a shard.
pub const STOPPED: &str = "stopped";

/// How many reconciles tuned kube-rs runs at once. It is the framework's default.
pub const TUNED_CONCURRENCY: u16 = 16;

pub const BUSY_RUN: Duration = Duration::from_millis(20);
pub const BUSY_NAMESPACE: &str = "team-000";

/// A measured program prints `FIRST`, `PASSED` or `STANDING_BY` at the start of a line, followed by the time.
pub const FIRST: &str = "first";
pub const PASSED: &str = "passed";
pub const STANDING_BY: &str = "standing by";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Work {
    /// Reconciles each Route, which looks its Router up in a cache.
    Routes,
    /// Like `Routes`, and spends a millisecond of CPU on each Route.
    SlowRoutes,
    /// Like `Routes`, and each run fails. Only the framework is measured with this workload.
    FailingRoutes,
    /// Like `Routes`, and also keeps each Route's status up to date.
    Statuses,
    /// Each run sleeps for [`BUSY_RUN`], and each Route in [`BUSY_NAMESPACE`] is queued again immediately. Only the
    /// framework is measured with this workload.
    BusyRoutes,
    /// Reconciles all the Routes of a Router at once.
    Groups,
    /// Keeps a cache of Pods, and reads every Pod so many times.
    Pods {
        reads: usize,
    },
    SlimPods,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Orders {
    pub work: Work,
    /// How many keys the first pass has.
    pub keys: usize,
    /// The last [`SERIAL`] value that was written before the program started.
    pub serial: u64,
    pub namespace: Option<String>,
    pub elects: bool,
    /// For kube-rs, selects the tuned version. For the framework, selects `warm_standby(false)`.
    pub is_variant: bool,
}

pub static GIVEN: LazyLock<Orders> = LazyLock::new(|| {
    let orders = env::var(ORDERS).ok().and_then(|orders| serde_json::from_str(&orders).ok());
    orders.expect("only `bench` runs this program")
});

/// Unix time, which all processes share.
pub fn now() -> Duration {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}

pub fn say(what: impl std::fmt::Display) {
    println!("{what} at {}", now().as_micros());
}

pub fn seen(serial: u64) -> String {
    format!("seen {serial}")
}

pub fn status_of(route: &Route, router: Option<&Router>) -> RouteStatus {
    let port = router.map_or(80, |router| router.spec.listen);
    let url = format!("http://{}:{port}{}", route.spec.host, route.spec.path);
    RouteStatus { accepted: router.is_some(), url, observed_generation: route.metadata.generation }
}

/// Does the work for one Route, and returns the status that the Route should have.
pub fn reconcile(route: &Route, router: Option<&Router>) -> RouteStatus {
    note_change(route);
    let began = Instant::now();
    while GIVEN.work == Work::SlowRoutes && began.elapsed() < Duration::from_millis(1) {
        std::hint::spin_loop();
    }
    black_box(status_of(route, router))
}

pub fn reconcile_group<'a>(routes: impl IntoIterator<Item = &'a Route>) {
    black_box(
        routes
            .into_iter()
            .inspect(|route| note_change(route))
            .map(|route| route.spec.host.len())
            .sum::<usize>(),
    );
    count_run();
}

/// To be called at the end of each reconcile.
pub fn count_run() {
    static RUNS: AtomicUsize = AtomicUsize::new(0);
    let runs = RUNS.fetch_add(1, Relaxed) + 1;
    for (_, what) in [(1, FIRST), (GIVEN.keys, PASSED)].iter().filter(|(at, _)| runs == *at) {
        say(what);
    }
}

pub fn read(object: &impl kube::Resource) {
    black_box(object.meta().name.as_ref().map(String::len));
}

pub fn synced(objects: usize) {
    assert_eq!(objects, GIVEN.keys);
    say(PASSED);
}

fn note_change(route: &Route) {
    static NEWEST: AtomicU64 = AtomicU64::new(0);
    let serial = route.annotations().get(SERIAL).and_then(|serial| serial.parse().ok());
    // A group's run sees all its members, so report only a serial that is newer than any seen so far. Other workloads
    // report every serial since the start, because a busy queue can handle changes out of order.
    let is_news = |serial: &u64| {
        *serial > GIVEN.serial && (NEWEST.fetch_max(*serial, Relaxed) < *serial || GIVEN.work != Work::Groups)
    };
    serial.filter(is_news).into_iter().for_each(|serial| say(seen(serial)));
}
