//! The webhooks' certificate: the operator's own, and one from files.

use std::{cell::Cell, fs, os::unix::fs::symlink, path::Path, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use futures::future::join_all;
use k8s_openapi::api::{admissionregistration::v1::ValidatingWebhookConfiguration, core::v1::Secret};
use kube::api::{Patch, PostParams};

use crate::support::{tls::*, *};

#[derive(Controller)]
struct Gate;

#[hooks]
impl Gate {
    #[mutate]
    async fn stamp(&self, _: &AdmissionCx, widget: &mut Widget) -> Result<()> {
        widget.spec.value = "stamped".into();
        Ok(())
    }

    #[validate]
    async fn allow(&self, _: &AdmissionCx, _: &Widget) -> Result<()> {
        Ok(())
    }
}

async fn call(site: &Site) {
    let widget =
        site.widgets.create(&PostParams { dry_run: true, field_manager: None }, &Widget::with("a", "")).await;
    assert_eq!(widget.unwrap().spec.value, "stamped");
}

async fn published(site: &Site) -> Option<String> {
    let mut webhooks = site.get::<ValidatingWebhookConfiguration>("test").await.unwrap().webhooks?;
    String::from_utf8(webhooks.remove(0).client_config.ca_bundle?.0).ok()
}

/// Waits until the only authority is another than `old`.
async fn replacement_of(site: &Site, old: &str) -> String {
    eventually("the old authority has left the bundle", async || {
        published(site).await.filter(|bundle| !bundle.contains(old))
    })
    .await
}

#[tokio::test]
async fn replicas_that_start_together_agree_and_rotate_under_traffic_with_no_failed_request() {
    let site = Site::new().await;
    // Each finds no Secret, and tries to make one.
    let creates = Requests::verb(Verb::Patch).of::<Secret>();
    let held_back = site.inject(creates.clone(), Fault::Stall);
    let start = |_| site.run(site.operator::<Gate>().webhook_cert_lifetime(Duration::from_secs(40)));
    let (replicas, ()) = tokio::join!(join_all((0..3).map(start)), async {
        until("all three try", async || site.count(creates.clone()) >= 3).await;
        drop(held_back);
    });
    let first = stored(&site, "ca.crt").await.unwrap();
    let is_served_by_all = async |bundle: &str| {
        join_all(replicas.iter().map(|replica| connect(replica, bundle))).await.iter().all(Result::is_ok)
    };
    assert!(is_served_by_all(&first).await);

    // A certificate that was served before its authority was published would else be untrusted too briefly to see.
    let publishing = Requests::verb(Verb::Patch).of::<ValidatingWebhookConfiguration>();
    let _late = site.inject(publishing, Fault::DelayRequest(Duration::from_secs(1)));
    let calls = Cell::new(0);
    let traffic = async {
        loop {
            call(&site).await;
            // The API server keeps its connections, so these stand for one that has just started.
            assert!(is_served_by_all(&published(&site).await.unwrap()).await);
            calls.set(calls.get() + 1);
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    let rotations = async {
        let second = replacement_of(&site, &first).await;
        // To delete the Secret is to ask for another rotation.
        Cluster::delete::<Secret>(&site, CERTIFICATE).await.unwrap();
        replacement_of(&site, &second).await
    };
    let last = tokio::select! { last = rotations => last, never = traffic => never };
    call(&site).await;
    assert!(calls.get() > 0 && is_served_by_all(&last).await && connect(&replicas[0], &first).await.is_err());
    assert_eq!(site.lines_with("ERROR"), [""; 0]);
    assert_eq!(site.lines_with("PRIVATE KEY"), [""; 0]);
}

#[tokio::test]
async fn a_bundle_that_is_wiped_comes_back_and_a_restart_writes_nothing() {
    let site = Site::new().await;
    let first = site.start::<Gate>().await;
    let bundle = published(&site).await;
    let wipe = json!({"webhooks": [{"name": "allow.gate.test", "clientConfig": {"caBundle": BASE64_STANDARD.encode("wrong")}}]});
    site.api::<ValidatingWebhookConfiguration>()
        .patch("test", &Default::default(), &Patch::Strategic(wipe))
        .await
        .unwrap();
    until("the bundle is back", async || published(&site).await == bundle).await;

    first.stop().await.unwrap();
    let second = site.start::<Gate>().await;
    assert_eq!(site.count(Requests::verb(Verb::Patch).by(&second)), 0);
    connect(&second, &bundle.unwrap()).await.unwrap();
}

#[tokio::test]
async fn a_secret_of_someone_elses_is_left_alone_and_keeps_the_replica_unready() {
    let site = Site::on(local().crd::<Widget>().patience(Duration::from_secs(1))).await;
    site.put(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": CERTIFICATE}, "stringData": {"tls.crt": "theirs"}})).await;
    assert!(Cluster::run(&site, serving(site.operator::<Gate>())).await.is_err());
    let operator = &site.replicas()[0];
    probe_says(operator, "/readyz", 500, "[-]webhooks failed: the webhooks' certificate is not kept up: the Secret default/test-webhook-cert is someone else's").await;
    assert_eq!(stored(&site, "tls.crt").await.unwrap(), "theirs");

    Cluster::delete::<Secret>(&site, CERTIFICATE).await.unwrap();
    probe_says(operator, "/readyz", 200, "ok").await;
}

/// As the kubelet does: the files are links into `..data`, which is a link that is replaced.
fn mount(folder: &Path, version: &str, certificate: &str, key: &str) {
    fs::create_dir_all(folder.join(version)).unwrap();
    for (name, text) in [("tls.crt", certificate), ("tls.key", key)] {
        fs::write(folder.join(version).join(name), text).unwrap();
        let _ = symlink(Path::new("..data").join(name), folder.join(name));
    }
    symlink(version, folder.join("..next")).unwrap();
    fs::rename(folder.join("..next"), folder.join("..data")).unwrap();
}

#[tokio::test]
async fn mounted_files_are_reloaded_and_the_last_good_pair_outlasts_a_bad_one() {
    let site = Site::new().await;
    let folder = site.folder().join("mounted");
    let [(first, first_key), (second, second_key), (third, _)] = [(); 3].map(|()| {
        let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        (made.cert.pem(), made.signing_key.serialize_pem())
    });
    mount(&folder, "1", &first, &first_key);
    let operator = site.run(serving(site.operator::<Gate>().webhook_cert_dir(&folder))).await;
    call(&site).await;

    mount(&folder, "2", &second, &second_key);
    until("the new pair is served", async || connect(&operator, &second).await.is_ok()).await;
    assert!(connect(&operator, &first).await.is_err());

    mount(&folder, "3", &third, &first_key);
    operator
        .logged(
            "tls.key is not the key of the first certificate in tls.crt. The last good pair is still served",
        )
        .await;
    connect(&operator, &second).await.unwrap();
    probe_says(&operator, "/readyz", 200, "ok").await;
    assert_eq!(series(&operator, "certwatcher_read_certificate_errors_total").await, Some(1.0));
    assert_eq!(site.count(Requests::all().of::<Secret>()), 0);

    let refusal =
        Cluster::run(&site, site.operator::<Gate>().webhook_cert_dir(&folder)).await.unwrap_err().to_string();
    assert!(refusal.contains("Mend that, or change --webhook-cert-dir"), "{refusal}");
}
