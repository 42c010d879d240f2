//! `make_ready` and `make_failed` write statuses that the API server takes, and that `ready` reads as they are meant.

use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment, ReplicaSet, StatefulSet},
    batch::v1::Job,
    core::v1::{PersistentVolumeClaim, Pod, Service},
};
use serde_json::Value;

use crate::kinds::*;

/// Keeps the object in each Order's item, and waits for it.
#[derive(Controller)]
struct Waiter(
    #[handle(kinds = ["pods", "services", "persistentvolumeclaims"], groups = ["apps", "batch"])] OwnedSet,
);

#[hooks]
impl Waiter {
    #[reconcile(ready_condition = "Ready")]
    async fn run(&self, cx: &Cx, order: &Order) -> Result<()> {
        Ok(self.0.apply_only(cx, order, &order.spec.item).await?.ready(cx)?)
    }
}

fn reason(order: Order) -> String {
    order.status.unwrap().conditions.get("Ready").unwrap().reason.clone()
}

/// Checks one kind in the harness and on the cluster.
async fn check<K: operator_core::Kind>(
    (harness, cluster): (&mut Harness, &Cluster),
    spec: &Value,
    can_fail: bool,
) -> Outcome {
    for (ending, expected) in [("ready", "Reconciled"), ("failed", "ChildFailed")] {
        let name = &format!("{}-{ending}", K::plural(&()));
        let object = json!({"apiVersion": K::api_version(&()), "kind": K::kind(&()), "metadata": {"name": name}, "spec": spec});
        harness.apply(&order(name, &object.to_string()))?;
        harness.settle()?;
        cluster.apply(&order(name, &object.to_string())).await?;
        cluster.settle().await?;
        assert_eq!([harness.get(name)?, cluster.get(name).await?].map(reason), ["Waiting"; 2], "{name}");

        let ended = match ending {
            "ready" => [harness.make_ready::<K>(name), cluster.make_ready::<K>(name).await],
            _ => [harness.make_failed::<K>(name), cluster.make_failed::<K>(name).await],
        };
        if ending == "failed" && !can_fail {
            ended.into_iter().for_each(|ended| drop(assert_has(ended, &["says that it has failed"])));
            continue;
        }
        ended.into_iter().collect::<Outcome>()?;
        harness.settle()?;
        cluster.settle().await?;
        assert_eq!([harness.get(name)?, cluster.get(name).await?].map(reason), [expected; 2], "{name}");
    }
    Ok(())
}

#[tokio::test]
async fn one_call_ends_the_wait_for_each_built_in_kind() -> Outcome {
    let cluster = cluster().operator(operator::<Waiter>).second_pass(false).start().await?;
    let account = json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}});
    cluster.apply(&account).await?;
    let harness = &mut Harness::new(operator::<Waiter>)?;

    let (labels, containers) = (json!({"app": "a"}), json!([{"name": "main", "image": "main:1"}]));
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": containers}});
    let workload = &json!({"selector": {"matchLabels": labels}, "template": template});
    let pod = &json!({"restartPolicy": "Never", "containers": containers});
    let claim = &json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    let balancer = &json!({"type": "LoadBalancer", "ports": [{"port": 80}]});
    check::<Deployment>((harness, &cluster), workload, true).await?;
    check::<StatefulSet>((harness, &cluster), workload, false).await?;
    check::<DaemonSet>((harness, &cluster), workload, false).await?;
    check::<ReplicaSet>((harness, &cluster), workload, false).await?;
    check::<Job>((harness, &cluster), &json!({"template": {"spec": pod}}), true).await?;
    check::<Pod>((harness, &cluster), pod, true).await?;
    check::<Service>((harness, &cluster), balancer, false).await?;
    check::<PersistentVolumeClaim>((harness, &cluster), claim, true).await
}
