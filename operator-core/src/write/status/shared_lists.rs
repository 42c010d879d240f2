//! Keeping other controllers' entries in the atomic lists of a status.
//!
//! A write replaces such a list whole, and `managedFields` name only its last writer. So we recognize our conditions by
//! their type, and our other entries by a rule that the hook gives.

use std::{borrow::Cow, sync::Arc};

use serde_json::{Map, Value};

use super::{
    entries::{best_matches, in_stored_order, prefixed_types, restates},
    plan::{Obstacle, Planner},
};
use crate::{
    diff::{FieldPath, FieldSet, PathElement},
    types::{Digest, conditions::CONDITIONS},
};

/// A list in a status, and the rule that says which of its entries are ours.
#[derive(Clone)]
pub(crate) struct SharedList {
    /// The field names on the path from the status to the list.
    pub(crate) names: Vec<String>,
    pub(crate) is_ours: Arc<dyn Fn(&Value) -> bool + Send + Sync>,
}

impl SharedList {
    /// Visits the list in `status`, once for each item of any list on the way to it.
    pub(crate) fn visit(&self, status: &mut Value, visit: &mut impl FnMut(&mut Vec<Value>)) {
        fn descend(value: &mut Value, names: &[String], visit: &mut impl FnMut(&mut Vec<Value>)) {
            match (value, names.split_first()) {
                (Value::Array(entries), None) => visit(entries),
                (Value::Array(items), Some(_)) => {
                    items.iter_mut().for_each(|item| descend(item, names, visit))
                }
                (value, Some((name, rest))) => {
                    value.get_mut(name).into_iter().for_each(|member| descend(member, rest, visit))
                }
                (_, None) => {}
            }
        }
        descend(status, &self.names, visit);
    }
}

/// `status` without the entries that `rules` give to others.
pub(super) fn only_our_entries<'s>(status: &'s Value, rules: &[SharedList]) -> Cow<'s, Value> {
    let mut status = Cow::Borrowed(status);
    for rule in rules {
        rule.visit(status.to_mut(), &mut |entries| entries.retain(|entry| (rule.is_ours)(entry)));
    }
    status
}

/// Walks a desired status alongside the stored one, and collects the lists that are shared with other controllers.
pub(super) struct Sharing<'a> {
    planner: &'a Planner<'a>,
    /// The lists that must be written whole, with others' entries in their places.
    pub(super) lists: Vec<(FieldPath, Vec<Value>)>,
    /// The conditions that we set in lists that may be atomic.
    pub(super) conditions: Vec<Digest>,
    pub(super) shares_by_rule: bool,
}

impl<'a> Sharing<'a> {
    pub(super) fn new(planner: &'a Planner<'a>) -> Self {
        Self { planner, lists: Vec::new(), conditions: Vec::new(), shares_by_rule: false }
    }

    /// Adds to `desired`, which is the map at `path`, the entries of `stored` that a write would otherwise drop.
    pub(super) fn keep_others_entries(
        &mut self,
        path: &FieldPath,
        desired: &mut Map<String, Value>,
        stored: &Value,
    ) -> Result<(), Obstacle> {
        let owned = self.planner.fields.owned.at(path);
        let members = stored.as_object().into_iter().flatten();
        for (name, stored) in members.filter(|(_, member)| member.is_object() || member.is_array()) {
            let path = path.join(PathElement::field(name));
            let is_desired = desired.contains_key(name);
            if !is_desired
                && owned.and_then(|owned| owned.field(name)).is_none()
                && self.rule_for(&path).is_none()
            {
                continue;
            }
            let lists_before = self.lists.len();
            let empty = || if stored.is_array() { Value::Array(Vec::new()) } else { Map::new().into() };
            match (desired.entry(name).or_insert_with(empty), stored) {
                (Value::Object(desired), _) => self.keep_others_entries(&path, desired, stored)?,
                (Value::Array(desired), Value::Array(stored)) => self.in_list(&path, desired, stored)?,
                _ => {}
            }
            if !is_desired && self.lists.len() == lists_before {
                desired.remove(name);
            }
        }
        Ok(())
    }

    fn in_list(
        &mut self,
        path: &FieldPath,
        desired: &mut Vec<Value>,
        stored: &[Value],
    ) -> Result<(), Obstacle> {
        let Planner { fields, schema, earlier_conditions, guards_every_list, .. } = self.planner;
        let is_all_ours = |owned: &FieldSet| owned.at(path).is_some_and(FieldSet::is_leaf);
        if let Some(rule) = self.rule_for(path) {
            let has_others = !stored.iter().all(|entry| (rule.is_ours)(entry));
            self.conditions
                .extend(desired.iter().flat_map(prefixed_types).map(|type_| condition_id(path, type_)));
            if has_others || !(stored.is_empty() || is_all_ours(&fields.applied)) {
                self.shares_by_rule |= has_others | self.keep_others_conditions(path, desired, stored, rule);
                self.share(path, desired, stored, |entry| (rule.is_ours)(entry));
            }
            return Ok(());
        }
        let keys = fields.of_operator.at(path).and_then(FieldSet::list_keys);
        if let Some(keys) = keys.or_else(|| schema.as_ref()?.root().at(path).list_keys()) {
            return self.in_items(path, desired, stored, &keys);
        }
        let (is_known_atomic, item_schema) =
            (schema.is_some(), schema.map(|schema| schema.root().at(path).items()));
        // A patch that shares one list by a rule also owns the other lists that it has changed.
        let has_other_rules = !self.planner.write.shared_lists.is_empty();
        let is_ours_alone = is_all_ours(if has_other_rules { &fields.owned } else { &fields.unshared });
        if path.names().next_back() == Some(CONDITIONS) {
            let id_of =
                |condition: &Value| condition_id(path, condition["type"].as_str().unwrap_or_default());
            let ours = Vec::from_iter(desired.iter().map(id_of));
            let is_ours = |condition: &Value| {
                ours.contains(&id_of(condition)) || earlier_conditions.contains(&id_of(condition))
            };
            // We apply such a list only while it has nothing but our own conditions.
            if !(is_all_ours(&fields.applied) || stored.iter().all(is_ours)) {
                is_known_atomic.then_some(()).ok_or(Obstacle::UnknownSchema)?;
                self.share(path, desired, stored, is_ours);
            }
            self.conditions.extend(ours);
        } else if !is_ours_alone
            && !stored.iter().all(|entry| desired.iter().any(|ours| restates(ours, entry, item_schema)))
        {
            // If the list is keyed after all, there may be shared lists inside its items.
            is_known_atomic.then_some(()).ok_or(Obstacle::UnknownSchema)?;
            if *guards_every_list {
                return Err(Obstacle::ForeignEntries(path.clone()));
            }
        } else if !is_known_atomic
            && !is_ours_alone
            && stored.iter().any(|entry| entry.get(CONDITIONS).is_some())
        {
            return Err(Obstacle::UnknownSchema);
        }
        Ok(())
    }

    /// Adds to our entries the conditions that others have put in them, and returns whether there are any.
    fn keep_others_conditions(
        &self,
        path: &FieldPath,
        desired: &mut [Value],
        stored: &[Value],
        rule: &SharedList,
    ) -> bool {
        let is_theirs = |type_: &&str| {
            let id = condition_id(path, type_);
            !(self.conditions.contains(&id) || self.planner.earlier_conditions.contains(&id))
        };
        let mut has_kept = false;
        for (position, entry) in best_matches(desired, stored, &*rule.is_ours).into_iter().zip(desired) {
            let Some(stored) = position.and_then(|at| stored.get(at)) else { continue };
            let theirs = Vec::from_iter(prefixed_types(stored).filter(is_theirs));
            if let (false, Some(conditions)) = (theirs.is_empty(), stored[CONDITIONS].as_array()) {
                let is_ours = |condition: &Value| !theirs.iter().any(|type_| condition["type"] == *type_);
                let ours = entry[CONDITIONS].as_array().cloned().unwrap_or_default();
                entry[CONDITIONS] = in_stored_order(conditions, is_ours, ours).into();
                has_kept = true;
            }
        }
        has_kept
    }

    /// The server merges a keyed list itself, but not the atomic lists inside its items.
    fn in_items(
        &mut self,
        path: &FieldPath,
        desired: &mut [Value],
        stored: &[Value],
        keys: &[String],
    ) -> Result<(), Obstacle> {
        for item in desired.iter_mut().filter(|item| {
            item.as_object()
                .is_some_and(|members| members.values().any(|member| member.is_array() || member.is_object()))
        }) {
            let stored = PathElement::of_item(item, keys).position_in(stored).and_then(|at| stored.get(at));
            if let (Value::Object(members), Some(stored)) = (item, stored) {
                self.keep_others_entries(&path.join(PathElement::of_item(stored, keys)), members, stored)?;
            }
        }
        Ok(())
    }

    fn share(
        &mut self,
        path: &FieldPath,
        desired: &mut Vec<Value>,
        stored: &[Value],
        is_ours: impl Fn(&Value) -> bool,
    ) {
        *desired = in_stored_order(stored, is_ours, std::mem::take(desired));
        self.lists.push((path.clone(), desired.clone()));
    }

    fn rule_for(&self, path: &FieldPath) -> Option<&'a SharedList> {
        self.planner.write.shared_lists.iter().find(|rule| path.names().skip(1).eq(&rule.names))
    }
}

fn condition_id(list: &FieldPath, type_: &str) -> Digest {
    Digest::of((list.to_string(), type_))
}
