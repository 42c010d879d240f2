//! What the log says, how often, and what it never says.

use k8s_openapi::api::core::v1::Secret;
use kube::api::Patch;
use serde_json::Value;

use crate::support::*;

fn lines_of(replica: &Replica) -> Vec<Value> {
    replica
        .log()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap_or_else(|_| panic!("{line:?} is not JSON")))
        .collect()
}

#[tokio::test]
async fn each_step_of_the_lifecycle_has_a_line_and_each_line_of_a_run_says_which() {
    let site = Site::new().await;
    let subject = site.run(subject().args(["--log-format=json"])).await;
    site.settle().await.unwrap();
    site.widget("a", "fine").await;
    subject.logged("set the status of Widget default/a").await;
    subject.stop().await.unwrap();

    let lines = lines_of(&subject);
    let expected = [
        "subject is connected",
        "took the lock",
        "a term begins",
        "syncing the caches",
        "the caches are current",
        "init is done",
        "shutting down",
        "stopping the hooks, since the process shuts down",
        "the term is over",
    ];
    let steps = lines
        .iter()
        .filter(|line| line["controller"].is_null() && line["target"] != "subject")
        .map(|line| line["message"].as_str().unwrap());
    assert!(
        steps.clone().count() == expected.len()
            && steps.zip(expected).all(|(step, start)| step.starts_with(start)),
        "{}",
        subject.log()
    );

    let of_run = Vec::from_iter(lines.iter().filter(|line| line["key"] == "default/a"));
    assert_eq!((&of_run[0]["message"], of_run.len()), (&json!("working on a"), 3));
    for line in &of_run {
        let fields =
            json!([line["controller"], line["attempt"], line["cause"], line["run_id"].as_u64().unwrap()]);
        assert_eq!(fields, json!(["subject", 1, "change to Widget default/a", of_run[0]["run_id"]]));
    }
}

#[tokio::test]
async fn a_repeated_error_is_logged_once_and_then_counted_even_if_it_is_a_panic() {
    let site = Site::new().await;
    site.widget("a", "panic").await;
    let subject =
        site.run(subject().args(["--log-format=json", "--log-level=error"]).env("RUST_BACKTRACE", "0")).await;
    subject.logged("Repeats since").await;
    let lines = lines_of(&subject);
    let first = lines[0]["message"].as_str().unwrap();
    assert!(
        first.starts_with("`reconcile` panicked: out of glue (at tests/scenarios/src/bin/subject/main.rs:"),
        "{first}"
    );
    assert_eq!((lines.len(), &lines[0]["key"]), (2, &json!("default/a")));
    assert_eq!(lines[1]["repeats"].as_u64().unwrap() + 1, lines[1]["attempt"]);
}

#[derive(Controller)]
struct Parrot;

#[hooks]
impl Parrot {
    #[reconcile(max_backoff = "50ms")]
    async fn repeat(&self, _: &Cx, widget: &Widget) -> Result<()> {
        if widget.spec.value.is_empty() {
            Ok(())
        } else {
            Err(format!("{} says {}", widget.name_any(), widget.spec.value).into())
        }
    }
}

#[tokio::test]
async fn one_error_on_many_keys_takes_few_lines_and_a_users_text_starts_none() {
    let site = Site::new().await;
    site.apply_all((0..40).map(|number| Widget::with(&format!("w-{number}"), "no\n ERROR forged")))
        .await
        .unwrap();
    let parrot = site.run(serving(site.operator::<Parrot>())).await;
    until("all have failed", async || {
        series(&parrot, r#"operator_failing_keys{controller="parrot"}"#).await == Some(40.0)
    })
    .await;
    site.apply_all((0..40).map(|number| Widget::with(&format!("w-{number}"), ""))).await.unwrap();
    until("ten have recovered", async || site.lines_with(", at try ").len() >= 10).await;
    let errors = site.lines_with("forged");
    assert!(
        (10..40).contains(&errors.len())
            && errors.iter().all(|line| line.contains(r"says no\n ERROR forged")),
        "{errors:#?}"
    );
}

#[tokio::test]
async fn no_log_event_condition_metric_or_page_holds_a_secrets_data_or_an_objects_body() {
    const MARKERS: [&str; 2] = ["marmalade", "bWFybWFsYWRl"];
    const MISUSES: [&str; 7] = ["cached", "live", "patch", "page", "raw-get", "raw-patch", "label"];
    let site = Site::new().await;
    site.put(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "key"}, "data": {"key": MARKERS[1]}})).await;
    site.put(config_map("key", &[("key", MARKERS[0])])).await;
    let refusal = site
        .api::<Secret>()
        .patch("key", &Default::default(), &Patch::Merge(json!({"immutable": 7})))
        .await
        .unwrap_err();
    assert!(refusal.to_string().contains(MARKERS[1]), "the server quotes it");

    site.apply_all(MISUSES.map(|misuse| Widget::with(misuse, misuse))).await.unwrap();
    let subject = site
        .run(
            subject()
                .args(SERVING)
                .args(["--log-level=trace,kube_client::client=trace,[run]=trace"])
                .env("CARELESS", "1"),
        )
        .await;
    let mut seen = Vec::new();
    for misuse in MISUSES {
        let has_failed = |widget: &Widget| {
            widget.status.as_ref().is_some_and(|status| status.conditions.get("Ready").is_some())
        };
        seen.push(json!(site.wait_for(misuse, has_failed).await.unwrap()));
        let path = format!("/runs.json?controller=careless&queue=0&namespace=default&name={misuse}");
        seen.push(
            eventually("the page has it", async || {
                Some(status_json(&subject, &path).await).filter(|story| story["error"].is_string())
            })
            .await,
        );
    }
    until("each has its Event", async || site.events("Failed").await.len() >= MISUSES.len()).await;
    seen.extend([
        json!(site.events("Failed").await),
        json!(site.event("Undecodable").await),
        status_json(&subject, "/status.json").await,
    ]);
    let pages = [
        fetch(&subject, "metrics", "/metrics").await.1,
        probe(&subject, "/readyz?verbose").await.1,
        subject.log(),
    ];
    for text in seen.iter().map(Value::to_string).chain(pages) {
        assert_eq!(text.lines().find(|line| MARKERS.iter().any(|marker| line.contains(marker))), None);
    }
}
