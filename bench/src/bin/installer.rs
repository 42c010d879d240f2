//! An operator that keeps a set of 500 objects of five kinds for each Router, and renders their YAML in every run.
//!
//! It is a program of its own, so that the code for sets does not count in the memory of `on-framework`.

use operator_bench::{kinds::Router, work};
use operator_core::prelude::*;

const SERVICE: &str = "
apiVersion: v1
kind: ServiceAccount
metadata: {name: NAME}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: NAME}
data: {level: info}
---
apiVersion: v1
kind: Secret
metadata: {name: NAME}
stringData: {token: NAME}
---
apiVersion: v1
kind: Service
metadata: {name: NAME}
spec: {clusterIP: None, selector: {app: NAME}, ports: [{port: 80}]}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: NAME}
spec:
  selector: {matchLabels: {app: NAME}}
  template:
    metadata: {labels: {app: NAME}}
    spec:
      serviceAccountName: NAME
      containers:
        - {name: main, image: registry.example.com/main:1, resources: {requests: {cpu: 0.5}}}
---";

#[derive(Controller)]
struct Installer {
    #[handle(kinds = ["serviceaccounts", "configmaps", "secrets", "services", "deployments.apps"])]
    services: OwnedSet,
}

#[hooks]
impl Installer {
    #[reconcile]
    async fn install(&self, cx: &Cx, router: &Router) -> Result<()> {
        let names = (0..work::IN_A_SET / 5).map(|number| format!("{}-{number}", router.name_any()));
        let yaml = String::from_iter(names.map(|name| SERVICE.replace("NAME", &name)));
        self.services.apply_only(cx, router, yaml).await?;
        Ok(())
    }
}

fn main() -> ExitCode {
    Operator::new("installer").controller::<Installer>().main()
}
