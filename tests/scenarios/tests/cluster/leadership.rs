//! Failover between real processes: replica `a` leads, replica `b` stands by, and something goes wrong. The old leader
//! must stop writing before its successor starts, and the successor's init must see the old leader's writes.

use std::time::{Duration, Instant};

use operator_testing::Request;

use crate::support::*;

/// No test waits as long as this lease lasts, so a hand-over with these flags cannot be due to the lease expiring.
const LONG_LEASE: [&str; 2] = ["--leader-elect-lease-duration=1h", "--leader-elect-renew-deadline=50m"];
/// Makes polling so rare that only the watch on the Lease can report a change in time.
const NO_POLLING: &str = "--leader-elect-retry-period=20m";

struct Pair {
    a: Replica,
    b: Replica,
    site: Site,
}

impl Pair {
    async fn new(flags: &[&[&str]], grace_seconds: &str) -> Self {
        let site = Site::new().await;
        let twin = subject().args(flags.concat()).env("GRACE_SECONDS", grace_seconds).env("POD_NAME", "twin");
        let a = site.run(twin.clone()).await;
        a.logged("init is done").await;
        let b = site.run(twin.clone()).await;
        b.logged("standing by").await;
        until("b is warm", async || site.count(resumed_watches_of("widgets").by(&b)) > 0).await;
        Self { a, b, site }
    }

    /// Waits until the Widget `w` is reconciled, stops `a`, and asserts that `b` takes over without a list request.
    async fn hands_over_with_no_list(&self) {
        self.site.shows("w", "1").await;
        // A standby logs any object that does not decode, so this marker shows when the standby's watch has caught up.
        let mut marker = json!(Widget::with("marker", ""));
        marker["spec"]["size"] = json!(u64::MAX >> 1);
        self.site.put(marker).await;
        self.b.logged("default/marker does not decode").await;
        let lists = self.site.count(Requests::verb(Verb::List).by(&self.b));
        self.a.signal(Signal::Terminate);
        self.b.logged("init sees 1 served").await;
        assert_eq!(self.site.count(Requests::verb(Verb::List).by(&self.b)), lists);
    }
}

/// Returns the timestamp of the first log line that contains `text`. These timestamps sort chronologically as strings.
fn time_of(process: &Process, text: &str) -> String {
    process.log().lines().find(|line| line.contains(text)).unwrap().split(' ').next().unwrap().to_owned()
}

fn tokens(process: &Process) -> Vec<u64> {
    process.log().lines().filter_map(|line| line.split_once("with the token ")?.1.parse().ok()).collect()
}

fn server_timeout(request: &Request) -> Duration {
    Duration::from_millis(request.parameter("timeout").unwrap().trim_end_matches("ms").parse().unwrap())
}

/// Stalls the leader's requests that match `lost`, and asserts that the leader's last write comes before its
/// successor's first write.
async fn last_write_comes_before_the_successors_first(lost: Requests) {
    let Pair { a, b, site } = &Pair::new(&[&SHORT_LEASE, &["--scribble=page"]], "20").await;
    site.widget("w", "hang").await;
    a.logged("working on w").await;
    let cut = site.inject(lost.by(a), Fault::Stall);
    site.more(Requests::writes().by(b), 3).await;
    drop(cut);
    a.logged("standing by").await;

    let first_of_b = site.requests(Requests::writes().by(b))[0].sent_at();
    let writes = site.requests(Requests::writes().by(a));
    assert!(writes.iter().any(|write| write.status_code().is_some()));
    assert!(writes.iter().all(|write| write.answered_at().is_none_or(|at| at < first_of_b)));
    assert!(writes.iter().all(|write| server_timeout(write) < Duration::from_secs(6)));
    for dropped in ["a reconcile", "the scribbler", "the state"] {
        a.logged(&format!("dropped {dropped}")).await;
    }
    assert!(tokens(a)[0] < tokens(b)[0]);
}

#[tokio::test]
async fn a_leader_that_is_cut_off_writes_last_before_its_successor_writes_first() {
    last_write_comes_before_the_successors_first(Requests::all()).await;
}

#[tokio::test]
async fn a_leader_that_can_still_write_but_not_renew_stops_before_its_successor_starts() {
    last_write_comes_before_the_successors_first(Requests::all().to("leases")).await;
}

#[tokio::test]
async fn all_tasks_stop_as_soon_as_the_leader_sees_another_holder_whose_lock_it_leaves_alone() {
    let Pair { a, site, .. } = &Pair::new(&[&LONG_LEASE, &[NO_POLLING, "--scribble=page"]], "2").await;
    site.more(Requests::writes().by(a), 2).await;
    site.usurp("subject", "intruder").await;
    a.logged("the listener was cancelled").await;
    a.logged("ConfigMap default/page: this replica's term is over").await;
    let writes = site.count(Requests::writes().by(a));
    a.logged("dropped the scribbler").await;
    a.logged("the term is over").await;
    assert_eq!((site.count(Requests::writes().by(a)), &*site.holder("subject").await), (writes, "intruder"));
}

#[tokio::test]
async fn a_leader_renews_while_it_drains_and_releases_only_when_the_work_has_stopped() {
    let Pair { a, b, site } = &Pair::new(&[&SHORT_LEASE], "9").await;
    site.widget("stuck", "hang").await;
    site.widget("finishing", "slow").await;
    a.logged("working on finishing").await;
    a.signal(Signal::Terminate);
    assert!(a.exited().await.success());
    b.logged("working on stuck").await;
    assert!(time_of(a, "dropped the state") < time_of(b, "took the lock"));
    assert!(a.log().contains("aborting the hooks") && !a.log().contains("lost the lock"));
    assert!(b.log().contains("init sees 1 served"));
}

#[tokio::test]
async fn the_lock_is_never_released_over_a_hook_that_cannot_be_stopped() {
    let Pair { a, site, .. } = &Pair::new(&[&LONG_LEASE], "0").await;
    let holder = site.holder("subject").await;
    site.widget("w", "block").await;
    a.logged("working on w").await;
    a.signal(Signal::Terminate);
    assert_eq!(a.exited().await.code(), Some(1));
    assert_eq!(site.holder("subject").await, holder);
}

#[tokio::test]
async fn a_renewal_whose_reply_hangs_does_not_hold_up_the_release() {
    let Pair { a, b, site } = &Pair::new(&[&LONG_LEASE], "20").await;
    let hung = site.inject_once(renewals().by(a), Fault::StallReply);
    hung.struck().await;
    until("it has landed", async || site.requests(renewals().by(a)).last().unwrap().status_code().is_some())
        .await;
    a.signal(Signal::Terminate);
    b.logged("init is done").await;
    assert!(a.exited().await.success());
}

#[tokio::test]
async fn of_two_replicas_with_one_name_exactly_one_works() {
    let Pair { b, site, .. } = &Pair::new(&[&LONG_LEASE, &["--leader-elect-retry-period=100ms"]], "20").await;
    site.widget("w", "1").await;
    site.shows("w", "1").await;
    site.more(Requests::verb(Verb::Get).to("leases").by(b), 10).await;
    assert!(b.log().contains("standing by: \"twin_"));
    assert_eq!(site.count(Requests::writes().by(b)) + site.count(renewals().by(b)), 0);
}

#[tokio::test]
async fn work_stops_without_the_right_to_the_lease_and_the_same_process_inits_again_when_it_is_back() {
    let site = Site::new().await;
    let rights = |groups: &[&str]| json!([{"apiGroups": groups, "resources": ["*"], "verbs": ["*"]}]);
    let kubeconfig = site.grant(rights(&["*"])).await;
    let a = site.run(subject().args(SHORT_LEASE).env("KUBECONFIG", &kubeconfig)).await;
    a.logged("init is done").await;
    site.grant(rights(&["test.example.com", "apiextensions.k8s.io"])).await;
    a.logged("Grant that right to the operator's role").await;
    a.logged("dropped the state").await;
    site.widget("w", "1").await;
    a.logged("the term is over").await;
    assert_eq!(site.widgets.get("w").await.unwrap().seen(), None);

    site.grant(rights(&["*"])).await;
    site.shows("w", "1").await;
    assert!(matches!(tokens(&a)[..], [first, second] if first < second));
}

#[tokio::test]
async fn a_leader_that_thaws_after_its_lease_starts_no_write() {
    let Pair { a, site, .. } = &Pair::new(&[&SHORT_LEASE], "20").await;
    site.widget("begun", "slow").await;
    a.logged("working on begun").await;
    a.signal(Signal::Freeze);
    site.widget("unseen", "1").await;
    site.shows("unseen", "1").await;
    let writes = site.count(Requests::writes().by(a));
    a.signal(Signal::Thaw);
    a.logged("standing by").await;
    assert_eq!(site.count(Requests::writes().by(a)), writes);
}

/// Stalls the standby's Widget watch, stops the leader with `signal`, and asserts that the successor's init still sees
/// every status that the leader wrote.
async fn init_sees_the_last_leaders_writes(timings: &[&str], signal: Signal) {
    let Pair { a, b, site } = &Pair::new(&[timings], "20").await;
    let _lag = site.inject(Requests::verb(Verb::Watch).to("widgets").by(b), Fault::Stall);
    for name in ["x", "y", "z"] {
        site.widget(name, "1").await;
        site.shows(name, "1").await;
    }
    a.signal(signal);
    b.logged("init sees").await;
    assert!(b.log().contains("init sees 3 served"));
}

#[tokio::test]
async fn init_sees_what_the_last_leader_wrote_however_far_the_watches_lag() {
    init_sees_the_last_leaders_writes(&LONG_LEASE, Signal::Terminate).await;
}

#[tokio::test]
async fn init_sees_what_a_killed_leader_wrote_however_far_the_watches_lag() {
    init_sees_the_last_leaders_writes(&SHORT_LEASE, Signal::Kill).await;
}

#[tokio::test]
async fn the_successor_does_not_init_while_a_write_of_an_aborted_hook_is_on_its_way() {
    let Pair { a, b, site } = &Pair::new(&[&LONG_LEASE], "0").await;
    let late = site.inject(Requests::writes().by(a), Fault::DelayRequest(Duration::from_secs(3)));
    site.widget("w", "1").await;
    late.struck().await;
    a.signal(Signal::Terminate);
    b.logged("init sees").await;
    assert!(b.log().contains("init sees 1 served"));
}

#[tokio::test]
async fn a_write_with_no_reply_holds_the_lock_until_its_deadline_on_the_server() {
    let Pair { a, b, site } = &Pair::new(&[&SHORT_LEASE], "20").await;
    let lost = site.inject(Requests::writes().by(a), Fault::LoseReply);
    let before_the_write = Instant::now();
    site.widget("w", "1").await;
    lost.struck().await;
    a.signal(Signal::Terminate);
    b.logged("init sees").await;
    let deadline = before_the_write + server_timeout(&site.requests(Requests::writes().by(a))[0]);
    assert!(site.requests(renewals().by(b))[0].sent_at() >= deadline);
}

#[tokio::test]
async fn a_warm_standby_takes_a_released_lock_at_once_and_lists_nothing() {
    let pair @ Pair { site, .. } = &Pair::new(&[&LONG_LEASE, &[NO_POLLING]], "20").await;
    site.widget("w", "1").await;
    pair.hands_over_with_no_list().await;
    assert!(site.leases.get("subject").await.unwrap().annotations().is_empty(), "the note must be erased");
}

#[tokio::test]
async fn a_reply_that_was_lost_earlier_in_the_term_does_not_cost_the_successor_a_list() {
    let pair @ Pair { a, site, .. } = &Pair::new(&[&SHORT_LEASE], "20").await;
    let _lost = site.inject_once(Requests::writes().by(a), Fault::LoseReply);
    site.widget("w", "1").await;
    pair.hands_over_with_no_list().await;
}

#[tokio::test]
async fn a_write_that_is_retried_passes_the_fence_again() {
    let Pair { a, site, .. } = &Pair::new(&[&LONG_LEASE], "20").await;
    let _busy = site.inject(Requests::writes().by(a), Fault::Refuse(429));
    site.widget("w", "1").await;
    site.more(Requests::writes().by(a), 2).await;
    site.usurp("subject", "intruder").await;
    a.logged("lost the lock").await;
    let writes = site.count(Requests::writes().by(a));
    a.logged("the term is over").await;
    assert_eq!(site.count(Requests::writes().by(a)), writes);
}

#[tokio::test]
async fn neither_blocked_workers_nor_a_hung_request_cost_the_lease_but_a_hung_join_fails_liveness() {
    let site = Site::new().await;
    let timings = ["--leader-elect-lease-duration=9s", "--leader-elect-renew-deadline=8s", SHORT_LEASE[2]];
    let a = site.run(subject().args(timings).args(SERVING).env("TOKIO_WORKER_THREADS", "1")).await;
    site.widget("w", "block").await;
    a.logged("working on w").await;
    let hung = site.inject_once(renewals(), Fault::Stall);
    hung.struck().await;
    site.more(renewals(), RENEWALS_IN_A_LEASE).await;
    assert!(!a.log().contains("lost the lock"));

    assert_eq!(probe(&a, "/healthz").await.0, 200);
    site.usurp("subject", "").await;
    until("liveness fails", async || probe(&a, "/healthz").await.0 == 500).await;
    assert_eq!((&*site.holder("subject").await, tokens(&a).len()), ("", 1));
}
