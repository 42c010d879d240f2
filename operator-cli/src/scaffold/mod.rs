//! Generates the files for one controller. Both `new` and `add` use this module.
//!
//! [`names`] validates the names that the user typed. The controller's kind is either a new kind, which needs a
//! [`plural`], or a [`built_in`] kind, or a kind that a project already declares. [`source`] decides where a new
//! project gets the framework from.

pub(crate) mod built_in;
pub(crate) mod names;
pub(crate) mod plural;
pub(crate) mod rustfmt;
pub(crate) mod source;

use std::path::Path;

use anyhow::{Result, ensure};
use heck::ToKebabCase;
use heck::ToSnakeCase;
use serde_json::{Value, json};

use self::built_in::BuiltIn;
use crate::template::{render, template};

/// The options that `new` and `add controller` share.
#[derive(clap::Args)]
pub(crate) struct Shape {
    /// The kind of object to reconcile, such as Backup. It can be left out if --crd has only one
    #[arg(long = "kind", value_name = "KIND", value_parser = names::kind, required_unless_present = "source")]
    pub(crate) typed_kind: Option<String>,

    /// The kind as it was typed, or as its CRD spells it.
    #[arg(skip)]
    pub(crate) kind: String,

    /// The objects of a new kind have no namespace
    #[arg(long, conflicts_with = "source")]
    pub(crate) cluster_scoped: bool,

    /// The API version [default: v1, or the one that the CRD stores]
    #[arg(long, value_name = "VERSION", value_parser = names::version)]
    pub(crate) api_version: Option<String>,

    /// The plural of a new kind, if the usual one is wrong
    #[arg(long, value_parser = names::plural, conflicts_with = "source")]
    pub(crate) plural: Option<String>,

    /// The name of the controller's struct [default: the kind's, with Controller or Aggregator after it]
    #[arg(long, value_name = "NAME", value_parser = names::kind)]
    pub(crate) controller_name: Option<String>,

    /// Reconcile many objects at once, with `#[reconcile_all]`
    #[arg(long)]
    pub(crate) aggregate: bool,

    /// Keep state, which `#[on_init]` rebuilds in each term
    #[arg(long)]
    pub(crate) init: bool,
}

/// The kind that a controller is for.
pub(crate) enum Subject {
    /// A new kind, to be declared in this API group.
    New { group: String },
    /// A kind that already exists. The generated code assumes nothing about its fields.
    Existing {
        /// The Rust path of the kind's type.
        import: String,
        plural: String,
        /// An example object for the controller's test. Without an example, no test is generated.
        example: Option<Value>,
        /// The kind's API group, if another project installs the CRD and this project needs its own Rust type for the
        /// kind.
        external: Option<String>,
    },
}

impl Subject {
    pub(crate) fn built_in(kind: &BuiltIn) -> Self {
        let mut example =
            json!({"apiVersion": kind.api_version, "kind": kind.name, "metadata": {"name": "example"}});
        // A harness accepts any other built-in object with only a name.
        if kind.name == "CustomResourceDefinition" {
            let names = json!({"kind": "Example", "plural": "examples"});
            let schema = json!({"openAPIV3Schema": {"type": "object"}});
            let version = json!({"name": "v1", "served": true, "storage": true, "schema": schema});
            example["metadata"]["name"] = json!("examples.example.com");
            example["spec"] =
                json!({"group": "example.com", "names": names, "scope": "Cluster", "versions": [version]});
        }
        Self::Existing {
            import: kind.rust_path(),
            plural: kind.plural.into(),
            example: Some(example),
            external: None,
        }
    }
}

impl Shape {
    /// Rejects options that apply only to a new kind, and rejects a controller for the built-in Event kind.
    pub(crate) fn check_existing(&self, existing: &Subject) -> Result<()> {
        let kind = &self.kind;
        ensure!(
            !matches!(existing, Subject::Existing { import, .. } if import.starts_with("k8s_openapi::") && kind == "Event"),
            "a controller of Events would be woken by its own. For a new kind of that name, pass a --group of yours"
        );
        ensure!(
            self.plural.is_none() && self.api_version.is_none() && !self.cluster_scoped,
            "--plural, --api-version and --cluster-scoped are for a new kind, and there is a {kind} already. Remove them"
        );
        Ok(())
    }

    pub(crate) fn controller(&self) -> String {
        let usual = || format!("{}{}", self.kind, if self.aggregate { "Aggregator" } else { "Controller" });
        self.controller_name.clone().unwrap_or_else(usual)
    }

    pub(crate) fn version(&self) -> &str {
        self.api_version.as_deref().unwrap_or("v1")
    }

    pub(crate) fn types(&self) -> [String; 3] {
        ["", "Spec", "Status"].map(|ending| format!("{}{ending}", self.kind))
    }

    pub(crate) fn api_module(&self) -> String {
        names::module(&self.kind)
    }

    pub(crate) fn controller_module(&self) -> String {
        if self.aggregate || self.controller_name.is_some() {
            names::module(&self.controller())
        } else {
            self.api_module()
        }
    }

    /// Returns the `mod` and `pub use` lines for the new kind's module, and the same two lines for the controller's
    /// module.
    pub(crate) fn declarations(&self) -> [[String; 2]; 2] {
        [
            declaration(&self.api_module(), &format!("{{{}}}", self.types().join(", "))),
            declaration(&self.controller_module(), &self.controller()),
        ]
    }

    /// Returns the path and text of each file. If `library` is `None`, no test is generated, because a test has to call
    /// the library's `operator()`.
    pub(crate) fn files(
        &self,
        subject: &Subject,
        library: Option<&str>,
        folder: &Path,
    ) -> Result<Vec<(String, String)>> {
        let (api, module) = (self.api_module(), self.controller_module());
        let (controller, test) = (format!("src/controllers/{module}.rs"), format!("tests/{module}.rs"));
        let mut values = json!({
            "kind": self.kind, "singular": self.kind.to_lowercase(), "controller": self.controller(),
            "controller_name": self.controller().to_kebab_case(),
            "version": self.version(), "library": library, "aggregate": self.aggregate, "init": self.init,
            "cluster_scoped": self.cluster_scoped,
        });
        let (mut templates, test_template) = match subject {
            Subject::New { group } => {
                values["group"] = json!(group);
                // A kind such as `On` or `Null` needs quotes in YAML.
                values["kind_in_yaml"] = json!(serde_saphyr::to_string(&self.kind)?.trim());
                values["plural"] = json!(self.plural.clone().unwrap_or_else(|| plural::of(&self.kind)));
                let templates = vec![
                    (format!("src/api/{api}.rs"), template!("new-kind/api.rs")),
                    (controller, template!("new-kind/controller.rs")),
                    (sample_path(&self.kind), template!("new-kind/sample.yaml")),
                ];
                (templates, Some(template!("new-kind/test.rs")))
            }
            Subject::Existing { import, plural, example, external } => {
                name_existing_kind(&mut values, &self.kind, import, example.as_ref());
                values["plural"] = json!(plural);
                let test = example.as_ref().map(|_| template!("existing-kind/test.rs"));
                values["group"] = json!(external);
                let types = external
                    .as_ref()
                    .map(|_| (format!("src/api/{api}.rs"), template!("existing-kind/api.rs")));
                (
                    types
                        .into_iter()
                        .chain([(controller, template!("existing-kind/controller.rs"))])
                        .collect(),
                    test,
                )
            }
        };
        templates.extend(test_template.filter(|_| library.is_some()).map(|template| (test, template)));
        render_all(templates, &values, &self.kind, folder)
    }
}

/// kustomize reserves the name `kustomization.yaml`, so the sample of a kind called Kustomization gets another name.
pub(crate) fn sample_path(kind: &str) -> String {
    format!("samples/{}.yaml", kind.to_snake_case()).replace("/kustomization.", "/first_kustomization.")
}

/// Returns the lines that declare `module` and re-export its `items`.
pub(crate) fn declaration(module: &str, items: &str) -> [String; 2] {
    [format!("mod {module};"), format!("pub use self::{module}::{items};")]
}

/// Sets the template values `import` and `path` for the kind's type, and `example` for an object of the kind.
pub(crate) fn name_existing_kind(values: &mut Value, kind: &str, import: &str, example: Option<&Value>) {
    // A project's own kind can have the same name as an item of the prelude, so the code names it through its module.
    let (parent, name) = import.rsplit_once("::").unwrap_or_default();
    let last = parent.rsplit("::").next().unwrap_or_default();
    let is_plain = !import.starts_with("crate::");
    values["import"] =
        json!(if is_plain { Some(import) } else { Some(parent).filter(|parent| *parent != "crate") });
    values["path"] = json!(if is_plain { kind.to_owned() } else { format!("{last}::{name}") });
    values["example"] = json!(example.map(|example| rust_json(example, 1)));
}

/// Renders pairs of path and template into pairs of path and text. rustfmt takes its settings from `folder`.
pub(crate) fn render_all<'a>(
    templates: impl IntoIterator<Item = (String, &'a str)>,
    values: &Value,
    kind: &str,
    folder: &Path,
) -> Result<Vec<(String, String)>> {
    let file = |(path, template): (String, &str)| {
        let mut values = values.clone();
        values["object"] = json!(names::variable(kind, template));
        let text = render(template, &values)?;
        Ok((path.clone(), if path.ends_with(".rs") { rustfmt::format(text, folder) } else { text }))
    };
    templates.into_iter().map(file).collect()
}

/// Formats `value` as the argument of `json!`, which needs Rust's string escapes instead of JSON's.
fn rust_json(value: &Value, depth: usize) -> String {
    let block = |[open, close]: [char; 2], items: Vec<String>| {
        let lines: String =
            items.iter().map(|item| format!("\n{}{item},", "    ".repeat(depth + 1))).collect();
        let last = if items.is_empty() { String::new() } else { format!("\n{}", "    ".repeat(depth)) };
        format!("{open}{lines}{last}{close}")
    };
    match value {
        Value::String(text) => format!("{text:?}"),
        Value::Number(number) if number.as_i64().is_some_and(|number| i32::try_from(number).is_err()) => {
            format!("{number}_i64")
        }
        Value::Array(items) => {
            block(['[', ']'], items.iter().map(|item| rust_json(item, depth + 1)).collect())
        }
        Value::Object(fields) => block(
            ['{', '}'],
            fields.iter().map(|(name, field)| format!("{name:?}: {}", rust_json(field, depth + 1))).collect(),
        ),
        other => other.to_string(),
    }
}
