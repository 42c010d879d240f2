//! CRDs that are installed and removed while the operator runs.

use std::time::Duration;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;

use crate::support::*;

#[derive(Controller)]
struct Stocker {
    shelves: Cache<Shelf>,
    journal: Given<Journal>,
}

#[hooks]
impl Stocker {
    #[on_init]
    async fn init(&self, _: &Cx) -> Result<()> {
        self.journal.note("init");
        Ok(())
    }

    #[reconcile]
    async fn run(&self, cx: &Cx, shelf: &Shelf) -> Result<()> {
        self.journal.note(format!("shelf {} among {:?}", shelf.name_any(), self.shelves.list(cx)));
        Ok(())
    }

    #[on_gone]
    async fn gone(&self, _: &Cx, shelf: &Gone<Shelf>) -> Result<()> {
        self.journal.note(format!("gone {}", shelf.key()));
        Ok(())
    }

    #[finalize("test.example.com/empty")]
    async fn empty(&self, _: &Cx, shelf: &Shelf) -> Result<Cleanup> {
        self.journal.note(format!("finalize {}", shelf.name_any()));
        Ok(Cleanup::Done)
    }
}

#[derive(Controller)]
struct Tolerant {
    #[handle(optional)]
    shelves: Cache<Shelf>,
    journal: Given<Journal>,
}

#[hooks]
impl Tolerant {
    #[reconcile]
    async fn run(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        let (is_served, top) = (self.shelves.is_served(cx), self.shelves.get(cx, "top")?);
        self.journal.note(format!("widget {} served={is_served} top={}", widget.name_any(), top.is_some()));
        Ok(())
    }
}

const SHELVES: &str = "shelves.test.example.com";
const WAITING: &str = "waiting for shelves.test.example.com";

async fn without_shelves() -> Site {
    Site::on(local().crd::<Widget>()).await
}

async fn install(site: &Site, shelf: &str) {
    site.put(Shelf::crd()).await;
    until("a Shelf can be made", async || site.apply(&Shelf::with(shelf, "")).await.is_ok()).await;
}

async fn uninstall(site: &Site) {
    let crds = Api::<CustomResourceDefinition>::all(site.client());
    crds.delete(SHELVES, &Default::default()).await.unwrap();
    until("the CRD is gone", async || crds.get_opt(SHELVES).await.unwrap().is_none()).await;
}

fn requests_for_shelves(site: &Site) -> usize {
    site.count(Requests::all().to("shelves"))
}

#[tokio::test]
async fn a_missing_crd_costs_one_message_no_request_and_not_the_lock() {
    let site = without_shelves().await;
    site.run(site.operator::<Stocker>().controller::<Tolerant>().init_deadline(Duration::from_secs(1))).await;
    site.widget("a", "").await;
    site.journal.has("widget a").await;
    site.more(renewals(), 2).await;
    assert_eq!((site.lines_with("WARN").len(), site.lines_with(WAITING).len()), (1, 1));
    assert_eq!(requests_for_shelves(&site), 0);

    install(&site, "top").await;
    site.journal.has("shelf top").await;
    assert_eq!(site.lines_with("the term is over"), [""; 0]);
    let of_crds = site.requests(Requests::all().to("customresourcedefinitions"));
    assert!(
        of_crds
            .iter()
            .all(|request| request.parameter("fieldSelector").unwrap().ends_with("s.test.example.com"))
    );
}

#[tokio::test]
async fn a_crd_that_is_deleted_and_reinstalled_slowly_or_at_once_leaves_no_errors_and_no_ghosts() {
    let site = Site::new().await;
    site.run(site.operator::<Stocker>().controller::<Tolerant>()).await;
    install(&site, "first").await;
    site.journal.has("shelf first").await;

    uninstall(&site).await;
    site.logged("the controller `stocker` pauses").await;
    site.widget("a", "").await;
    site.journal.has("widget a served=false").await;
    let requests = requests_for_shelves(&site);
    site.more(renewals(), 2).await;
    assert_eq!(requests_for_shelves(&site), requests);
    install(&site, "second").await;
    site.journal.has(r#"shelf second among ["second"]"#).await;

    // Stall the watch on CRDs, so that the operator learns of the deletion and the reinstall at the same time.
    let lag = site.inject(watches_of("customresourcedefinitions"), Fault::Stall);
    uninstall(&site).await;
    install(&site, "third").await;
    drop(lag);
    site.journal.has_many("init", 3).await;
    site.journal.has(r#"shelf third among ["third"]"#).await;
    assert_eq!(site.journal.entries("finalize"), ["finalize first", "finalize second"]);
    assert_eq!((site.lines_with("ERROR"), site.journal.entries("gone third")), (vec![], vec![]));
    assert_eq!(site.count(Requests::verb(Verb::Get).to("")), 1, "only /version, and no discovery");
}

#[tokio::test]
async fn a_controller_pauses_while_its_version_is_not_served() {
    let site = Site::new().await;
    site.put(Shelf::with("top", "")).await;
    site.start::<Stocker>().await;
    site.journal.has("shelf top").await;
    let mut crd = Shelf::crd();
    crd.spec.versions.push(crd.spec.versions[0].clone());
    (crd.spec.versions[1].name, crd.spec.versions[1].storage, crd.spec.versions[0].served) =
        ("v2".into(), false, false);
    site.put(&crd).await;
    site.logged("which the cluster does not serve at v1").await;

    crd.spec.versions[0].served = true;
    site.put(&crd).await;
    site.journal.has_many("shelf top", 2).await;
    assert_eq!((site.journal.entries("init").len(), site.journal.entries("gone")), (2, vec![]));
}

#[tokio::test]
async fn an_optional_kind_reads_as_absent_and_its_coming_and_going_wake_the_readers() {
    let site = without_shelves().await;
    site.widget("a", "").await;
    site.start::<Tolerant>().await;
    site.journal.has("widget a served=false top=false").await;
    site.put(Shelf::crd()).await;
    site.journal.has("widget a served=true top=false").await;
    install(&site, "top").await;
    site.journal.has("widget a served=true top=true").await;
    uninstall(&site).await;
    site.journal.has_many("widget a served=false top=false", 2).await;
}

#[tokio::test]
async fn without_the_right_to_crds_discovery_is_asked_and_still_no_request_for_the_kind_fails() {
    let site = without_shelves().await;
    let _denied = site.inject(Requests::all().to("customresourcedefinitions"), Fault::Refuse(403));
    site.start::<Stocker>().await;
    site.logged(WAITING).await;
    let of_crds = site.count(Requests::all().to("customresourcedefinitions"));
    site.more(Requests::verb(Verb::Get).to(""), 6).await;
    assert_eq!(requests_for_shelves(&site), 0);
    install(&site, "first").await;
    site.journal.has("shelf first").await;

    uninstall(&site).await;
    site.logged("pauses").await;
    install(&site, "second").await;
    site.journal.has(r#"shelf second among ["second"]"#).await;
    assert_eq!(site.count(Requests::all().to("customresourcedefinitions")), of_crds);
}

#[derive(Controller)]
struct Batch;

#[hooks]
impl Batch {
    #[reconcile]
    async fn run(&self, _: &Cx, _: &k8s_openapi::api::batch::v1::Job) -> Result<()> {
        Ok(())
    }
}

#[tokio::test]
async fn a_built_in_kind_that_is_switched_off_is_tried_once_and_then_left_to_discovery() {
    let site = Site::on(local().apiserver_flag("--runtime-config=batch/v1=false")).await;
    site.start::<Batch>().await;
    site.logged("waiting for jobs.batch").await;
    site.more(Requests::verb(Verb::Get).to(""), 3).await;
    assert_eq!(site.count(Requests::all().to("jobs")), 1);
    assert_eq!(site.count(Requests::all().to("customresourcedefinitions")), 0);
}

/// As metrics-server serves it: with no UID, no version and no watch.
#[derive(kube::CustomResource, Clone, Debug, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
#[kube(group = "metrics.example.com", version = "v1", kind = "Usage")]
struct UsageSpec {
    cpu: u32,
}

#[derive(Controller)]
struct Metering(Given<Journal>);

#[hooks]
impl Metering {
    #[reconcile]
    async fn run(&self, _: &Cx, usage: &Usage) -> Result<()> {
        self.0.note(format!("cpu {}", usage.spec.cpu));
        Ok(())
    }
}

#[tokio::test]
async fn the_objects_of_an_aggregated_kind_that_has_no_versions_and_no_watch_still_update() {
    let (site, cpu) =
        (Site::on(local().crd::<Usage>()).await, std::sync::Arc::new(parking_lot::Mutex::new(1)));
    let served = cpu.clone();
    let kubeconfig = front(&site, move |request| {
        let list = json!({"metadata": {}, "items": [Usage::new("a", UsageSpec { cpu: *served.lock() })]});
        let is_watch = request.uri().query().unwrap_or_default().contains("watch=true");
        request
            .uri()
            .path()
            .ends_with("/usages")
            .then(|| if is_watch { refusal(405, "no watch") } else { (200, list) })
    });
    let kubeconfig = kube::config::Kubeconfig::read_from(kubeconfig.await).unwrap();
    let mut config = kube::Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await.unwrap();
    config.proxy_url = None;
    let changes = async {
        site.journal.has("cpu 1").await;
        *cpu.lock() = 2;
        site.journal.has("cpu 2").await;
    };
    site.operator::<Metering>().run(config, changes).await.unwrap();
    assert_eq!(site.journal.entries("cpu"), ["cpu 1", "cpu 2"]);
}
