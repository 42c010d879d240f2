//! What a harness takes from the model of the API server. The module `conformance` compares the model with a real
//! server.

use k8s_openapi::{
    api::{apps::v1::Deployment, core::v1::Namespace},
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::CustomResourceExt;

use crate::{
    conformance::kinds::{Gizmo, gatekeeper, v2},
    kinds::*,
};

#[test]
fn a_write_that_a_cluster_would_refuse_fails_whoever_makes_it() -> Outcome {
    let mut harness = Harness::new(operator::<Clerk>)?;
    assert_has(harness.apply(&order("Not_A_Name", "")), &["cannot apply Order Not_A_Name", "metadata.name"]);
    let mut typo = json!(order("a", ""));
    typo["spec"]["itme"] = json!("tea");
    assert_has(harness.apply(&typo), &[".spec.itme: field not declared in schema"]);

    let mut crd = json!(Order::crd());
    let schema = &mut crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
    schema["x-kubernetes-validations"] =
        json!([{"rule": "!has(self.status) || self.status.answer != 'gin'", "message": "too strong"}]);
    harness.apply(&crd).and(harness.apply(&order("a", "gin")))?;
    assert_has(harness.reconcile::<Order>("a"), &["cannot set the status of Order default/a", "too strong"]);
    Ok(())
}

#[test]
fn the_size_of_a_text_that_is_not_ascii_is_not_guessed() -> Outcome {
    let (mut harness, mut crd) = (Harness::new(operator::<Clerk>)?, json!(Order::crd()));
    crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["x-kubernetes-validations"] =
        json!([{"rule": "self.spec.item.size() >= 3"}]);
    harness.apply(&crd).and(harness.apply(&order("a", "tea")))?;
    assert_has(harness.apply(&order("a", "éé")), &["not ASCII", "Cluster"]);
    Ok(())
}

#[test]
fn the_selector_and_every_container_of_a_workload_are_checked() -> Outcome {
    let mut harness = Harness::new(operator::<Clerk>)?;
    let pod = json!({"containers": [{"name": "a", "image": "a"}], "initContainers": [{"name": "b"}]});
    let spec = json!({"template": {"metadata": {"labels": {"app": "a"}}, "spec": pod}});
    let mut object =
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "a"}, "spec": spec});
    assert_has(harness.apply(&object), &["initContainers[0].image"]);
    object["spec"]["selector"] =
        json!({"matchExpressions": [{"key": "app", "operator": "In", "values": ["b"]}]});
    assert_has(harness.apply(&object), &["does not match template"]);
    let spec = json!({"schedule": "@daily", "jobTemplate": {"spec": spec}});
    let object =
        json!({"apiVersion": "batch/v1", "kind": "CronJob", "metadata": {"name": "a"}, "spec": spec});
    assert_has(harness.apply(&object), &["spec.jobTemplate.spec.template.spec.initContainers[0].image"]);
    Ok(())
}

#[test]
fn children_go_with_their_owner_and_objects_with_their_namespace_or_their_crd() -> Outcome {
    let mut harness = Harness::new(operator::<Clerk>)?;
    let [a, mut b, c] = ["a", "b", "c"].map(|name| order(name, "tea"));
    b.metadata.namespace = Some("shop".into());
    harness.apply_all([a, b, c]).and(harness.settle())?;
    let receipts = |harness: &Harness| {
        Vec::from_iter(harness.list::<ConfigMap>().unwrap().iter().map(ConfigMap::name_any))
    };
    harness.delete::<Order>("a")?;
    assert_eq!(receipts(&harness), ["c", "b"]);
    harness.delete::<Namespace>("shop")?;
    assert!(receipts(&harness) == ["c"] && !harness.has::<Namespace>("shop"));
    harness.delete::<CustomResourceDefinition>("orders.test.example.com")?;
    assert!(
        receipts(&harness).is_empty() && !harness.has::<CustomResourceDefinition>("orders.test.example.com")
    );
    Ok(())
}

#[test]
fn the_operators_webhooks_are_called_before_any_step_and_after_a_failover() -> Outcome {
    let mut harness = Harness::new(gatekeeper)?;
    for name in ["a", "b"] {
        let gizmo = |length| v2::Gizmo::new(name, v2::GizmoSpec { length: Some(length), paint: None });
        assert_has(harness.apply(&gizmo(13)), &["denied the request", "it is unlucky"]);
        harness.apply(&gizmo(2))?;
        assert_eq!(json!(harness.get::<Gizmo>(name)?.spec), json!({"size": 2, "colour": "grey"}));
        assert_eq!(harness.get::<v2::Gizmo>(name)?.spec.paint.as_deref(), Some("grey"));
        harness.fail_over()?;
    }
    Ok(())
}

/// Reads the scale of a Deployment, and ignores the error.
#[derive(Controller)]
struct Scaler(#[handle(verbs = [get], subresource = "scale")] Raw<Deployment>);

#[hooks]
impl Scaler {
    #[reconcile]
    async fn look(&self, cx: &Cx, _: &Order) -> Result<()> {
        let _ = self.0.namespaced(cx, "default").get_scale("shop").await;
        Ok(())
    }
}

#[test]
fn a_request_that_is_not_modelled_fails_the_test_even_if_the_hook_ignores_the_error() -> Outcome {
    let mut harness = Harness::new(operator::<Scaler>)?;
    harness.apply(&order("a", ""))?;
    assert_has(harness.settle(), &["deployments/shop/scale", "does not model", "with a `Cluster`"]);
    Ok(())
}

#[test]
fn a_kind_with_no_crd_takes_any_field_in_any_version() -> Outcome {
    let mut harness = Harness::new(operator::<Clerk>)?;
    for version in ["v1", "v2"] {
        let status = json!({"conditions": null, "anything": 1});
        let metadata = json!({"name": version});
        harness.apply(&json!({"apiVersion": format!("model.example.com/{version}"), "kind": "Gizmo", "metadata": metadata, "spec": {}, "status": status}))?;
    }
    let typo = json!({"apiVersion": "test.example.com/v2", "kind": "Order", "metadata": {"name": "a"}});
    assert_has(harness.apply(&typo), &["serves no Order in test.example.com/v2"]);
    Ok(())
}

/// Looks at the API server before it lets a ConfigMap be deleted.
#[derive(Controller)]
struct Archivist(Cache<Order>);

#[hooks]
impl Archivist {
    #[validate(operations = [delete])]
    async fn look(&self, cx: &AdmissionCx, page: &ConfigMap) -> Result<()> {
        self.0.get_live(cx, Key::beside(page, page.name_any())).await?;
        Ok(())
    }
}

#[test]
fn a_webhook_that_the_garbage_collector_calls_can_send_requests() -> Outcome {
    let mut harness = Harness::new(|| operator::<Clerk>().controller::<Archivist>())?;
    harness.apply(&order("tea", "tea")).and(harness.settle())?;
    harness.delete::<Order>("tea")?;
    assert!(!harness.has::<ConfigMap>("tea"));
    Ok(())
}
