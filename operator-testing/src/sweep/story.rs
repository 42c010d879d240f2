//! Writes the "What happened" list of a failed case: who changed which fields of which object, and when the fault was
//! injected.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{
    invariant::Violation,
    observer::{Timeline, Transition},
};
use crate::{
    cluster::writes::Write,
    naming::{self, text_at},
};

/// The list shows at most this many steps, and keeps the last ones.
const MOST_STEPS: usize = 40;
/// A step shows at most this many fields.
const MOST_FIELDS: usize = 6;
/// A value is cut off after this many characters.
const LONGEST_VALUE: usize = 120;

/// The fields that are not shown, because they only identify the object, or change with every write or with the time.
const NOISE: [&str; 11] = [
    "apiVersion",
    "kind",
    "metadata.creationTimestamp",
    "metadata.deletionGracePeriodSeconds",
    "metadata.generation",
    "metadata.name",
    "metadata.namespace",
    "metadata.resourceVersion",
    "metadata.uid",
    "metadata.generateName",
    "metadata.deletionTimestamp",
];

/// A line about a fault or another event that changed no object, and the newest resource version at that moment.
pub(crate) struct Strike {
    pub(crate) version: u64,
    pub(crate) line: String,
}

/// Returns the numbered list of changes. If there is a `violation`, the list ends at that state, and includes only the
/// objects that are needed to break the invariant.
pub(crate) fn tell(
    timeline: &Timeline,
    writes: &[Write],
    strikes: &[Strike],
    violation: Option<&Violation>,
) -> String {
    let length = violation.map_or(timeline.transitions.len(), |violation| violation.length);
    let (mut objects, mut steps, mut left_out) = (timeline.start.clone(), Vec::new(), 0);
    let mut strikes = strikes.iter().peekable();
    for (position, transition) in timeline.transitions.iter().take(length).enumerate() {
        while let Some(strike) = strikes.next_if(|strike| strike.version < transition.version) {
            steps.push(strike.line.clone());
        }
        let old = transition.apply_to(&mut objects);
        let matters = violation.is_none_or(|violation| {
            position + 1 == length || violation.culprits.contains(&transition.address)
        });
        match matters {
            true => {
                steps.push(format!("{} {}", author(transition, writes), deed(transition, old.as_deref())))
            }
            false => left_out += 1,
        }
    }
    steps.extend(strikes.filter(|_| violation.is_none()).map(|strike| strike.line.clone()));
    steps.dedup();
    let skipped = steps.len().saturating_sub(MOST_STEPS);
    let mut story: String = steps
        .iter()
        .enumerate()
        .skip(skipped)
        .map(|(number, step)| format!("\n{:3}. {step}", number + 1))
        .collect();
    if steps.is_empty() {
        story += "\n     Nothing had changed yet.";
    } else if left_out > 0 {
        story += &format!("\n     (Changes to other objects, left out: {left_out})");
    }
    story
}

fn author(Transition { version, address, new, author }: &Transition, writes: &[Write]) -> String {
    let mut ours = writes.iter().filter(|write| write.address == *address);
    let write = match new {
        Some(object) if object["metadata"].get("deletionTimestamp").is_none() => {
            ours.find(|write| write.version == Some(*version))
        }
        // A delete request is recorded with no version, and the write that removes the last finalizer is recorded with
        // the previous version. So look for the last write up to this transition.
        _ => ours.take_while(|write| write.version <= Some(*version)).last().filter(|write| {
            write.version.is_none_or(|written| written == *version) || (new.is_none() && write.ends_object)
        }),
    };
    match author.or(write.map(|write| write.author)) {
        Some(0) => "the test".into(),
        Some(replica) => format!("replica {replica}"),
        None => "the cluster".into(),
    }
}

fn deed(Transition { address, new, .. }: &Transition, old: Option<&Value>) -> String {
    let title =
        format!("{} {}", text_at(new.as_deref().or(old).unwrap_or(&Value::Null), "/kind"), address.key());
    let title = title + &String::from_iter(address.member().0.map(|name| format!(" in the member {name}")));
    let Some(new) = new.as_deref() else { return format!("removes {title}") };
    let is_deleting = |object: &Value| object["metadata"].get("deletionTimestamp").is_some();
    let verb = match old {
        None => "creates",
        Some(old) if is_deleting(new) && !is_deleting(old) => "starts to delete",
        Some(_) => "changes",
    };
    let [before, after] = [old.unwrap_or(&Value::Null), new].map(fields);
    // Compare a Secret's real values, but print them hidden.
    let shown = fields(&naming::presentable(new, address.is_secret()));
    let set = after.iter().filter(|(path, value)| before.get(*path) != Some(value));
    let set = set.map(|(path, _)| {
        format!("{path} = {}", shown.get(path).map(|value| shortened(value)).unwrap_or_default())
    });
    let removed =
        before.keys().filter(|path| !after.contains_key(*path)).map(|path| format!("{path} is removed"));
    let mut changes = Vec::from_iter(set.chain(removed));
    if changes.len() > MOST_FIELDS {
        let more = changes.split_off(MOST_FIELDS).len();
        changes.push(format!("and {more} more"));
    }
    format!("{verb} {title}{}{}", if changes.is_empty() { "" } else { ": " }, changes.join(", "))
}

/// Flattens an object into its values, keyed by path. Each condition counts as one value, and so does the list of
/// owners.
fn fields(object: &Value) -> BTreeMap<String, String> {
    fn walk(path: &str, value: &Value, found: &mut BTreeMap<String, String>) {
        let items = value.as_array().into_iter().flatten();
        match value {
            _ if NOISE.contains(&path) || path == "metadata.managedFields" || value.is_null() => {}
            Value::Object(members) => {
                members.iter().for_each(|(name, member)| {
                    walk(format!("{path}.{name}").trim_start_matches('.'), member, found)
                });
            }
            Value::Array(_) if path.ends_with("conditions") => found.extend(items.map(|condition| {
                let [type_, status, reason] =
                    ["/type", "/status", "/reason"].map(|pointer| text_at(condition, pointer));
                (type_.to_owned(), format!("{status} ({reason})"))
            })),
            Value::Array(_) if path.ends_with("ownerReferences") => {
                let owners =
                    items.map(|owner| format!("{} {}", text_at(owner, "/kind"), text_at(owner, "/name")));
                found.insert("owner".into(), Vec::from_iter(owners).join(" and "));
            }
            value => drop(found.insert(path.to_owned(), value.to_string())),
        }
    }
    let mut found = BTreeMap::new();
    walk("", object, &mut found);
    found
}

fn shortened(value: &str) -> String {
    match value.char_indices().nth(LONGEST_VALUE) {
        Some((end, _)) => format!("{}...", &value[..end]),
        None => value.to_owned(),
    }
}
