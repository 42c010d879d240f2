//! Describes a write for the log, the status page and the run observer of a test.

use serde_json::Value;

use crate::{
    cache::Observation,
    client::{Call, Failure, Patch, Request},
    context::LiveCx,
    diff::{Difference, FieldPath, Mismatch, PathElement, compare::name_fields},
    telemetry::{RunEvent, TraceLine},
};

const MAX_NAMED: usize = 12;

/// The names of the fields that a write is meant to change. They never include a field's value.
#[derive(Clone, Default)]
pub(super) struct WrittenFields {
    for_observer: String,
    for_page: Vec<String>,
}

impl WrittenFields {
    /// `changes` is empty for a creation, and for a write that was not planned from a comparison.
    pub(super) fn of(cx: &LiveCx, call: &Call, changes: &[Difference]) -> Self {
        let mut fields = Self::default();
        if cx.term().telemetry().observer.is_some() {
            fields.for_observer = name_fields(changes);
        }
        if cx.keeps_history() {
            fields.for_page =
                if changes.is_empty() { in_body(call) } else { changes.iter().flat_map(in_change).collect() };
            fields.for_page.dedup();
            let more = fields.for_page.drain(fields.for_page.len().min(MAX_NAMED)..).len();
            fields.for_page.extend((more > 0).then(|| format!("and {more} more")));
        }
        fields
    }

    pub(super) fn note_write(self, cx: &LiveCx, request: &Request, result: &Result<Observation, Failure>) {
        let reply = result.as_ref().ok().map(Observation::record);
        let outcome = match result.as_ref().map_err(Failure::code) {
            Ok(_) => String::new(),
            Err(Some(code)) => format!(" (refused with {code})"),
            Err(None) => " (no reply)".into(),
        };
        let key = reply.map_or(&request.key, |reply| &reply.key);
        let line = format!("{} {} {key}{outcome}", request.call.name(), request.kind.kind);
        cx.trace_write(TraceLine::saying(&line).about(&request.kind, Some(key)).setting(self.for_page));
        cx.tell_observer(|| {
            let object = reply
                .filter(|_| !matches!(request.call, Call::Delete(_)))
                .map(|reply| reply.json().into_owned());
            RunEvent::Wrote { line, fields: self.for_observer, object }
        });
    }
}

fn in_change(Difference { path, mismatch, desired, .. }: &Difference) -> Vec<String> {
    let path = path.without_values();
    match desired {
        _ if *mismatch == Mismatch::Unwanted => vec![format!("{path} (removed)")],
        Some(value) if path.0.len() == 1 => below(path, value),
        _ => vec![path.to_string()],
    }
}

fn in_body(call: &Call) -> Vec<String> {
    let patch = match call {
        Call::Patch(patch) | Call::PatchStatus(patch) | Call::SetFinalizers(patch) => patch,
        Call::Create(body) | Call::Replace(body) => return in_object(body),
        Call::Get | Call::List { .. } | Call::Delete(_) | Call::GetSchema => return Vec::new(),
    };
    match patch {
        Patch::Apply(body) | Patch::Merge(body) => in_object(body),
        Patch::Json(operations) => {
            let changing = operations.as_array().into_iter().flatten().filter(|step| step["op"] != "test");
            let paths = changing.filter_map(|step| step["path"].as_str()?.strip_prefix('/'));
            paths.map(|path| path.replace('/', ".")).filter(|path| !is_identity(path)).collect()
        }
    }
}

fn in_object(body: &Value) -> Vec<String> {
    let parts = body.as_object().into_iter().flatten();
    let mut names =
        Vec::from_iter(parts.flat_map(|(name, part)| below(FieldPath::of_fields([name.as_str()]), part)));
    names.retain(|name| !is_identity(name));
    // The hook's own fields matter more than the runtime's marks.
    names.sort_by_key(|name| name.starts_with("metadata"));
    names
}

/// The fields directly under `path`, or `path` itself if `value` has none. Conditions are named by their types.
fn below(path: FieldPath, value: &Value) -> Vec<String> {
    let named = |(name, field): (&String, &Value)| {
        let path = FieldPath([path.0.clone(), vec![PathElement::field(name)]].concat());
        let types = field.as_array().filter(|_| name == "conditions").into_iter().flatten();
        let conditions = Vec::from_iter(
            types.filter_map(|item| Some(format!("{path}[type={:?}]", item["type"].as_str()?))),
        );
        if conditions.is_empty() { vec![path.to_string()] } else { conditions }
    };
    match value.as_object().filter(|fields| !fields.is_empty()) {
        Some(fields) => fields.iter().flat_map(named).collect(),
        None => vec![path.to_string()],
    }
}

fn is_identity(name: &str) -> bool {
    matches!(name, "apiVersion" | "kind")
        || matches!(name.strip_prefix("metadata."), Some("name" | "namespace" | "uid" | "resourceVersion"))
}
