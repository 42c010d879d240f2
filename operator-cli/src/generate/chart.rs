//! Generates `charts/NAME`, a Helm chart. With its default values, the chart installs exactly what the operator's
//! `manifests` command prints for the release's namespace.

use anyhow::Result;
use cargo_metadata::Package;
use serde_json::{Value, json};

use super::{
    Files, deployment_in, file_name,
    holes::{Hole, Holes},
    monitoring, text_at,
};
use crate::template::{render, template};

/// The template for the image. It rejects an unquoted numeric tag, because YAML would read the tag `1.10` as `1.1`.
const IMAGE: &str = concat!(
    r#"{{ if kindIs "float64" .Values.image.tag }}{{ fail "put quotes around image.tag" }}{{ end }}"#,
    r#""{{ .Values.image.repository }}{{ with .Values.image.tag }}:{{ . }}{{ end }}{{ with .Values.image.digest }}@{{ . }}{{ end }}""#,
);

/// Adds the chart's files, and returns the chart's folder. `objects` must use the
/// [placeholder](super::holes::NAMESPACE) for the release's namespace.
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
        "replicas": deployment["spec"]["replicas"], "is_secure": monitoring::has_secure_metrics(&objects),
        "resources": section("resources", &pod["containers"][0]["resources"])?,
        "node_selector": section("nodeSelector", &pod["nodeSelector"])?,
    });
    files
        .generated
        .insert(format!("{folder}/values.yaml").into(), render(template!("generate/values.yaml"), &values)?);

    let for_prometheus = monitoring::objects(&objects)?;
    for mut object in objects.into_iter().chain(for_prometheus) {
        let (mut holes, mut path) = (Holes::default(), format!("{folder}/templates/{}", file_name(&object)));
        let mut switch = None;
        match text_at(&object, "/kind") {
            "Deployment" => open_deployment(&mut object["spec"], &mut holes),
            "ServiceAccount" => {
                object["metadata"]["annotations"] = holes.mark(Hole::Field("serviceAccount.annotations"))
            }
            // CRDs go in `templates/`, because Helm never upgrades a chart's `crds/` folder. Helm must keep them on
            // uninstall, because deleting a CRD deletes all its objects.
            "CustomResourceDefinition" => {
                switch = Some("crds.install");
                object["metadata"]["annotations"]["helm.sh/resource-policy"] = json!("keep");
                path = format!("{folder}/templates/crds/{}", file_name(&object));
            }
            "NetworkPolicy" => switch = Some("networkPolicy.enabled"),
            "PodMonitor" | "ServiceMonitor" | "PrometheusRule" => {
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
    // An operator without leader election has one replica and must never have two, so its count is not configurable.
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

/// Makes the template append the items of the chart value `value` to `list`.
fn open_list(list: &mut Value, value: &'static str, holes: &mut Holes) {
    match list {
        Value::Array(items) => items.push(holes.mark(Hole::Items(value))),
        absent => *absent = holes.mark(Hole::Field(value)),
    }
}
