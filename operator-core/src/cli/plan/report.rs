//! What `plan` prints, as text that reads like a diff or as JSON.

use std::{collections::BTreeSet, fmt, process::ExitCode, sync::Arc};

use serde::Serialize;
use serde_json::Value;

use crate::{
    cli::for_the_caller,
    client::overlay::{Overlay, PlannedObject, is_deleting},
    diff::versions::{ChangedField, changed_fields},
    types::ObjectKey,
    write::FINGERPRINT_PREFIX,
};

/// The members of `metadata` that identify the object or that the server maintains.
const BOOKKEEPING: [&str; 7] =
    ["name", "namespace", "uid", "resourceVersion", "generation", "creationTimestamp", "managedFields"];

#[derive(Serialize)]
pub(super) struct PlanReport {
    changes: Vec<ObjectChange>,
    unplanned: BTreeSet<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ObjectChange {
    action: PlannedAction,
    restart: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    cluster: Option<String>,
    api_version: String,
    kind: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    namespace: Option<String>,
    name: String,
    fields: Vec<ShownField>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
enum PlannedAction {
    Create,
    Change,
    Replace,
    Delete,
}

#[derive(Serialize)]
struct ShownField {
    path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    old: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    new: Option<Value>,
}

impl PlanReport {
    pub(super) fn new(home: &Arc<Overlay>, mut unplanned: BTreeSet<String>) -> Self {
        let members = home.members().into_iter().map(|(name, overlay)| (Some(name.to_string()), overlay));
        let mut changes = Vec::new();
        for (cluster, overlay) in [(None, home.clone())].into_iter().chain(members) {
            // A hook may have ignored the error. If it has passed the error on, its key is listed already.
            for problem in BTreeSet::from_iter(overlay.problems()) {
                if !unplanned.iter().any(|known| known.contains(&problem)) {
                    unplanned.insert(format!("{problem}{}", in_cluster(&cluster)));
                }
            }
            changes.extend(
                overlay.take_objects().iter().filter_map(|object| ObjectChange::of(object, &cluster)),
            );
        }
        Self { changes, unplanned: unplanned.iter().map(|line| for_the_caller(line)).collect() }
    }

    pub(super) fn exit_code(&self) -> ExitCode {
        ExitCode::from(match (self.unplanned.is_empty(), self.changes.is_empty()) {
            (false, _) => 4,
            (true, false) => 3,
            (true, true) => 0,
        })
    }
}

impl ObjectChange {
    /// Returns `None` if the writes to the object add up to nothing.
    fn of(object: &PlannedObject, cluster: &Option<String>) -> Option<Self> {
        let PlannedObject { kind, key, stored, planned, is_replaced, .. } = object;
        let action = match (stored, planned) {
            (None, None) => return None,
            (None, Some(_)) => PlannedAction::Create,
            (Some(_), None) => PlannedAction::Delete,
            _ if *is_replaced => PlannedAction::Replace,
            (Some(old), Some(new)) if is_deleting(new) && !is_deleting(old) => PlannedAction::Delete,
            _ => PlannedAction::Change,
        };
        let mut fields = changed_fields(stored.as_ref(), planned.as_ref());
        fields.retain(|field| match action {
            PlannedAction::Delete => false,
            // A replacement has not been through the server, so a field that it lacks may yet get a default.
            PlannedAction::Replace => field.new.is_some() && !is_bookkeeping(field),
            PlannedAction::Create => !is_bookkeeping(field) && field.new != Some(&Value::Null),
            PlannedAction::Change => !is_bookkeeping(field),
        });
        let has_pods = |object: &Value| {
            let spec = &object["spec"];
            spec["template"]["spec"]["containers"].is_array()
                && spec["replicas"]
                    .as_i64()
                    .map_or(&*kind.kind == "DaemonSet" || *is_replaced, |count| count > 0)
        };
        let restart = action != PlannedAction::Delete
            && stored.as_ref().zip(planned.as_ref()).is_some_and(|(old, new)| {
                has_pods(old) && has_pods(new) && old["spec"]["template"] != new["spec"]["template"]
            });
        (action != PlannedAction::Change || !fields.is_empty()).then(|| Self {
            action,
            restart,
            cluster: cluster.clone(),
            api_version: kind.api_version.clone(),
            kind: kind.kind.to_string(),
            namespace: key.namespace().map(str::to_owned),
            name: key.name().into(),
            fields: fields.iter().map(|field| ShownField::of(field, kind.is_secret())).collect(),
        })
    }
}

fn is_bookkeeping(field: &ChangedField) -> bool {
    match Vec::from_iter(field.path.names())[..] {
        ["apiVersion" | "kind"] => true,
        ["metadata", "annotations", key] => key.starts_with(FINGERPRINT_PREFIX),
        ["metadata", name, ..] => BOOKKEEPING.contains(&name),
        _ => false,
    }
}

impl ShownField {
    fn of(ChangedField { path, old, new }: &ChangedField, is_secret: bool) -> Self {
        // A Secret's annotations are hidden too, because `kubectl apply` copies the data into one.
        let is_public = matches!(
            Vec::from_iter(path.names())[..],
            ["type" | "immutable"] | ["metadata", "labels" | "ownerReferences" | "finalizers", ..]
        );
        let shown = |value: &Value| if is_secret && !is_public { "(hidden)".into() } else { value.clone() };
        Self { path: path.to_string(), old: old.map(shown), new: new.map(shown) }
    }
}

fn in_cluster(cluster: &Option<String>) -> String {
    cluster.iter().map(|name| format!(" in the cluster {name}")).collect()
}

impl PlannedAction {
    const ALL: [Self; 4] = [Self::Create, Self::Change, Self::Replace, Self::Delete];

    fn sign_and_verb(self) -> (char, &'static str) {
        match self {
            Self::Create => ('+', "create"),
            Self::Change => ('~', "change"),
            Self::Replace => ('!', "replace"),
            Self::Delete => ('-', "delete"),
        }
    }
}

impl fmt::Display for PlanReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for ObjectChange { action, restart, cluster, kind, namespace, name, fields, .. } in &self.changes {
            let ((sign, verb), key) = (action.sign_and_verb(), ObjectKey::new(namespace.as_deref(), name));
            let restart = if *restart { " and restart" } else { "" };
            writeln!(f, "{sign} {verb}{restart} {kind} {key}{}", in_cluster(cluster))?;
            for ShownField { path, old, new } in fields {
                old.iter().try_for_each(|old| writeln!(f, "    - {path}: {old}"))?;
                new.iter().try_for_each(|new| writeln!(f, "    + {path}: {new}"))?;
            }
        }
        for line in &self.unplanned {
            writeln!(f, "? not planned: {}", line.replace(char::is_control, " "))?;
        }

        let count =
            |is_meant: &dyn Fn(&ObjectChange) -> bool| self.changes.iter().filter(|it| is_meant(it)).count();
        let of_actions = PlannedAction::ALL.map(|action| {
            (count(&|change| change.action == action), format!("to {}", action.sign_and_verb().1))
        });
        let others = [
            (count(&|change| change.restart), "to restart".into()),
            (self.unplanned.len(), "not planned".into()),
        ];
        let totals = of_actions.into_iter().chain(others).filter(|(count, _)| *count > 0);
        match Vec::from_iter(totals.map(|(count, what)| format!("{count} {what}"))).join(", ") {
            none if none.is_empty() => writeln!(f, "No changes."),
            totals => writeln!(f, "\nPlan: {totals}."),
        }
    }
}
