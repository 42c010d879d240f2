//! A set of paths in an object, as `managedFields` store it.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use crate::model::schema::Schema;

/// A tree whose edges are the steps of the paths: `f:` and a field's name, `k:` and an item's keys, or `v:` and a
/// value.
#[derive(Clone, Default, PartialEq)]
pub(super) struct FieldSet {
    /// Whether the path to this node is in the set.
    pub(super) is_member: bool,
    /// No set in here is empty.
    pub(super) below: BTreeMap<String, FieldSet>,
}

impl FieldSet {
    pub(super) fn member(is_member: bool) -> Self {
        Self { is_member, below: BTreeMap::new() }
    }

    /// The set of these paths, each of which is the names of fields with dots in between.
    pub(super) fn of_paths<'a>(paths: impl IntoIterator<Item = &'a str>) -> Self {
        let mut set = Self::default();
        for path in paths {
            let node = path
                .split('.')
                .fold(&mut set, |node, name| node.below.entry(format!("f:{name}")).or_default());
            node.is_member = true;
        }
        set
    }

    pub(super) fn from_json(json: &Value) -> Self {
        let mut set = Self::default();
        for (step, below) in json.as_object().into_iter().flatten() {
            if step == "." {
                set.is_member = true;
            } else {
                let below = Self::from_json(below);
                set.put(step, if below.is_empty() { Self::member(true) } else { below });
            }
        }
        set
    }

    pub(super) fn to_json(&self) -> Value {
        let mut json = Map::from_iter(self.below.iter().map(|(step, below)| (step.clone(), below.to_json())));
        if self.is_member && !json.is_empty() {
            json.insert(".".into(), json!({}));
        }
        json.into()
    }

    pub(super) fn is_empty(&self) -> bool {
        !self.is_member && self.below.is_empty()
    }

    pub(super) fn put(&mut self, step: &str, below: Self) {
        if !below.is_empty() {
            self.below.insert(step.into(), below);
        }
    }

    pub(super) fn add(&mut self, other: &Self) {
        self.is_member |= other.is_member;
        other.below.iter().for_each(|(step, theirs)| self.below.entry(step.clone()).or_default().add(theirs));
    }

    pub(super) fn remove(&mut self, other: &Self) {
        self.is_member &= !other.is_member;
        self.below.retain(|step, ours| {
            other.below.get(step).into_iter().for_each(|theirs| ours.remove(theirs));
            !ours.is_empty()
        });
    }

    /// Removes the paths of `other`, and every path below them.
    pub(super) fn remove_trees(&mut self, other: &Self) {
        self.below.retain(|step, ours| {
            let Some(theirs) = other.below.get(step) else { return true };
            ours.remove_trees(theirs);
            !theirs.is_member && !ours.is_empty()
        });
    }

    pub(super) fn intersection(&self, other: &Self) -> Self {
        let mut both = Self::member(self.is_member && other.is_member);
        for (step, ours) in &self.below {
            both.put(step, other.below.get(step).map(|theirs| ours.intersection(theirs)).unwrap_or_default());
        }
        both
    }

    /// Adds each field that the schema names and that has a member below it. A struct then counts as owned by whoever
    /// owns a field in it, and so goes with the last of them.
    pub(super) fn with_structs(mut self, schema: &Schema) -> Self {
        self.add_structs(schema);
        self
    }

    fn add_structs(&mut self, schema: &Schema) {
        for (step, below) in &mut self.below {
            match step.strip_prefix("f:") {
                Some(name) => {
                    below.is_member |= schema.resolved().properties.contains_key(name);
                    schema.member(name).into_iter().for_each(|member| below.add_structs(member));
                }
                None => below.add_structs(schema.item()),
            }
        }
    }

    /// Each path as the API server prints it, such as `.spec.ports[name="http"].port`.
    pub(super) fn paths(&self) -> Vec<String> {
        let below = self.below.iter().flat_map(|(step, below)| {
            let step = print_step(step);
            below.paths().into_iter().map(move |rest| format!("{step}{rest}"))
        });
        self.is_member.then(String::new).into_iter().chain(below).collect()
    }
}

pub(super) fn print_step(step: &str) -> String {
    match step.split_once(':') {
        Some(("k", keys)) => {
            let keys: BTreeMap<String, Value> = serde_json::from_str(keys).unwrap_or_default();
            format!(
                "[{}]",
                Vec::from_iter(keys.iter().map(|(name, value)| format!("{name}={value}"))).join(",")
            )
        }
        Some(("v", value)) => format!("[={value}]"),
        _ => format!(".{}", step.trim_start_matches("f:")),
    }
}
