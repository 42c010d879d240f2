//! The rules of readiness, against the real workload controllers of kube-controller-manager. The test is the kubelet.

use std::process::Command;

use k8s_openapi::api::{apps::v1::DaemonSet, batch::v1::Job, core::v1::Node};
use operator_core::{ErrorKind, Kind};
use operator_testing::programs::Program;

use crate::{steps::job, support::*};

/// Lends its context to the test.
#[derive(Clone, Controller)]
struct Judge(Given<Loan<Judge>>);

#[hooks]
impl Judge {
    #[while_leading]
    async fn lend(&self, cx: &Cx) -> Result<()> {
        self.0.make(self.clone(), cx).await
    }
}

struct Workloads {
    _controllers: Process,
    _operator: Replica,
    cx: Cx,
    site: Site,
}

impl Workloads {
    async fn start() -> Self {
        let site = Site::on(recent()).await;
        // The nodes come first, so that the controllers never see only one of them.
        for name in ["a", "b"] {
            site.put(object::<Node>(json!({"metadata": {"name": name}}))).await;
            let untainted = Patch::Merge(json!({"spec": {"taints": null}}));
            site.api::<Node>().patch(name, &Default::default(), &untainted).await.unwrap();
        }
        let mut command = Command::new(Program::KUBE_CONTROLLER_MANAGER.find().await.unwrap());
        command.arg("--kubeconfig").arg(site.kubeconfig()).args(["--secure-port=0", "--leader-elect=false"]);
        command.arg("--controllers=deployment,replicaset,statefulset,daemonset,job");
        let controllers = site.spawn(command).unwrap();
        let (operator, _, cx) = site.borrow::<Judge>().await;
        Self { _controllers: controllers, _operator: operator, cx, site }
    }

    async fn pods(&self, app: &str) -> Vec<Pod> {
        let mut pods = self.site.list::<Pod>().await.unwrap();
        pods.retain(|pod| pod.labels().get("app").is_some_and(|label| label == app));
        pods
    }

    async fn verdict<K: Kind + serde::Serialize>(
        &self,
        name: &str,
    ) -> Result<(), operator_core::ClusterError> {
        self.site.get::<K>(name).await.unwrap().ready(&self.cx)
    }

    /// Applies the workload with `image`, and starts one Pod at a time until the workload is ready. At that moment
    /// exactly two Pods must exist, both up and with that image.
    async fn roll_out<K: Kind + serde::Serialize>(&self, image: &str) {
        let name = K::plural(&());
        let mut spec = workload(json!({"image": image}));
        (spec["selector"]["matchLabels"]["app"], spec["template"]["metadata"]["labels"]["app"]) =
            (json!(name), json!(name));
        if name != "daemonsets" {
            spec["replicas"] = json!(2);
        }
        self.site.put(object::<K>(json!({"metadata": {"name": name}, "spec": spec}))).await;
        let is_up = |pod: &Pod| pod.ready(&self.cx).is_ok();
        until(&format!("the {name} have rolled out {image}"), async || {
            let (verdict, pods) = (self.verdict::<K>(&name).await, self.pods(&name).await);
            if verdict.is_ok() {
                let images =
                    pods.iter().map(|pod| (is_up(pod), json!(pod)["spec"]["containers"][0]["image"].clone()));
                assert_eq!(Vec::from_iter(images), vec![(true, json!(image)); 2], "{name}");
            } else if let Some(pod) =
                pods.iter().find(|pod| !is_up(pod) && pod.metadata.deletion_timestamp.is_none())
            {
                self.report(
                    pod,
                    json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}),
                )
                .await;
            }
            verdict.inspect_err(|error| assert_eq!(error.kind(), ErrorKind::Waiting, "{error}")).is_ok()
        })
        .await;
    }

    /// Writes a Pod's status. The Pod may have been deleted meanwhile.
    async fn report(&self, pod: &Pod, status: Value) {
        let patch = Patch::Merge(json!({"status": status}));
        let _ = self.site.api::<Pod>().patch_status(&pod.name_any(), &Default::default(), &patch).await;
    }

    /// Runs a Job whose only Pod ends in `phase`, and returns the verdict that follows.
    async fn run_job(&self, name: &str, phase: &str) -> Result<(), operator_core::ClusterError> {
        let template = json!({"metadata": {"labels": {"app": name}}});
        self.site.put(with(job(), json!({"metadata": {"name": name}, "spec": {"template": template}}))).await;
        let pod = eventually("the Job has a Pod", async || self.pods(name).await.pop()).await;
        self.report(&pod, json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}))
            .await;
        self.site
            .wait_for(name, |job: &Job| job.status.as_ref().is_some_and(|status| status.ready == Some(1)))
            .await
            .unwrap();
        assert_eq!(self.verdict::<Job>(name).await.unwrap_err().kind(), ErrorKind::Waiting);
        self.report(&pod, json!({"phase": phase})).await;
        self.ending::<Job>(name).await
    }

    async fn ending<K: Kind + serde::Serialize>(
        &self,
        name: &str,
    ) -> Result<(), operator_core::ClusterError> {
        let is_over = |verdict: &Result<(), operator_core::ClusterError>| {
            !verdict.as_ref().is_err_and(|error| error.kind() == ErrorKind::Waiting)
        };
        eventually("it is ready or has failed", async || Some(self.verdict::<K>(name).await).filter(is_over))
            .await
    }
}

#[tokio::test]
async fn a_workload_is_ready_exactly_when_its_real_controller_has_rolled_it_out() {
    let workloads = Workloads::start().await;
    let rollouts = async {
        for image in ["main:1", "main:2"] {
            tokio::join!(
                workloads.roll_out::<Deployment>(image),
                workloads.roll_out::<StatefulSet>(image),
                workloads.roll_out::<DaemonSet>(image),
            );
        }
    };
    let stuck = async {
        workloads
            .site
            .put(with(deployment(json!({})), json!({"spec": {"progressDeadlineSeconds": 1}})))
            .await;
        // On a busy machine the deadline can pass before the controller has counted the Pod.
        let has_pod = |it: &Deployment| it.status.as_ref().is_some_and(|it| it.updated_replicas == Some(1));
        workloads.site.wait_for("a", has_pod).await.unwrap();
        workloads.ending::<Deployment>("a").await
    };
    let ((), stuck, completed, failed) = tokio::join!(
        rollouts,
        stuck,
        workloads.run_job("good", "Succeeded"),
        workloads.run_job("bad", "Failed")
    );
    assert_eq!(completed, Ok(()));
    assert!(failed.unwrap_err().to_string().starts_with("Job default/bad has failed: BackoffLimitExceeded"));
    assert_eq!(
        stuck.unwrap_err().to_string(),
        "Deployment default/a has failed: its progress deadline has passed, and 0 of 1 pods are available"
    );
}
