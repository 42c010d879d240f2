//! The operator skips an apply that would change nothing. For each skipped apply, a dry run on the real API server must
//! agree.

use k8s_openapi::api::apps::v1::Deployment;
use kube::api::{Patch, PatchParams};
use serde_json::Value;

use crate::support::*;

const STEPS: usize = 500;

/// Hands its handle and its context to the test.
#[derive(Controller)]
struct Lender(Writer<Deployment>, Given<Loan<Writer<Deployment>>>);

#[hooks]
impl Lender {
    #[while_leading]
    async fn lend(&self, cx: &Cx) -> Result<()> {
        self.1.make(self.0.clone(), cx).await
    }
}

/// A Deployment has every shape that an apply merges: maps, sets, keyed and atomic lists, defaults,
/// empty values that are dropped, and quantities that are rewritten.
const EDITS: &[(&str, &[&str])] = &[
    ("/metadata/labels", &[r#"{}"#, r#"{"a":"1"}"#, r#"{"a":"2","b":""}"#, r#"{"c":"1"}"#]),
    ("/metadata/finalizers", &[r#"[]"#, r#"["a.io/x"]"#, r#"["a.io/x","a.io/y"]"#, r#"["a.io/y","a.io/x"]"#]),
    ("/spec/replicas", &["0", "1", "2"]),
    ("/spec/paused", &["true", "false"]),
    ("/spec/minReadySeconds", &["0", "5"]),
    ("/spec/strategy", &[r#"{}"#, r#"{"type":"RollingUpdate"}"#, r#"{"rollingUpdate":{"maxSurge":2}}"#]),
    ("/spec/template/spec/nodeSelector", &[r#"{}"#, r#"{"a":"1"}"#, r#"{"b":"1"}"#]),
    (
        "/spec/template/spec/securityContext",
        &[r#"{}"#, r#"{"runAsUser":0}"#, r#"{"runAsUser":1,"fsGroup":1}"#],
    ),
    (
        "/spec/template/spec/tolerations",
        &[r#"[]"#, r#"[{"operator":"Exists"}]"#, r#"[{"key":"a"},{"key":"b"}]"#],
    ),
    ("/spec/template/spec/containers/0/args", &[r#"[]"#, r#"["a"]"#, r#"["a","b"]"#]),
    ("/spec/template/spec/containers/0/imagePullPolicy", &[r#""""#, r#""Always""#, r#""IfNotPresent""#]),
    (
        "/spec/template/spec/containers/0/resources",
        &[r#"{}"#, r#"{"limits":{"cpu":"0.5"}}"#, r#"{"limits":{"cpu":"1"}}"#],
    ),
    (
        "/spec/template/spec/containers/0/env",
        &[
            r#"[{"name":"A","value":"1"}]"#,
            r#"[{"name":"A"},{"name":"B","value":""}]"#,
            r#"[{"name":"B"},{"name":"A"}]"#,
            r#"[{"name":"C","valueFrom":{"fieldRef":{"fieldPath":"metadata.name"}}}]"#,
            r#"[{"name":"C","valueFrom":{"fieldRef":{"apiVersion":"v1","fieldPath":"metadata.uid"}}}]"#,
        ],
    ),
    (
        "/spec/template/spec/containers/0/ports",
        &[
            r#"[{"containerPort":53}]"#,
            r#"[{"containerPort":53,"protocol":"UDP"}]"#,
            r#"[{"containerPort":53,"protocol":"TCP"},{"containerPort":80}]"#,
        ],
    ),
];

fn least() -> Value {
    let pod = json!({"metadata": {"labels": {"app": "a"}}, "spec": {"containers": [{"name": "a", "image": "a:1"}]}});
    json!({
        "apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "a", "namespace": "default"},
        "spec": {"selector": {"matchLabels": {"app": "a"}}, "template": pod},
    })
}

/// Sets or unsets one field.
fn edit(random: &mut fastrand::Rng, object: &mut Value) {
    let (pointer, values) = random.choice(EDITS).unwrap();
    let (parent, name) = pointer.rsplit_once('/').unwrap();
    let parent = object.pointer_mut(parent).unwrap().as_object_mut().unwrap();
    match values.get(random.usize(..values.len() * 2)) {
        Some(value) => parent.insert(name.into(), value.parse().unwrap()),
        None => parent.remove(name),
    };
}

/// Returns everything that an apply can change, including field ownership. Leaves out the timestamps in
/// `managedFields`, and the ownership of the fingerprint annotation.
fn substance(mut deployment: Deployment) -> Value {
    for fields in deployment.managed_fields_mut().iter_mut().flat_map(|entry| &mut entry.fields_v1) {
        fields.0 = with(fields.0.take(), json!({"f:metadata": {"f:annotations": null}}));
    }
    deployment.managed_fields_mut().iter_mut().for_each(|entry| entry.time = None);
    deployment.managed_fields_mut().sort_by_key(|entry| entry.manager.clone());
    json!(deployment)
}

#[tokio::test]
async fn an_apply_is_skipped_only_if_the_server_would_have_changed_nothing() {
    let site = Site::new().await;
    let (_operator, writer, cx) = site.borrow_from::<Writer<Deployment>>(site.operator::<Lender>()).await;
    let deployments = Api::<Deployment>::default_namespaced(site.client());

    let seed = std::env::var("PROPTEST_RNG_SEED").map_or(1, |seed| seed.parse().unwrap());
    let (mut random, mut ours, mut skipped) = (fastrand::Rng::with_seed(seed), least(), 0);
    for step in 0..STEPS {
        let mut theirs = least();
        edit(&mut random, &mut theirs);
        // An edit by another writer that the server refuses counts as no edit.
        match random.u8(..6) {
            0 | 1 => edit(&mut random, &mut ours),
            2 => drop(
                deployments.patch("a", &PatchParams::apply("rival").force(), &Patch::Apply(theirs)).await,
            ),
            3 => drop(deployments.patch("a", &PatchParams::default(), &Patch::Strategic(theirs)).await),
            _ => {}
        }
        let (sent, before) = (site.count(Requests::writes()), deployments.get_opt("a").await.unwrap());
        writer.apply(&cx, serde_json::from_value(ours.clone()).unwrap()).await.unwrap();
        if site.count(Requests::writes()) == sent {
            skipped += 1;
            let as_us = PatchParams::apply("test/lender").force().dry_run();
            // The operator's apply would also carry the fingerprint annotation, if the object has that annotation.
            let annotations = before.as_ref().and_then(|before| before.metadata.annotations.clone());
            let whole = with(ours.clone(), json!({"metadata": {"annotations": annotations}}));
            // The operator's apply would also keep a replica count that the operator has set before.
            let entries = before.iter().flat_map(|before| before.managed_fields());
            let owns_count = entries
                .filter(|entry| entry.manager.as_deref() == Some("test/lender"))
                .any(|entry| json!(entry)["fieldsV1"]["f:spec"]["f:replicas"].is_object());
            let count = json!(before)["spec"]["replicas"].take();
            let whole = if owns_count { with(json!({"spec": {"replicas": count}}), whole) } else { whole };
            let would_be = deployments.patch("a", &as_us, &Patch::Apply(&whole)).await.unwrap();
            assert_eq!(substance(would_be), substance(before.unwrap()), "step {step} skipped {ours}");
        }
    }
    println!("{skipped} of {STEPS} applies were skipped");
    assert!((STEPS / 5..STEPS * 9 / 10).contains(&skipped), "{skipped}");
}
