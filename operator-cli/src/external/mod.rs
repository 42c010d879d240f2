//! The kinds whose CRDs other projects install.
//!
//! A CRD comes from a [`source`]. The project keeps a copy, from which [`types`], with their [`identifiers`] and [`docs`], and a [`sample`] are
//! generated, and which [`update`] replaces.

mod docs;
mod identifiers;
mod sample;
pub(crate) mod source;
mod types;
pub(crate) mod update;

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use operator_testing::external_crds;
use serde_json::{Value, json};

use crate::scaffold::{Subject, declaration, names, rustfmt, sample_path};

/// How the file of a kind's types begins. It is recognized by this, wherever the user has moved it.
const NOTICE: &str = "// `cargo operator update types` writes this file for ";

/// One version of another project's CRD. Its names are valid in Rust, in paths and in Kubernetes.
pub(crate) struct ExternalCrd {
    pub(crate) kind: String,
    pub(crate) group: String,
    pub(crate) plural: String,
    version: String,
    is_namespaced: bool,
    /// The CRD with only this version, which it stores. So it needs no conversion webhook.
    manifest: Value,
}

impl ExternalCrd {
    /// Takes `version` of `crd`. The default is the stored version, or the latest if that one is not served.
    fn new(crd: &Value, version: Option<&str>) -> Result<Self> {
        let name = |pointer, check: fn(&str) -> Result<String, String>| {
            let text = text_at(crd, pointer);
            ensure!(!text.is_empty(), "the CRD has nothing at {pointer}. Use the whole CRD");
            check(text).map_err(|reason| {
                anyhow!("the CRD has {text:?} at {pointer}, which cannot be used: {reason}")
            })
        };
        let kind = name("/spec/names/kind", |kind| {
            let remedy = "it cannot be the name of a generated type. Write the types by hand, with `root` in `#[kube(...)]`";
            names::kind(kind).map_err(|_| remedy.into())
        })?;
        let group = name("/spec/group", names::group)?;
        let plural = name("/spec/names/plural", names::plural)?;
        ensure!(
            crd["apiVersion"] == "apiextensions.k8s.io/v1",
            "the CRD of {kind} is not in apiextensions.k8s.io/v1, so no current cluster takes it. Use a newer release"
        );
        let mut served = crd["spec"]["versions"].as_array().cloned().unwrap_or_default();
        served.retain(|it| it["served"] == true && names::plural(text_at(it, "/name")).is_ok());
        let chosen = match version {
            Some(version) => served.iter().find(|it| it["name"] == version),
            None => served.iter().max_by_key(|it| {
                (it["storage"] == true, kube::core::Version::parse(text_at(it, "/name")).priority())
            }),
        };
        let Some(mut chosen) = chosen.cloned() else {
            let names = Vec::from_iter(served.iter().map(|it| text_at(it, "/name"))).join(", ");
            ensure!(!served.is_empty(), "the CRD of {kind} serves no version. Use another release");
            bail!(
                "the CRD of {kind} does not serve {}. Pass --api-version with one of: {names}",
                version.unwrap_or_default()
            );
        };
        let version = text_at(&chosen, "/name").to_owned();
        let schema = &chosen["schema"]["openAPIV3Schema"];
        let is_open =
            schema["x-kubernetes-preserve-unknown-fields"] == true || !schema["properties"].is_object();
        ensure!(
            !is_open || types::own_fields(schema).next().is_some(),
            "the CRD of {kind} has no schema for {version}, so there are no types to make. For empty types to fill in \
             yourself, use `cargo operator add controller --external --kind {kind} --group {group}`"
        );
        check_schema(schema, "").with_context(|| format!("no cluster would take the schema of {kind}"))?;
        chosen["storage"] = json!(true);
        let mut metadata = json!({"name": format!("{plural}.{group}")});
        // The API server demands this annotation in its own groups.
        if let Some(approval) = crd["metadata"]["annotations"].get("api-approved.kubernetes.io") {
            metadata["annotations"] = json!({"api-approved.kubernetes.io": approval});
        }
        let is_namespaced = match text_at(crd, "/spec/scope") {
            "Namespaced" => true,
            "Cluster" => false,
            _ => bail!(
                "the CRD of {kind} has no valid scope. Set `spec.scope` to exactly Namespaced or Cluster"
            ),
        };
        let spec = json!({"group": group, "names": crd["spec"]["names"], "scope": crd["spec"]["scope"], "versions": [chosen]});
        let manifest =
            json!({"apiVersion": crd["apiVersion"], "kind": crd["kind"], "metadata": metadata, "spec": spec});
        Ok(Self { kind, group, plural, version, is_namespaced, manifest })
    }

    /// The project's copy of the CRD of `kind`, if it has one.
    pub(crate) fn saved(package: &Path, kind: &str, group: Option<&str>) -> Result<Option<Self>> {
        let crds = external_crds::read(package)?;
        let is_it = |crd: &&Value| {
            crd["spec"]["names"]["kind"] == kind && group.is_none_or(|group| crd["spec"]["group"] == group)
        };
        crds.iter().find(is_it).map(|crd| Self::new(crd, None)).transpose()
    }

    /// The path and text of the Rust types, and of the copy of the CRD. rustfmt takes its settings from `package`.
    pub(crate) fn files(&self, package: &Path) -> Result<[(String, String); 2]> {
        let types = rustfmt::format(types::source(self)?, package);
        let copy = serde_saphyr::to_string(&self.manifest).context("cannot write the CRD as YAML")?;
        let copy =
            format!("# Another project's CRD, which `cargo operator dev` and the tests install.\n{copy}");
        Ok([(format!("src/api/{}.rs", self.module()), types), (self.path(), copy)])
    }

    /// The subject for a controller of this kind, whose test starts from `example`.
    pub(crate) fn subject(&self, example: Option<Value>) -> Subject {
        let import = format!("crate::api::{}", self.kind);
        Subject::Existing { import, plural: self.plural.clone(), example, external: None }
    }

    /// The path and text of a sample that holds `example`.
    pub(crate) fn sample_file(&self, example: &Value) -> Result<(String, String)> {
        Ok((sample_path(&self.kind), serde_saphyr::to_string(example)?))
    }

    /// The lines that declare the module of the types, and re-export the kind.
    pub(crate) fn declaration(&self) -> [String; 2] {
        let [module, export] = declaration(&self.module(), &self.kind);
        [format!("pub {module}"), export]
    }

    pub(crate) fn module(&self) -> String {
        names::module(&self.kind)
    }

    fn path(&self) -> String {
        format!("{}/{}.{}.yaml", external_crds::FOLDER, self.plural, self.group)
    }

    fn schema(&self) -> &Value {
        &self.manifest["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    }

    fn notice(&self) -> String {
        format!("{NOTICE}{}.{}, and will overwrite any edit.", self.plural, self.group)
    }
}

/// Refuses the mistakes of a hand-written schema that would otherwise give wrong types. `path` names the field.
fn check_schema(schema: &Value, path: &str) -> Result<()> {
    let (kind, field) = (text_at(schema, "/type"), path.trim_start_matches('.').escape_debug());
    ensure!(
        ["", "array", "boolean", "integer", "number", "object", "string"].contains(&kind),
        "`{field}` has the type {kind:?}. Use array, boolean, integer, number, object or string"
    );
    ensure!(schema.get("$ref").is_none(), "`{field}` has a `$ref`. Write its schema out");
    let mut values = schema["enum"].as_array().into_iter().flatten();
    ensure!(
        kind != "string" || values.all(|value| value.is_string() || value.is_null()),
        "the enum of `{field}` has a value that is not a string. Put quotes around values such as `on` and `1`"
    );
    let mut fields = schema["properties"].as_object().into_iter().flatten();
    fields.try_for_each(|(name, field)| check_schema(field, &format!("{path}.{name}")))?;
    ["items", "additionalProperties"]
        .iter()
        .filter_map(|key| schema.get(key))
        .try_for_each(|inner| check_schema(inner, path))
}

fn text_at<'a>(object: &'a Value, pointer: &str) -> &'a str {
    object.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}
