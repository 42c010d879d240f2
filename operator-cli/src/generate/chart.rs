//! `charts/NAME`, a Helm chart that by default installs just what `manifests` prints for the release's namespace.

use anyhow::Result;
use cargo_metadata::Package;
use serde_json::{Value, json};

use super::{
    Files, deployment_in, file_name,
    holes::{Hole, Holes},
    monitoring, text_at,
};
use crate::template::{render, template};

/// YAML would make `1.1` of the tag `1.10`.
const IMAGE: &str = concat!(
    r#"{{ if kindIs "float64" .Values.image.tag }}{{ fail "put quotes around image.tag" }}{{ end }}"#,
    r#""{{ .Values.image.repository }}{{ with .Values.image.tag }}:{{ . }}{{ end }}{{ with .Values.image.digest }}@{{ . }}{{ end }}""#,
);

/// `objects` are in [the namespace that stands for the release's](super::holes::NAMESPACE). Returns the chart's folder.
pub(super) fn add(files: &mut Files, objects: Vec<Value>, package: &Package, image: &str) -> Result<String> {
    let deployment = deployment_in(&objects)?;
    let name = text_at(deployment, "/metadata/name").to_owned();
    let (folder, pod) = (format!("charts/{name}"), &deployment["spec"]["template"]["spec"]);
    let chart = json!({
        "apiVersion": "v2", "name": name, "type": "application", "version": package.version, "appVersion": package.version,
        "description": package.description.clone().unwrap_or_else(|| format!("The {name} operator")),
    });
    files.generated.insert(format!("{folder}/Chart.yaml").into(), serde_saphyr::to_string(&chart)?);

    let (named, digest) = image.split_once('@').unwrap_or((image, ""));
    let (repository, tag) =
        named.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((named, ""));
    let section = |name: &str, value: &Value| {
        serde_saphyr::to_string(&json!({name: value})).map(|text| text.trim_end().to_owned())
    };
    let values = json!({
        "repository": json!(repository).to_string(), "tag": json!(tag).to_string(), "digest": json!(digest).to_string(),
        "replicas": deployment["spec"]["replicas"],
        "resources": section("resources", &pod["containers"][0]["resources"])?,
        "node_selector": section("nodeSelector", &pod["nodeSelector"])?,
    });
    files
        .generated
        .insert(format!("{folder}/values.yaml").into(), render(template!("generate/values.yaml"), &values)?);

    let for_prometheus = monitoring::objects(deployment)?;
    for mut object in objects.into_iter().chain(for_prometheus) {
        let (mut holes, mut path) = (Holes::default(), format!("{folder}/templates/{}", file_name(&object)));
        let mut switch = None;
        match text_at(&object, "/kind") {
            "Deployment" => open_deployment(&mut object["spec"], &mut holes),
            "ServiceAccount" => {
                object["metadata"]["annotations"] = holes.mark(Hole::Field("serviceAccount.annotations"))
            }
            // Helm never upgrades what is in a chart's `crds/`. And to delete a CRD is to delete all its objects.
            "CustomResourceDefinition" => {
                switch = Some("crds.install");
                object["metadata"]["annotations"]["helm.sh/resource-policy"] = json!("keep");
                path = format!("{folder}/templates/crds/{}", file_name(&object));
            }
            "PodMonitor" | "PrometheusRule" => {
                switch = Some("prometheus.enabled");
                object["metadata"]["labels"] = holes.mark(Hole::Field("prometheus.labels"));
            }
            _ => {}
        }
        let template = holes.template_of(object)?;
        files.append(
            path,
            &switch
                .map(|value| format!("{{{{- if .Values.{value} }}}}\n{template}{{{{- end }}}}\n"))
                .unwrap_or(template),
        );
    }
    Ok(folder)
}

fn open_deployment(spec: &mut Value, holes: &mut Holes) {
    // An operator with no election must never have two.
    if spec["replicas"] != 1 {
        spec["replicas"] = holes.mark(Hole::Scalar("{{ .Values.replicaCount }}".into()));
    }
    spec["template"]["metadata"]["annotations"] = holes.mark(Hole::Field("podAnnotations"));
    let pod = &mut spec["template"]["spec"];
    for field in ["affinity", "imagePullSecrets", "nodeSelector", "priorityClassName", "tolerations"] {
        pod[field] = holes.mark(Hole::Field(field));
    }
    open_list(&mut pod["volumes"], "volumes", holes);
    let container = &mut pod["containers"][0];
    container["image"] = holes.mark(Hole::Scalar(IMAGE.into()));
    for (field, value) in [("imagePullPolicy", "image.pullPolicy"), ("resources", "resources")] {
        container[field] = holes.mark(Hole::Field(value));
    }
    for (list, value) in [("args", "extraArgs"), ("env", "extraEnv"), ("volumeMounts", "volumeMounts")] {
        open_list(&mut container[list], value, holes);
    }
}

/// The items of the chart's `value` come after those that are there.
fn open_list(list: &mut Value, value: &'static str, holes: &mut Holes) {
    match list {
        Value::Array(items) => items.push(holes.mark(Hole::Items(value))),
        absent => *absent = holes.mark(Hole::Field(value)),
    }
}
