//! `/healthz`, `/readyz`, and the limits of the operator's HTTP servers.

use std::{sync::Arc, time::Duration};

use tokio::{io::AsyncReadExt, net::TcpStream};

use crate::support::*;

#[tokio::test]
async fn a_standby_is_ready_once_its_caches_are_and_an_outage_fails_no_probe() {
    let site = Site::new().await;
    let leader = site.run(subject().args(SERVING)).await;
    probe_says(&leader, "/readyz", 200, "ok").await;
    let slow_list = site.inject(Requests::all().of::<Widget>(), Fault::Stall);
    let standby = site.run(subject().args(SERVING)).await;
    probe_says(&standby, "/readyz", 500, "[-]caches failed: widgets.test.example.com is not listed yet")
        .await;
    drop(slow_list);
    probe_says(&standby, "/readyz", 200, "ok").await;
    let verbose =
        "[+]role ok\n[+]caches ok\n[+]rights ok\n[+]first-pass ok\n[+]webhooks ok\nreadyz check passed\n";
    assert_eq!(probe(&standby, "/readyz?verbose").await, (200, verbose.into()));

    let _outage = site.inject(Requests::all(), Fault::Refuse(503));
    site.expire_watches(Requests::all());
    for replica in [&leader, &standby] {
        replica.logged("cannot list widgets").await;
        assert_eq!([probe(replica, "/healthz").await.0, probe(replica, "/readyz").await.0], [200; 2]);
    }
}

#[tokio::test]
async fn all_missing_rights_come_in_one_message_and_fail_readiness_before_any_is_used() {
    let site = Site::new().await;
    let everything = json!([{"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}]);
    let reading = json!([
        {"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list", "watch"]},
        {"apiGroups": ["*"], "resources": ["leases", "events"], "verbs": ["*"]},
    ]);
    let subject =
        site.run(subject().args(SERVING).env("KUBECONFIG", site.grant(reading.clone()).await)).await;
    let both = "lacks these rights: create, patch, delete on configmaps, in the whole cluster; \
        patch on widgets.test.example.com/status, in the whole cluster. Grant the roles that `subject rbac --namespace default` prints";
    subject.logged(both).await;
    probe_says(&subject, "/readyz", 500, "it lacks patch on widgets.test.example.com/status").await;
    probe_says(&subject, "/readyz?exclude=rights", 200, "ok").await;
    assert_eq!(
        (probe(&subject, "/healthz").await.0, series(&subject, "operator_missing_rights").await),
        (200, Some(2.0))
    );

    site.grant(everything).await;
    probe_says(&subject, "/readyz", 200, "ok").await;
    assert_eq!(subject.log().matches(both).count(), 1);

    // The operator notices a revoked right only when one of its requests is refused.
    site.grant(reading).await;
    let mut round = 0;
    until("it is unready again", async || {
        round += 1;
        site.widget("a", &round.to_string()).await;
        probe(&subject, "/readyz/rights").await.0 == 500
    })
    .await;
}

#[derive(Controller)]
#[controller(every_replica)]
struct Proxy(Given<Journal>);

#[hooks]
impl Proxy {
    #[reconcile_all(gates_readiness)]
    async fn load(&self, _: &Cx, widgets: &Group<Widget>) -> Result<()> {
        if self.0.pass(format!("load {}", widgets.len())).await == 1 {
            return Err("the first try fails".into());
        }
        self.0.pass("reload").await;
        Ok(())
    }
}

#[derive(Controller)]
struct Publisher(Given<Journal>);

#[hooks]
impl Publisher {
    #[reconcile(gates_readiness)]
    async fn publish(&self, _: &Cx, _: &Widget) -> Result<()> {
        self.0.pass("publish").await;
        Ok(())
    }
}

#[tokio::test]
async fn readiness_can_wait_until_the_first_run_has_succeeded() {
    let site = Site::new().await;
    site.widget("a", "").await;
    ["reload", "publish"].into_iter().for_each(|gate| site.journal.close(gate));
    let operator = || serving(site.operator::<Proxy>().controller::<Publisher>());
    let leader = site.run(operator()).await;
    site.journal.has("reload").await;
    probe_says(&leader, "/readyz", 500, "proxy has 1 keys that have yet to succeed; publisher has 1 keys")
        .await;
    site.journal.open("reload");
    let standby = site.run(operator()).await;
    probe_says(&standby, "/readyz", 200, "ok").await;
    assert_eq!(probe(&leader, "/readyz").await.0, 500);
    site.journal.open("publish");
    probe_says(&leader, "/readyz", 200, "ok").await;

    site.journal.close("load 2");
    site.widget("b", "").await;
    site.journal.has("load 2").await;
    assert_eq!(probe(&leader, "/readyz").await.0, 200);
}

#[derive(Controller)]
struct Migrator(Given<Journal>);

#[hooks]
impl Migrator {
    #[on_elected]
    async fn migrate(&self, _: &LiveCx) -> Result<()> {
        self.0.pass("migrate").await;
        Ok(())
    }

    #[on_init]
    async fn init(&self, _: &Cx) -> Result<u8> {
        self.0.pass("init").await;
        Ok(0)
    }

    #[reconcile(gates_readiness)]
    async fn spoil(&self, _: &Cx, widget: &Widget, _: &mut u8) -> Result<()> {
        assert_ne!(widget.spec.value, "panic");
        Ok(())
    }
}

#[tokio::test]
async fn readiness_waits_for_the_leaders_own_caches_and_is_not_undone_by_a_second_init() {
    let site = Site::new().await;
    site.journal.close("migrate");
    let operator = site.run(serving(site.operator::<Migrator>().controller::<Proxy>())).await;
    site.journal.has("reload").await;
    assert_eq!(probe(&operator, "/readyz/role").await.0, 500);
    site.journal.open("migrate");
    probe_says(&operator, "/readyz", 200, "ok").await;

    site.journal.close("init");
    site.widget("a", "panic").await;
    site.journal.has_many("init", 2).await;
    assert_eq!(probe(&operator, "/readyz").await.0, 200);
}

/// A lock that the test holds in order to block the thread of a hook.
type Door = Arc<parking_lot::RwLock<()>>;

static GROUPING: parking_lot::RwLock<()> = parking_lot::RwLock::new(());

#[derive(Controller)]
struct Blocker(Given<Journal>, Given<Door>);

#[hooks]
impl Blocker {
    #[reconcile(timeout = "100ms")]
    async fn block(&self, _: &Cx, _: &Widget) -> Result<()> {
        self.0.note("block");
        drop(self.1.read());
        Ok(())
    }

    #[reconcile_all(group_by = |_: &Shelf| { drop(GROUPING.read()); Some(String::new()) })]
    async fn group(&self, _: &Cx, _: &Group<Shelf, String>) -> Result<()> {
        Ok(())
    }
}

#[tokio::test]
#[allow(clippy::await_holding_lock, reason = "that is how the test blocks the operator")]
async fn everything_answers_while_user_code_blocks_and_liveness_fails_once_that_is_for_good() {
    let (site, door) = (Site::new().await, Door::default());
    let operator = site
        .run(serving(site.operator::<Blocker>().given(door.clone()).grace_period(Duration::from_millis(200))))
        .await;
    probe_says(&operator, "/readyz", 200, "ok").await;

    let locked = door.write();
    site.widget("a", "").await;
    probe_says(&operator, "/healthz", 500, "blocker, Widget default/a is past its timeout").await;
    let locked_too = GROUPING.write();
    site.put(Shelf::with("top", "")).await;
    probe_says(&operator, "/healthz", 500, "[-]supervisor failed").await;
    assert_eq!(probe(&operator, "/readyz").await.0, 200);
    assert_eq!(
        series(&operator, r#"controller_runtime_active_workers{controller="blocker"}"#).await,
        Some(1.0)
    );
    assert_eq!(
        status_json(&operator, "/status.json").await["running"][0]["key"]["title"],
        "Widget default/a"
    );

    drop((locked, locked_too));
    probe_says(&operator, "/healthz", 200, "ok").await;
}

#[tokio::test]
#[allow(clippy::await_holding_lock, reason = "that is how the test blocks the check")]
async fn a_users_check_can_fail_panic_or_block_without_holding_up_the_others() {
    let (site, door) = (Site::new().await, Door::default());
    let (journal, blocking) = (site.journal.clone(), door.clone());
    let operator = serving(site.operator::<Publisher>())
        .readiness_check("database", move || {
            std::future::ready(if journal.entries("up").is_empty() { Err("no route".into()) } else { Ok(()) })
        })
        .liveness_check("wild", || async { panic!("ouch") })
        .liveness_check("slow", move || {
            drop(blocking.read());
            async { Ok(()) }
        });
    let operator = site.run(operator).await;
    probe_says(&operator, "/readyz", 500, "[-]database failed: it failed: no route").await;

    let _locked = door.write();
    probe_says(
        &operator,
        "/healthz",
        500,
        "[-]wild failed: it panicked: ouch\n[-]slow failed: it gave no answer",
    )
    .await;
    site.journal.note("up");
    probe_says(&operator, "/readyz?verbose", 200, "[+]database ok").await;
    probe_says(&operator, "/readyz?verbose&exclude=databse", 200, r#"no check "databse" to exclude"#).await;
    probe_says(&operator, "/healthz/databse", 404, "hooks, supervisor, wild, slow").await;
    assert_eq!(
        [probe(&operator, "/healthz/hooks").await.0, probe(&operator, "/healthz/database").await.0],
        [200, 404]
    );
}

#[tokio::test]
async fn the_servers_bound_requests_and_an_address_that_is_taken_is_an_error() {
    let site = Site::new().await;
    let first = site.run(subject().args(SERVING)).await;
    for (server, path) in [("health-probe", "/healthz"), ("metrics", "/metrics"), ("status", "/")] {
        let address = address_of(&first, server).await;
        let requests = [
            (format!("GET {path} HTTP/1.0\r\nCookie: {}\r\n\r\n", "a".repeat(100_000)), 431),
            (format!("GET {path} HTTP/1.0\r\nContent-Length: 1000000000\r\n\r\n"), 413),
            (format!("POST {path} HTTP/1.0\r\n\r\n"), 405),
            ("GET /nowhere HTTP/1.0\r\n\r\n".into(), 404),
            ("nonsense\r\n\r\n".into(), 400),
        ];
        for (request, code) in requests {
            assert_eq!(exchange(&address, &request).await.0, code, "{server}: {:.40}", request);
        }
        let flag = format!("--{server}-bind-address");
        let second = site.run(subject().args([&flag, &address])).await;
        assert_eq!(last_words(&second).await, format!("{address} is in use. Change {flag}"));
    }

    let (address, mut idlers) = (address_of(&first, "health-probe").await, Vec::new());
    for _ in 0..150 {
        idlers.push(TcpStream::connect(&address).await.unwrap());
    }
    assert_eq!(probe(&first, "/healthz").await.0, 200);
    let mut newest = idlers.pop().unwrap();
    until("an idle client is dropped", async || newest.read_to_end(&mut Vec::new()).await.is_ok()).await;
}
