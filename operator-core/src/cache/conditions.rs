//! Finds the conditions with which an object says that something is wrong. The status page counts such objects by
//! their reasons, and an index keeps that quick.

use std::{collections::BTreeSet, sync::LazyLock};

use memchr::memmem::Finder;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::Value;

use super::record::Record;
use crate::{
    diff::{FieldSet, PathElement},
    types::{ObjectKey, managers},
};

/// A condition whose type ends like this is good when it is false.
const GOOD_WHEN_FALSE: &str = "Blocked Conflicted Degraded Error Expired Failed Failing Failure Invalid Paused Pending Pressure \
    Stalled Suspended Unavailable Unhealthy";

/// A condition whose type ends like this says whether work is under way, and is good either way.
const NEUTRAL: &str = "Deleting Issuing Progress Progressing Reconciling Terminating Updating Upgrading";

const LONGEST_TEXT: usize = 1000;

/// How many reasons are remembered, so that the objects with one reason share its text.
const MAX_SHARED: usize = 256;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct StatusCondition {
    /// The path of the list that has the condition, such as `status.parents[0].conditions`.
    pub(crate) path: String,
    pub(crate) r#type: String,
    pub(crate) status: String,
    pub(crate) reason: String,
    pub(crate) message: String,
    pub(crate) last_transition_time: String,
    /// The `controllerName` beside the list, in a status that has an entry for each controller.
    pub(crate) controller: Option<String>,
    /// Whether the condition describes an earlier generation of the object.
    pub(crate) is_outdated: bool,
    /// Whether it says that something is wrong.
    pub(crate) is_bad: bool,
}

impl StatusCondition {
    /// As in `Accepted=False: NoRouterConfig`.
    pub(crate) fn headline(&self) -> String {
        let colon = if self.reason.is_empty() { "" } else { ": " };
        format!("{}={}{colon}{}", self.r#type, self.status, self.reason)
    }
}

/// Whether a [headline](StatusCondition::headline) says that the object is not up yet, and not that it was turned down.
pub(crate) fn is_about_readiness(headline: &str) -> bool {
    headline.split('=').next().is_some_and(|r#type| r#type.ends_with("Ready") || r#type == "Available")
}

impl Record {
    /// Every condition, wherever it stands in the status.
    pub(crate) fn conditions(&self) -> Vec<StatusCondition> {
        self.conditions_in(FieldSet::EMPTY)
    }

    /// The conditions that are among the fields `owned` of the status.
    fn conditions_in(&self, owned: &FieldSet) -> Vec<StatusCondition> {
        let mut found = Vec::new();
        if let Some(status) = self.field::<Value>(&["status"]) {
            collect(&status, owned, "status", self.field(&["metadata", "generation"]), &mut found);
        }
        found
    }

    /// The first false condition that a hook of this operator has written, and that says that something is wrong. A
    /// condition about readiness comes last. Those in which the runtime shows an error or a wait do not count.
    pub(crate) fn refusal(&self) -> Option<StatusCondition> {
        static FALSE: LazyLock<Finder> = LazyLock::new(|| Finder::new(r#""status":"False""#));
        let is_runtimes =
            |manager: &str| [managers::ERRORS, managers::READY].iter().any(|end| manager.ends_with(end));
        let mut of_hooks = self.managed(true).filter(|entry| !is_runtimes(&entry.manager)).peekable();
        of_hooks.peek()?;
        FALSE.find(self.json().as_bytes())?;
        let owned = of_hooks.map(|entry| self.fields_of(entry)).reduce(|mut all, more| {
            all.add(&more);
            all
        })?;
        let mut bad = self.conditions_in(owned.field("status")?);
        bad.sort_by_key(|found| is_about_readiness(&found.r#type));
        bad.into_iter().filter(|found| found.is_bad && found.status == "False").find(|found| {
            let item = format!(r#"{{\"type\":\"{}\"}}"#, found.r#type);
            !self.managed(true).any(|entry| is_runtimes(&entry.manager) && entry.mentions(&item))
        })
    }
}

/// A node of `owned` that has no children stands for everything below it.
fn collect(
    part: &Value,
    owned: &FieldSet,
    path: &str,
    generation: Option<i64>,
    found: &mut Vec<StatusCondition>,
) {
    for (name, field) in
        part.as_object().into_iter().flatten().filter(|(_, it)| it.is_array() || it.is_object())
    {
        let Some(owned) = (if owned.is_leaf() { Some(owned) } else { owned.field(name) }) else { continue };
        let (path, keys) = (format!("{path}.{name}"), owned.list_keys());
        collect(field, owned, &path, generation, found);
        for (position, item) in
            field.as_array().into_iter().flatten().enumerate().filter(|(_, it)| it.is_object())
        {
            match keys.as_ref().map_or(Some(owned), |keys| owned.child(&PathElement::of_item(item, keys))) {
                Some(_) if name == "conditions" && item["type"].is_string() => {
                    let controller = part["controllerName"].as_str().map(cut);
                    found.push(StatusCondition { controller, ..shown(item, path.clone(), generation) });
                }
                Some(owned) => collect(item, owned, &format!("{path}[{position}]"), generation, found),
                None => {}
            }
        }
    }
}

fn cut(text: &str) -> String {
    text.get(..text.floor_char_boundary(LONGEST_TEXT)).unwrap_or_default().to_owned()
}

fn shown(condition: &Value, path: String, generation: Option<i64>) -> StatusCondition {
    let [r#type, status, reason, message, last_transition_time] =
        ["type", "status", "reason", "message", "lastTransitionTime"]
            .map(|name| cut(condition[name].as_str().unwrap_or_default()));
    let is_among = |endings: &str| endings.split(' ').any(|end| r#type.ends_with(end));
    let is_bad = !is_among(NEUTRAL) && status == if is_among(GOOD_WHEN_FALSE) { "True" } else { "False" };
    let is_outdated =
        condition["observedGeneration"].as_i64().is_some_and(|observed| Some(observed) < generation);
    StatusCondition {
        path,
        r#type,
        status,
        reason,
        message,
        last_transition_time,
        controller: None,
        is_outdated,
        is_bad,
    }
}

/// Gives the keys under which refused objects are indexed.
#[derive(Default)]
pub(super) struct RefusalKeys(Mutex<BTreeSet<ObjectKey>>);

impl RefusalKeys {
    pub(super) fn of(&self, record: &Record) -> Option<ObjectKey> {
        let (key, mut shared) = (ObjectKey::new(None, &record.refusal()?.headline()), self.0.lock());
        if shared.len() < MAX_SHARED {
            shared.insert(key.clone());
        }
        Some(shared.get(&key).cloned().unwrap_or(key))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::cache::Parser;

    fn refusal_of(status: Value, managers: &[&str]) -> Option<String> {
        let fields = json!({"f:status": {"f:parents": {}, "f:conditions": {r#"k:{"type":"Ready"}"#: {}, r#"k:{"type":"Degraded"}"#: {}}}});
        let entry = |name| json!({"manager": name, "operation": "Apply", "subresource": "status", "fieldsV1": fields});
        let object = json!({"metadata": {"name": "a", "managedFields": Vec::from_iter(managers.iter().map(entry))}, "status": status});
        Parser::new("test").parse(&object.to_string()).unwrap().refusal().map(|found| found.headline())
    }

    #[test]
    fn only_a_bad_condition_that_a_hook_has_written_is_a_refusal() {
        let with = |kind: &str| json!({"conditions": [{"type": kind, "status": "False", "reason": "Why"}]});
        assert_eq!(refusal_of(with("Ready"), &["test/a"]).unwrap(), "Ready=False: Why");
        assert_eq!(refusal_of(json!({"parents": [with("Bound")]}), &["test/a"]).unwrap(), "Bound=False: Why");
        assert_eq!(refusal_of(with("Degraded"), &["test/a"]), None);
        assert_eq!(refusal_of(with("Ready"), &["kubelet"]), None);
        assert_eq!(refusal_of(with("KernelDeadlock"), &["test/a"]), None, "another writer's condition");
        assert_eq!(refusal_of(with("Ready"), &["test/a", "test/a/errors"]), None);
    }
}
