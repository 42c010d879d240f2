//! The order in which hooks run when a replica becomes the leader, and what happens when an init hook fails.

use std::time::Duration;

use kube::CustomResourceExt;

use crate::support::*;

macro_rules! noting_controller {
    ($controller:ident, $name:literal, $kind:ty) => {
        #[derive(Controller)]
        struct $controller(Given<Journal>);

        #[hooks]
        impl $controller {
            #[on_elected]
            async fn elected(&self, _: &LiveCx) -> Result<()> {
                self.0.pass(concat!("elected ", $name)).await;
                Ok(())
            }

            #[on_init]
            async fn init(&self, _: &Cx) -> Result<()> {
                self.0.pass(concat!("init ", $name)).await;
                Ok(())
            }

            #[reconcile]
            async fn reconcile(&self, _: &Cx, object: &$kind) -> Result<()> {
                self.0.note(format!("reconcile {} {}", $name, object.spec.value));
                Ok(())
            }
        }
    };
}

noting_controller!(Zeta, "zeta", Widget);
noting_controller!(Alpha, "alpha", Shelf);

#[derive(Controller)]
struct Stumbling(Given<Journal>);

#[hooks]
impl Stumbling {
    #[on_init(timeout = "200ms", backoff = "10ms")]
    async fn init(&self, cx: &Cx) -> anyhow::Result<()> {
        self.0.note(format!("init stumbling {}", cx.attempt()));
        match cx.attempt() {
            1 => anyhow::bail!("not yet"),
            2 => panic!("on purpose"),
            3 => std::future::pending().await,
            _ => Ok(()),
        }
    }
}

#[tokio::test]
async fn no_reconcile_starts_until_every_init_hook_has_succeeded_in_order() {
    let site = Site::new().await;
    site.widget("a", "1").await;
    site.run(site.operator::<Zeta>().controller::<Stumbling>().controller::<Alpha>()).await;
    site.journal.has("reconcile").await;
    let stumbles = (1..=4).map(|attempt| format!("init stumbling {attempt}"));
    let before = ["elected zeta", "elected alpha", "init zeta"].map(String::from);
    let after = ["init alpha", "reconcile zeta 1"].map(String::from);
    assert_eq!(site.journal.entries(""), before.into_iter().chain(stumbles).chain(after).collect::<Vec<_>>());
    for failure in ["failed: not yet", "panicked: on purpose", "timed out after 200ms"] {
        site.logged(&format!("`on_init` of the controller `stumbling` {failure}")).await;
    }
}

#[derive(Controller)]
struct Migrating {
    shelves: Cache<Shelf>,
    writer: Writer<Shelf>,
    journal: Given<Journal>,
}

#[hooks]
impl Migrating {
    #[on_elected]
    async fn migrate(&self, cx: &LiveCx) -> Result<()> {
        for old in self.shelves.list_live(cx).await?.all()? {
            self.writer.create(cx, Shelf::with("copy", &old.spec.value)).await?;
        }
        Ok(())
    }

    #[on_init]
    async fn init(&self, cx: &Cx) -> Result<()> {
        self.journal.note(format!("init {:?}", self.shelves.list(cx)));
        Ok(())
    }
}

#[tokio::test]
async fn init_sees_what_on_elected_wrote() {
    let site = Site::new().await;
    site.put(Shelf::with("old", "1")).await;
    site.start::<Migrating>().await;
    site.journal.has(r#"init ["copy", "old"]"#).await;
}

#[tokio::test]
async fn a_relist_does_not_run_init_again() {
    let site = Site::new().await;
    site.widget("a", "1").await;
    site.start::<Zeta>().await;
    site.journal.has("reconcile zeta 1").await;
    until("it watches", async || site.count(resumed_watches_of("widgets")) == 1).await;
    site.expire_watches(Requests::all());
    site.widget("b", "2").await;
    site.journal.has("reconcile zeta 2").await;
    assert_eq!(site.count(Requests::verb(Verb::List).to("widgets")), 2);
    assert_eq!(
        site.journal.entries(""),
        ["elected zeta", "init zeta", "reconcile zeta 1", "reconcile zeta 2"]
    );
}

#[tokio::test]
async fn only_a_controller_that_waits_for_a_kind_is_left_out_and_it_inits_when_the_kind_arrives() {
    let site = Site::on(local().crd::<Widget>()).await;
    site.widget("a", "1").await;
    site.run(site.operator::<Alpha>().controller::<Zeta>()).await;
    site.journal.has("reconcile zeta").await;
    assert_eq!(site.journal.entries("init"), ["init zeta"]);

    site.put(Shelf::crd()).await;
    site.put(Shelf::with("top", "2")).await;
    site.journal.has("reconcile alpha 2").await;
    assert_eq!(site.journal.entries("init"), ["init zeta", "init alpha"]);
}

#[derive(Controller)]
struct Hopeless(Given<fn() -> Error>);

#[hooks]
impl Hopeless {
    #[on_init]
    async fn init(&self, _: &Cx) -> Result<()> {
        Err((self.0)())
    }
}

#[tokio::test]
async fn a_permanent_or_fatal_error_in_init_releases_the_lock_and_stops_the_operator() {
    let site = Site::new().await;
    site.widget("a", "1").await;
    for error in [(|| Error::permanent("no way")) as fn() -> Error, || Error::fatal("no way")] {
        let hopeless = site.run(site.operator::<Zeta>().controller::<Hopeless>().given(error)).await;
        assert_eq!(last_words(&hopeless).await, "`on_init` of the controller `hopeless` failed: no way");
        assert_eq!(site.holder("test").await, "");
    }
    assert_eq!(site.journal.entries("reconcile"), [""; 0]);
}

#[tokio::test]
async fn a_replica_whose_init_keeps_failing_steps_down_so_that_another_can_lead() {
    let site = Site::new().await;
    site.widget("a", "1").await;
    let error: fn() -> Error = || "the database is down".into();
    let _failing =
        site.run(site.operator::<Hopeless>().given(error).init_deadline(Duration::from_secs(1))).await;
    site.logged("the database is down. Trying again").await;
    let _healthy = site.start::<Zeta>().await;
    site.journal.has("reconcile zeta 1").await;
    site.logged("Stepping down").await;
}

#[tokio::test]
async fn a_leader_that_cannot_list_steps_down_so_that_another_can_lead() {
    let site = Site::new().await;
    site.widget("a", "1").await;
    site.journal.close("elected");
    let failing = site.run(site.operator::<Zeta>().init_deadline(Duration::from_secs(1))).await;
    let _denied = site.inject(Requests::all().to("widgets").by(&failing), Fault::Refuse(403));
    site.journal.has("elected zeta").await;
    site.journal.open("elected");
    site.start::<Zeta>().await;
    site.journal.has("reconcile zeta 1").await;
    site.logged("the caches are not current: cannot list widgets.test.example.com").await;
}
