//! The conversion webhook, tested on a kind with three API versions.

use kube::CustomResourceExt;
use operator_testing::{check_conversions, check_round_trip};

use crate::support::{tls::*, *};

macro_rules! version {
    ($module:ident, $name:literal, { $($field:ident: $type:ty),* }) => {
        mod $module {
            #[derive(kube::CustomResource, Clone, Debug, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
            #[kube(group = "test.example.com", version = $name, kind = "Timer", namespaced)]
            pub struct Spec { $(pub $field: $type),* }
        }
    };
}

version!(v1, "v1", {text: String});
version!(v2, "v2", {seconds: u32, note: Option<String>});
version!(v3, "v3", {millis: u64});

const NOTE: &str = "example.com/note";

/// The conversions between `v1` and `v2` pass the metadata on, and keep the note in an annotation because `v1` has no
/// field for it.
impl TryFrom<v1::Timer> for v2::Timer {
    type Error = String;

    fn try_from(mut old: v1::Timer) -> Result<Self, String> {
        assert_ne!(old.spec.text, "panic");
        let seconds = old
            .spec
            .text
            .strip_suffix('s')
            .and_then(|number| number.parse().ok())
            .ok_or("write a time as in 5s")?;
        Ok(Self {
            spec: v2::Spec { seconds, note: old.annotations_mut().remove(NOTE) },
            metadata: old.metadata,
        })
    }
}

impl From<v2::Timer> for v1::Timer {
    fn from(mut new: v2::Timer) -> Self {
        let note = new.spec.note.take().map(|note| (NOTE.to_owned(), note));
        new.annotations_mut().extend(note);
        Self { metadata: new.metadata, spec: v1::Spec { text: format!("{}s", new.spec.seconds) } }
    }
}

/// The conversions between `v2` and `v3` build new objects without the metadata, and lose the note.
impl From<v3::Timer> for v2::Timer {
    fn from(new: v3::Timer) -> Self {
        Self::new("", v2::Spec { seconds: (new.spec.millis / 1000) as u32, note: None })
    }
}

impl From<v2::Timer> for v3::Timer {
    fn from(old: v2::Timer) -> Self {
        Self::new("", v3::Spec { millis: u64::from(old.spec.seconds) * 1000 })
    }
}

fn converting(operator: Operator) -> Operator {
    operator.crd_version::<v1::Timer, v2::Timer>().crd_version::<v3::Timer, v2::Timer>()
}

fn old(name: &str, text: &str) -> v1::Timer {
    v1::Timer::new(name, v1::Spec { text: text.into() })
}

#[tokio::test]
async fn each_version_reads_as_each_other_and_keeps_its_metadata() {
    let site = Site::on(local()).await;
    let operator = site.run(serving(converting(Operator::new("test")))).await;
    let mut first = old("a", "5s");
    first.annotations_mut().extend([(NOTE.into(), "hello".into()), ("other".into(), "kept".into())]);
    first.labels_mut().insert("tier".into(), "gold".into());
    first.finalizers_mut().push("example.com/hold".into());
    site.put(&first).await;

    let (as_old, stored, newest) = (
        site.get::<v1::Timer>("a").await.unwrap(),
        site.get::<v2::Timer>("a").await.unwrap(),
        site.get::<v3::Timer>("a").await.unwrap(),
    );
    assert_eq!(
        (as_old.annotations(), as_old.labels(), as_old.finalizers()),
        (first.annotations(), first.labels(), first.finalizers())
    );
    assert_eq!(
        (json!(stored.spec), json!(stored.annotations())),
        (json!({"seconds": 5, "note": "hello"}), json!({"other": "kept"}))
    );
    assert_eq!((newest.spec.millis, &newest.metadata), (5000, &stored.metadata));

    // Applying at a second version makes the API server ask to convert an object with no `spec`, which none of the Rust
    // types here can decode.
    site.put(old("moved", "1s")).await;
    assert_eq!(site.put(v3::Timer::new("moved", v3::Spec { millis: 2000 })).await["spec"]["millis"], 2000);
    // When a second field manager owns part of `spec`, the object to convert keeps `spec` and lacks only the required
    // field.
    let mut shared = v2::Timer::new("moved", v2::Spec { seconds: 3, note: None });
    site.put(&shared).await;
    let noted = kube::api::Patch::Merge(json!({"spec": {"note": "theirs"}}));
    site.api::<v2::Timer>().patch("moved", &Default::default(), &noted).await.unwrap();
    site.put(old("moved", "4s")).await;
    shared = site.get("moved").await.unwrap();
    assert_eq!(json!(shared.spec), json!({"seconds": 4, "note": "theirs"}));

    let refusal = async |text| site.apply(&old("b", text)).await.unwrap_err().to_string();
    assert!(refusal("soon").await.contains(
        "Timer default/b from test.example.com/v1 to test.example.com/v2 failed: write a time as in 5s"
    ));
    assert!(refusal("panic").await.contains("panicked"));
    assert!(series(&operator, "controller_runtime_conversion_webhook_panics_total").await > Some(0.0));

    // The API server sends one object in each ConversionReview, however many are listed, so the webhook's limit on the
    // request size is enough.
    let reviews = async || {
        series(&operator, r#"controller_runtime_webhook_requests_total{code="200",webhook="/convert"}"#)
            .await
            .unwrap()
    };
    site.apply_all(
        (0..20).map(|number| v2::Timer::new(&format!("t{number}"), v2::Spec { seconds: 1, note: None })),
    )
    .await
    .unwrap();
    let listed = async || {
        site.api::<v3::Timer>().list(&kube::api::ListParams::default().limit(100)).await.unwrap().items.len()
    };
    assert!(listed().await == 22 && reviews().await > 22.0);

    // The CA bundle that the operator wrote must not keep the CRD from going back to a single version.
    assert_eq!(site.put(v2::Timer::crd()).await["spec"]["conversion"], json!({"strategy": "None"}));
}

#[derive(Controller)]
struct Clock(Given<Journal>);

#[hooks]
impl Clock {
    #[reconcile(gates_readiness)]
    async fn tick(&self, _: &Cx, timer: &v2::Timer) -> Result<()> {
        self.0.note(format!("{} {}", timer.name_any(), timer.spec.seconds));
        Ok(())
    }
}

#[tokio::test]
async fn a_replica_converts_before_it_has_its_caches_and_is_ready_early_only_if_it_must_be() {
    let site = Site::on(local().object(&v1::Timer::crd()).object(&old("kept", "7s"))).await;
    let operator = || serving(converting(site.operator::<Clock>()));
    site.apply_all(operator_core::inspection::describe(&operator(), "default").unwrap().crds).await.unwrap();
    let unlisted = site.inject(Requests::all().of::<v2::Timer>(), Fault::Stall);
    // Nothing listens at this address, as with a Service that has no ready Pod.
    let nowhere = format!("https://127.0.0.1:{}", operator_testing::free_port().unwrap());
    let replica = site.run(operator().webhook_url(nowhere).webhook_bind_address(([127, 0, 0, 1], 0))).await;

    let request = json!({"uid": "1", "desiredAPIVersion": "test.example.com/v3", "objects": [old("a", "1s"), old("b", "2s")]});
    let review =
        json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "ConversionReview", "request": request});
    let answer = ask(&site, &replica, "/convert", &review).await;
    assert_eq!(answer["convertedObjects"][1], json!(v3::Timer::new("b", v3::Spec { millis: 2000 })));
    let mut incomplete = review.clone();
    incomplete["request"]["objects"][0]["spec"] = json!({});
    let result = &ask(&site, &replica, "/convert", &incomplete).await["result"];
    assert!(result["status"] == "Failure" && result.to_string().contains("missing field `text`"), "{result}");
    probe_says(&replica, "/readyz", 500, "[-]caches failed").await;
    drop(unlisted);
    probe_says(&replica, "/readyz", 200, "ok").await;
    assert_eq!(site.journal.entries(""), [""; 0]);

    replica.stop().await.unwrap();
    site.run(operator()).await;
    until("the old object is reconciled", async || site.journal.entries("") == ["kept 7"]).await;
}

#[test]
fn the_round_trip_check_names_the_field_that_is_lost() {
    let lost = check_conversions::<v2::Timer, v3::Timer>().unwrap_err().to_string();
    assert!(lost.contains("from v2 to v3 and back") && lost.contains("- spec.note was \""), "{lost}");
    assert!(
        check_conversions::<v2::Timer, v1::Timer>()
            .unwrap_err()
            .to_string()
            .contains("no Timer of v1 that was made up converts (write a time")
    );
    check_round_trip::<v2::Timer, _>(&old("a", "5s")).unwrap();
    assert!(
        check_round_trip::<v2::Timer, _>(&old("a", "05s"))
            .unwrap_err()
            .to_string()
            .contains(r#"spec.text was "05s", and is "5s""#)
    );
}

macro_rules! archive {
    ($module:ident, $name:literal, $schedule:ty) => {
        mod $module {
            #[derive(kube::CustomResource, Clone, Debug, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
            #[kube(group = "test.example.com", version = $name, kind = "Archive", namespaced)]
            pub struct Spec {
                pub backup: Option<Backup>,
            }

            #[derive(Clone, Debug, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
            pub struct Backup {
                pub schedule: $schedule,
                pub keep: Option<u32>,
            }
        }
    };
}

archive!(strict, "v1", String);
archive!(lax, "v2", Option<String>);

impl From<strict::Archive> for lax::Archive {
    fn from(strict::Archive { metadata, spec }: strict::Archive) -> Self {
        let backup = spec
            .backup
            .map(|strict::Backup { schedule, keep }| lax::Backup { schedule: Some(schedule), keep });
        Self { metadata, spec: lax::Spec { backup } }
    }
}

impl From<lax::Archive> for strict::Archive {
    fn from(lax::Archive { metadata, spec }: lax::Archive) -> Self {
        let backup = spec.backup.map(|lax::Backup { schedule, keep }| strict::Backup {
            schedule: schedule.unwrap_or_default(),
            keep,
        });
        Self { metadata, spec: strict::Spec { backup } }
    }
}

#[tokio::test]
async fn to_drop_a_required_field_at_another_version_loses_no_other_managers_field() {
    let site = Site::on(local()).await;
    site.run(Operator::new("test").crd_version::<strict::Archive, lax::Archive>()).await;
    // Repeat the case, because the API server goes through the field managers' API versions in an arbitrary order.
    for number in 0..12 {
        let name = format!("a{number}");
        let spec = |spec| json!({"metadata": {"name": name}, "spec": spec});
        site.put(object::<strict::Archive>(spec(json!({"backup": {"schedule": "daily"}})))).await;
        let keep = spec(json!({"backup": {"keep": 7}}));
        let theirs = [object::<strict::Archive>(keep.clone()), object::<lax::Archive>(keep)];
        let apis = [site.untyped::<strict::Archive>(), site.untyped::<lax::Archive>()];
        apis[number % 2].patch(&name, &by("them"), &Patch::Apply(&theirs[number % 2])).await.unwrap();
        let stored = site.put(object::<lax::Archive>(spec(json!({})))).await;
        assert_eq!(stored["spec"]["backup"]["keep"], 7, "{stored}");
        assert!(!stored["spec"].to_string().contains("aaaa"), "{stored}");
    }
}

/// Caches Timers in two API versions, and writes a Timer in `v2` whenever a Widget is reconciled.
#[derive(Controller)]
struct Bilingual(Cache<v2::Timer>, Cache<v3::Timer>, Writer<v2::Timer>, Given<Journal>);

#[hooks]
impl Bilingual {
    #[on_init]
    async fn init(&self, cx: &Cx) -> Result<()> {
        self.3.note(format!("init {} {}", self.0.list(cx).len(), self.1.list(cx).len()));
        Ok(())
    }

    #[reconcile]
    async fn run(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        let mut timer = v2::Timer::new("a", v2::Spec { seconds: 1, note: None });
        timer.metadata.namespace = widget.namespace();
        self.2.apply(cx, timer).await?;
        self.3.note("written");
        Ok(())
    }
}

#[tokio::test]
async fn a_successors_init_sees_a_write_in_both_of_the_versions_that_it_caches() {
    let site = Site::new().await;
    let start = async || site.run(serving(converting(site.operator::<Bilingual>()))).await;
    let leader = start().await;
    site.settle().await.unwrap();
    let standby = start().await;
    probe_says(&standby, "/readyz", 200, "").await;
    let _lag = site.inject(resumed_watches_of("timers"), Fault::Stall);
    site.widget("a", "").await;
    site.journal.has("written").await;
    leader.stop().await.unwrap();
    site.journal.has_many("init", 2).await;
    assert_eq!(site.journal.entries("init"), ["init 0 0", "init 1 1"]);
}
