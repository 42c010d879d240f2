//! Generates `config/` for kustomize, in kubebuilder's layout.

use std::{collections::BTreeSet, path::Path};

use anyhow::Result;
use serde_json::{Value, json};

use super::{Files, deployment_in, file_name, monitoring, text_at};
use crate::{
    samples::{Sample, identity},
    template::{render, template},
};

pub(super) fn add(files: &mut Files, objects: &[Value], samples: &[Sample]) -> Result<()> {
    let deployment = deployment_in(objects)?;
    for object in objects.iter().chain(&monitoring::objects(objects)?) {
        let folder = match text_at(object, "/kind") {
            "CustomResourceDefinition" => "crd/bases",
            "ServiceAccount" | "Role" | "RoleBinding" | "ClusterRole" | "ClusterRoleBinding" => "rbac",
            "PodMonitor" | "ServiceMonitor" | "PrometheusRule" => "prometheus",
            "NetworkPolicy" => "network-policy",
            _ => "manager",
        };
        files.append(format!("config/{folder}/{}", file_name(object)), &serde_saphyr::to_string(object)?);
    }
    // kustomize refuses an object that has no name.
    for Sample { file, object, .. } in samples.iter().filter(|sample| identity(&sample.object).is_some()) {
        let name = Path::new(file.file_name().unwrap_or_default()).with_extension("yaml");
        files.append(Path::new("config/samples").join(name), &serde_saphyr::to_string(object)?);
    }
    let is_secure = monitoring::has_secure_metrics(objects);
    let folders = ["crd", "rbac", "manager", "prometheus", "samples"]
        .into_iter()
        .chain(is_secure.then_some("network-policy"));
    for folder in folders.map(|name| Path::new("config").join(name)) {
        let resources =
            BTreeSet::from_iter(files.generated.keys().filter_map(|path| path.strip_prefix(&folder).ok()));
        let list = json!({"apiVersion": "kustomize.config.k8s.io/v1beta1", "kind": "Kustomization", "resources": resources});
        let text = serde_saphyr::to_string(&list)?;
        files.generated.insert(folder.join("kustomization.yaml"), text);
    }
    files.generated.insert("config/prometheus/alerts.yaml".into(), monitoring::alerts(deployment)?);
    let dashboard = format!("{:#}\n", monitoring::dashboard(deployment));
    files.generated.insert("config/grafana/dashboard.json".into(), dashboard.replacen("{\n", "", 1));
    files.seeds.insert(
        "config/default/kustomization.yaml".into(),
        render(template!("generate/kustomization.yaml"), &json!({"is_secure": is_secure}))?,
    );
    Ok(())
}
