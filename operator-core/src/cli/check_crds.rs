//! The part of `check` that compares the binary's CRDs with the installed ones, and tries the stored objects on them.

use std::{collections::BTreeMap, sync::Arc};

use serde_json::Value;

use crate::{
    cache::Parser,
    client::{ApiClient, Failure},
    diff::ownership::other_versions,
    install::{
        compatibility::{items, lacking_fields, schema_of, unsafe_changes, version_of},
        validation::SchemaValidator,
    },
    operator::Operator,
    types::{KindInfo, Selectors, Source},
};

const MAX_NAMED: usize = 3;

#[derive(Default)]
pub(super) struct CrdReport {
    pub(super) text: String,
    pub(super) is_unsafe: bool,
}

/// By what would happen to them, how many objects there are and the first few of them.
type Casualties = BTreeMap<String, (usize, Vec<String>)>;

pub(super) async fn run(operator: &Operator, api: &ApiClient, namespace: &str) -> CrdReport {
    let mut report = CrdReport::default();
    for crd in operator.installed_crds(namespace) {
        let name = crd["metadata"]["name"].as_str().unwrap_or_default();
        let installed = match api.installed_crd(name).await {
            Ok(Some(installed)) => installed,
            Ok(None) => continue,
            Err(failure) => {
                // The operator's own role covers only the CRDs that it watches.
                report.is_unsafe |= !failure.is_forbidden();
                report.text +=
                    &format!("{}\n", super::check::cannot(&format!("compare the CRD {name}"), &failure));
                continue;
            }
        };
        let changes = unsafe_changes(&installed, &crd);
        let mut lines = Vec::from_iter(changes.iter().map(ToString::to_string));
        let mut casualties = Casualties::new();
        for version in
            items(&installed["spec"]["versions"]).iter().filter(|version| version["served"] == true)
        {
            let version = version["name"].as_str().unwrap_or_default();
            let is_changed = changes.iter().any(|change| change.version.as_deref() == Some(version));
            if let Err(failure) =
                try_objects(operator, api, (&installed, &crd), version, is_changed, &mut casualties).await
            {
                let error =
                    super::check::cannot(&format!("try the objects of {name} in {version}"), &failure);
                report.text += &format!("{error}\n");
                // Only the objects can show whether a version is safe to remove.
                report.is_unsafe |= versions_of(&installed).any(|name| is_removed(&crd, name));
            }
        }
        lines.extend(casualties.iter().map(|(fate, (count, named))| {
            let (objects, more) = (if *count == 1 { "object" } else { "objects" }, *count > named.len());
            format!(
                "{count} stored {objects} {fate}: {}{}",
                named.join(", "),
                if more { ", ..." } else { "" }
            )
        }));
        if !lines.is_empty() {
            report.is_unsafe = true;
            report.text += &format!("unsafe to upgrade, for the CRD {name}:\n- {}\n", lines.join("\n- "));
        }
        let added = lacking_fields(&installed, &crd);
        if !added.is_empty() {
            report.text += &format!(
                "fields that the installed CRD {name} lacks (apply `{} crds` before this version runs):\n- {}\n",
                operator.name,
                added.join("\n- ")
            );
        }
    }
    report
}

fn versions_of(crd: &Value) -> impl Iterator<Item = &str> {
    items(&crd["spec"]["versions"]).iter().filter_map(|version| version["name"].as_str())
}

fn is_removed(crd: &Value, version: &str) -> bool {
    version_of(crd, version).is_none()
}

/// Tries each object, as the `installed` CRD serves it in `version`, on the `new` CRD and on the operator's Rust types.
async fn try_objects(
    operator: &Operator,
    api: &ApiClient,
    (installed, new): (&Value, &Value),
    version: &str,
    is_changed: bool,
    casualties: &mut Casualties,
) -> Result<(), Failure> {
    let kind = KindInfo::defined_by(installed, version);
    let schema = version_of(new, version).map(schema_of);
    let has_removed_version = versions_of(installed).any(|name| is_removed(new, name));
    let reads_managers =
        has_removed_version && version_of(installed, version).is_some_and(|it| it["storage"] == true);
    if !reads_managers && !is_changed && operator.declarations.catalog.decoders_of(&kind).next().is_none() {
        return Ok(());
    }

    let (parser, mut validator) = (Parser::new(&operator.name), SchemaValidator::default());
    let visit = |json: &str| {
        let Ok(record) = parser.parse(json).map(Arc::new) else { return };
        let mut add = |fate: String, field: Option<String>| {
            let (count, named) = casualties.entry(fate).or_default();
            let field = field.map(|field| format!(" ({})", field.escape_debug())).unwrap_or_default();
            *count += 1;
            named.extend((named.len() < MAX_NAMED).then(|| format!("{}{field}", record.key)));
        };
        let object: Value = json.parse().unwrap_or_default();
        if let Some(schema) = schema.filter(|_| is_changed) {
            let verdict = validator.check(schema, &object);
            verdict
                .refused
                .into_iter()
                .for_each(|at| add(format!("would be refused in {version}"), Some(at)));
            verdict
                .dropped
                .into_iter()
                .for_each(|at| add(format!("would lose a field in {version}"), Some(at)));
        }
        let mut decoders = operator.declarations.catalog.decoders_of(&kind);
        if decoders.any(|decoder| decoder.entry(record.clone()).error.is_some()) {
            add(format!("would no longer decode in {version}"), None);
        }
        let mut managed_in = other_versions(&object, "").filter_map(|name| name.rsplit('/').next());
        if reads_managers && managed_in.any(|name| is_removed(new, name)) {
            add(
                "would refuse every apply, having managedFields in a removed version. Run `migrate` first"
                    .into(),
                None,
            );
        }
    };
    api.list_each(
        Source { kind: kind.clone(), selectors: Selectors::default(), metadata_only: false },
        None,
        visit,
    )
    .await
}
