use k8s_openapi::{
    api::{
        apps::v1::{DaemonSet, Deployment, StatefulSet},
        batch::v1::Job,
        core::v1::{ConfigMap, PersistentVolumeClaim, Pod, Service},
    },
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::types::Kind;

/// The readiness as one line, for an object at generation 2.
fn judged(kind: &KindInfo, spec: Value, status: Value, facts: KindFacts) -> String {
    match Readiness::of(kind, &json!({"metadata": {"generation": 2}, "spec": spec, "status": status}), facts)
    {
        Readiness::Ready => "ready".into(),
        Readiness::Waiting(reason) => format!("waiting: {reason}"),
        Readiness::Failed(reason) => format!("failed: {reason}"),
    }
}

fn of<K: Kind>(spec: Value, status: Value) -> String {
    judged(&KindInfo::of::<K>(), spec, status, KindFacts::default())
}

fn custom_kind() -> KindInfo {
    KindInfo { group: "example.com".into(), plural: "widgets".into(), ..(*KindInfo::of::<Pod>()).clone() }
}

fn conditions(all: &[(&str, &str)]) -> Value {
    let each = all.iter().map(|(type_, status)| json!({"type": type_, "status": status, "reason": "Why"}));
    json!({"conditions": Value::from_iter(each)})
}

#[test]
fn what_kstatus_takes_for_ready_too_soon_is_not_ready() {
    assert_eq!(of::<Job>(json!({}), json!({"active": 1, "startTime": "x"})), "waiting: it has not completed");
    let exited = json!([{"state": {"terminated": {"exitCode": 3, "message": "the log"}}}]);
    assert_eq!(
        of::<Pod>(json!({}), json!({"phase": "Failed", "containerStatuses": exited})),
        "failed: a container has exited with the code 3"
    );
    let balanced = |ingress| {
        of::<Service>(json!({"type": "LoadBalancer"}), json!({"loadBalancer": {"ingress": ingress}}))
    };
    assert_eq!(balanced(json!([])), "waiting: its load balancer has no address");
    assert_eq!(balanced(json!([{"ip": "192.0.2.1"}])), "ready");
    assert_eq!(
        judged(&custom_kind(), json!({}), json!(null), KindFacts::default()),
        "waiting: it has no status yet"
    );
}

#[test]
fn a_kind_that_reports_nothing_is_ready_once_it_exists_unless_it_is_being_deleted() {
    let facts = KindFacts { has_no_conditions: true, ..KindFacts::default() };
    assert_eq!(judged(&custom_kind(), json!({}), json!(null), facts), "ready");
    assert_ne!(judged(&custom_kind(), json!({}), conditions(&[("Ready", "False")]), facts), "ready");
    assert_eq!(of::<ConfigMap>(json!(null), json!(null)), "ready");
    let deleting = json!({"metadata": {"deletionTimestamp": "x"}});
    assert_eq!(Readiness::of(&KindInfo::of::<ConfigMap>(), &deleting, facts), waiting("it is being deleted"));
}

#[test]
fn a_custom_object_is_judged_by_its_current_conditions() {
    let custom = |status| judged(&custom_kind(), json!({}), status, KindFacts::default());
    assert_eq!(custom(conditions(&[("Ready", "True")])), "ready");
    assert_eq!(custom(conditions(&[("Accepted", "True"), ("Programmed", "False")])), "waiting: Why");
    assert_eq!(custom(conditions(&[("Ready", "True"), ("Reconciling", "True")])), "waiting: Why");
    assert_eq!(custom(conditions(&[("Ready", "False"), ("Stalled", "True")])), "failed: Why");
    assert_eq!(custom(conditions(&[("Succeeded", "False")])), "failed: Why");
    assert!(custom(conditions(&[("Issuing", "True")])).contains("none of the conditions Ready"));
    for pointer in ["", "/conditions/0"] {
        for observed in [json!(1), json!("1")] {
            let mut status = conditions(&[("Ready", "True")]);
            status.pointer_mut(pointer).unwrap()["observedGeneration"] = observed;
            assert_eq!(custom(status), "waiting: its controller has not seen its latest change");
        }
    }
}

#[test]
fn a_claim_that_binds_on_first_use_is_ready_until_a_pod_uses_it() {
    let kind = KindInfo::of::<PersistentVolumeClaim>();
    let facts = KindFacts { binds_on_first_use: true, ..KindFacts::default() };
    let pending = json!({"phase": "Pending"});
    assert_eq!(of::<PersistentVolumeClaim>(json!({}), pending.clone()), "waiting: it is not bound");
    assert_eq!(judged(&kind, json!({}), pending.clone(), facts), "ready");
    let annotations = json!({"volume.kubernetes.io/selected-node": "a"});
    let in_use = json!({"metadata": {"annotations": annotations}, "status": pending});
    assert_eq!(Readiness::of(&kind, &in_use, facts), waiting("it is not bound"));
    assert_eq!(judged(&kind, json!({}), json!({"phase": "Lost"}), facts), "failed: its volume is lost");
}

#[test]
fn a_workload_that_is_scaled_to_zero_waits_for_its_controller_and_its_terminating_pods() {
    let emptied = |status| of::<Deployment>(json!({"replicas": 0}), status);
    assert_eq!(
        emptied(json!({"observedGeneration": 1})),
        "waiting: its controller has not seen its latest change"
    );
    assert_eq!(
        emptied(json!({"observedGeneration": 2, "terminatingReplicas": 1})),
        "waiting: it has 1 pods, and wants 0"
    );
    assert_eq!([json!({}), json!({"observedGeneration": 2})].map(emptied), ["ready"; 2]);
}

#[test]
fn a_crd_whose_names_clash_has_failed() {
    let crd = |all| of::<CustomResourceDefinition>(json!({}), conditions(all));
    assert_eq!(crd(&[("NamesAccepted", "True")]), "waiting: it is not established");
    assert_eq!(crd(&[("NamesAccepted", "False"), ("Established", "False")]), "failed: Why");
    assert_eq!(crd(&[("NamesAccepted", "True"), ("Established", "True")]), "ready");
}

#[test]
fn pods_that_an_update_strategy_holds_back_are_not_waited_for() {
    let status = json!({
        "observedGeneration": 2, "replicas": 3, "readyReplicas": 3, "updatedReplicas": 1,
        "currentRevision": "a", "updateRevision": "b",
    });
    let with =
        |strategy| of::<StatefulSet>(json!({"replicas": 3, "updateStrategy": strategy}), status.clone());
    assert_eq!(with(json!({})), "waiting: 1 of 3 pods are up to date");
    assert_eq!(with(json!({"rollingUpdate": {"partition": 2}})), "ready");
    assert_eq!(with(json!({"type": "OnDelete"})), "ready");
    let on_delete = json!({"updateStrategy": {"type": "OnDelete"}});
    let status = json!({"observedGeneration": 2, "desiredNumberScheduled": 2, "numberAvailable": 2});
    assert_eq!(of::<DaemonSet>(on_delete, status), "ready");
}

proptest! {
    #![proptest_config(crate::testing::seeded(2000))]

    #[test]
    fn a_workload_is_ready_exactly_when_all_its_pods_are_current_and_up(
        observed in 1..3, wanted in 1..3, pods in prop::collection::vec(any::<(bool, bool)>(), 0..4),
    ) {
        let count = |test: fn(&(bool, bool)) -> bool| pods.iter().filter(|pod| test(pod)).count();
        let status = json!({
            "observedGeneration": observed, "replicas": pods.len(), "updatedReplicas": count(|pod| pod.0),
            "readyReplicas": count(|pod| pod.1), "availableReplicas": count(|pod| pod.1),
        });
        let is_done = observed == 2 && pods == vec![(true, true); wanted as usize];
        for verdict in [of::<Deployment>, of::<StatefulSet>].map(|rule| rule(json!({"replicas": wanted}), status.clone())) {
            prop_assert_eq!(verdict == "ready", is_done, "{}", verdict);
        }
    }
}
