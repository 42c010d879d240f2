//! How a watch recovers from each kind of failure. A relist must be applied to the cache as a whole.

use std::{process::Command, time::Duration};

use operator_testing::programs::Program;

use crate::support::*;

#[derive(Controller)]
struct Tally(Given<Journal>);

#[hooks]
impl Tally {
    #[reconcile_all(debounce = "10ms")]
    async fn all(&self, _: &Cx, widgets: &Group<Widget>) -> Result<()> {
        self.0.note(format!("group of {}.", widgets.len()));
        Ok(())
    }

    #[reconcile]
    async fn one(&self, _: &Cx, widget: &Widget) -> Result<()> {
        self.0.note(format!("widget {} {}", widget.name_any(), widget.spec.value));
        Ok(())
    }

    #[on_gone]
    async fn gone(&self, _: &Cx, widget: &Gone<Widget>) -> Result<()> {
        self.0.note(format!("gone {}", widget.key().name()));
        Ok(())
    }
}

fn lists() -> Requests {
    Requests::verb(Verb::List).to("widgets")
}

async fn watch_is_open(site: &Site, replica: &Replica) {
    until("it watches", async || site.open_watches(resumed_watches_of("widgets").by(replica)) > 0).await;
}

/// Creates these Widgets, starts an operator, and waits until the operator has seen them and its watch is open.
async fn watching(site: &Site, names: &[impl AsRef<str>]) {
    site.apply_all(names.iter().map(|name| Widget::with(name.as_ref(), "1"))).await.unwrap();
    let operator = site.start::<Tally>().await;
    site.journal.has_many("widget", names.len()).await;
    site.journal.has("group").await;
    watch_is_open(site, &operator).await;
}

#[tokio::test]
async fn a_relist_reports_what_vanished_and_wakes_only_what_changed() {
    let site = Site::new().await;
    watching(&site, &["changed", "deleted", "same"]).await;
    let _cut = site.inject(watches_of("widgets"), Fault::Stall);
    site.delete("deleted").await;
    site.widget("changed", "2").await;
    site.expire_watches(Requests::all());
    for entry in ["group of 2.", "gone deleted", "widget changed 2"] {
        site.journal.has(entry).await;
    }
    assert_eq!(site.journal.entries("widget same").len(), 1);
}

#[tokio::test]
async fn no_output_is_built_from_part_of_a_list_and_each_form_of_410_leads_to_a_relist() {
    let site = Site::new().await;
    watching(&site, &Vec::from_iter((0..1200).map(|number| format!("w{number:04}")))).await;
    let cut = site.inject(watches_of("widgets"), Fault::Stall);
    site.delete("w0000").await;
    site.widget("w0001", "2").await;
    let second_page = site.inject(lists().with_parameter("continue"), Fault::Stall);
    site.expire_watches(Requests::all());
    second_page.struck().await;
    site.more(renewals(), 1).await;
    assert_eq!((site.journal.entries("group").len(), site.journal.entries("widget").len()), (1, 1200));

    let first_pages = || site.count(lists()) - site.count(lists().with_parameter("continue"));
    let _expired_token = site.inject_once(lists().with_parameter("continue"), Fault::Refuse(410));
    let _expired_version = site.inject_once(watches_of("widgets"), Fault::Refuse(410));
    drop((cut, second_page));
    until("it has listed for the stream, the token and the status", async || first_pages() == 4).await;
    site.widget("late", "1").await;
    site.journal.has("widget late").await;
    assert!(
        site.journal.entries("group").iter().all(|run| run == "group of 1200." || run == "group of 1199.")
    );
    assert_eq!(site.lines_with("WARN"), [""; 0]);
}

#[tokio::test]
async fn a_socket_that_carries_nothing_is_given_up_and_the_silence_shows_in_a_metric() {
    let site = Site::new().await;
    let in_watch = site.run(subject().args(SERVING)).await;
    watch_is_open(&site, &in_watch).await;
    let in_list = site.run(subject().args(SERVING)).await;
    watch_is_open(&site, &in_list).await;

    let _silent_list = site.inject_once(lists().by(&in_list), Fault::StallReply);
    site.expire_watches(Requests::all().by(&in_list));
    let _silent_watch = site.inject_once(watches_of("widgets").by(&in_watch), Fault::Stall);
    site.widget("a", "1").await;
    let silence = async |subject| metric(subject, "operator_watch_silence_seconds").await.unwrap();
    until("the silence shows", async || silence(&in_watch).await > 30.0 && silence(&in_list).await > 30.0)
        .await;
    for subject in [&in_list, &in_watch] {
        subject.logged("did not answer within").await;
        until("it hears again", async || silence(subject).await < 30.0).await;
    }
    site.shows("a", "1").await;
}

#[tokio::test]
async fn it_converges_after_a_restart_of_the_server_and_after_versions_go_backwards() {
    let site = Site::new().await;
    // Turn off leader election. The lock would be lost in the outage, and the next leadership term would list again
    // anyway.
    let flags = [&SERVING[..], &["--leader-elect=false"]].concat();
    let subject = site.run(subject().args(flags).env("KUBECONFIG", site.kubeconfig())).await;
    site.widget("old", "1").await;
    site.shows("old", "1").await;
    let backup = site.back_up().await.unwrap();
    let run_ahead = async || {
        for value in 2..150 {
            site.widget("old", &value.to_string()).await;
        }
        site.widget("ghost", "1").await;
        site.shows("ghost", "1").await;
    };
    run_ahead().await;
    site.restore(&backup).await.unwrap();
    site.widget("old", "restored").await;
    site.shows("old", "restored").await;
    assert_eq!(metric(&subject, "operator_cache_objects").await, Some(1.0));

    // The operator is frozen during this restore. Afterwards it finds only a broken watch stream, and a server that
    // accepts its last resource version.
    run_ahead().await;
    subject.signal(Signal::Freeze);
    site.restore(&backup).await.unwrap();
    site.widget("old", "again").await;
    subject.signal(Signal::Thaw);
    site.shows("old", "again").await;
}

#[tokio::test]
async fn a_missing_right_is_named_and_fails_readiness_until_it_is_granted() {
    let site = Site::new().await;
    let rights = |verbs: &[&str]| {
        let election = json!({"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["*"]});
        let others = json!({"apiGroups": ["", "apiextensions.k8s.io"], "resources": ["*"], "verbs": ["*"]});
        json!([election, others, {"apiGroups": ["test.example.com"], "resources": ["*"], "verbs": verbs}])
    };
    let kubeconfig = site.grant(rights(&["get", "patch"])).await;
    let subject = site.run(subject().args(SERVING).env("KUBECONFIG", &kubeconfig)).await;
    for (missing, then) in [("list", &["get", "patch", "list"][..]), ("watch", &["*"])] {
        let complaint = format!("cannot {missing} widgets.test.example.com");
        subject.logged(&complaint).await;
        until(
            "readiness says why",
            async || matches!(probe(&subject, "/readyz").await, (500, why) if why.contains(&complaint)),
        )
        .await;
        assert_eq!(probe(&subject, "/healthz").await.0, 200);
        site.grant(rights(then)).await;
    }
    until("it is ready", async || probe(&subject, "/readyz").await.0 == 200).await;
    site.widget("a", "1").await;
    site.shows("a", "1").await;
    assert_eq!(subject.log().matches("cannot list widgets").count(), 1);
}

#[tokio::test]
async fn a_failing_list_backs_off_ever_longer_and_honours_retry_after() {
    let site = Site::new().await;
    watching(&site, &["a"]).await;
    let gaps = |from: usize| {
        Vec::from_iter(
            site.requests(lists())[from..].windows(2).map(|pair| pair[1].sent_at() - pair[0].sent_at()),
        )
    };
    let busy = site.inject(lists(), Fault::Refuse(429));
    site.expire_watches(Requests::all());
    site.more(lists(), 2).await;
    assert!(gaps(1)[0] >= Duration::from_secs(2));

    let broken = site.inject(lists(), Fault::Refuse(500));
    drop(busy);
    let from = site.count(lists());
    site.more(lists(), 3).await;
    assert!(gaps(from)[1] >= Duration::from_millis(800), "{:?}", gaps(from));
    drop(broken);
    site.widget("a", "2").await;
    site.journal.has("widget a 2").await;
}

/// Returns a copy of etcd that reports a later version. The API server streams lists only if etcd's version is recent
/// enough. conda-forge's 3.4.16 is too old for that check, though it supports the request that is needed.
async fn etcd_that_streams() -> String {
    let mut program =
        std::fs::read(Program::new("etcd", "etcd=3.4.16").pinned().find().await.unwrap()).unwrap();
    for at in Vec::from_iter(
        program.windows(6).enumerate().filter(|(_, text)| *text == b"3.4.16").map(|(at, _)| at),
    ) {
        program[at..at + 6].copy_from_slice(b"3.4.99");
    }
    // Let `install` write the executable. A file that this process has written may still be open in a forked child, and
    // then cannot be executed.
    let [draft, etcd] =
        ["draft", "etcd"].map(|name| format!("{}/streaming-{name}", env!("CARGO_TARGET_TMPDIR")));
    std::fs::write(&draft, program).unwrap();
    assert!(Command::new("install").args([&draft, &etcd]).status().unwrap().success());
    etcd
}

#[tokio::test]
async fn a_server_that_can_stream_lists_is_never_asked_for_pages() {
    let site = Site::on(recent().etcd(etcd_that_streams().await).crd::<Widget>()).await;
    site.apply_all(["a", "b"].map(|name| Widget::with(name, "1"))).await.unwrap();
    // The client retries this list until the API server's watch cache is ready.
    site.widgets.list(&kube::api::ListParams::default().match_any()).await.unwrap();

    site.start::<Tally>().await;
    site.journal.has("group of 2.").await;
    site.widget("c", "1").await;
    site.journal.has("group of 3.").await;
    assert_eq!(site.count(watches_of("widgets")), 1);
    let cut = site.inject(watches_of("widgets"), Fault::Stall);
    site.delete("a").await;
    site.expire_watches(Requests::all());
    drop(cut);
    site.journal.has("gone a").await;
    assert_eq!((site.count(lists()), site.journal.entries("widget").len()), (0, 3));
}
