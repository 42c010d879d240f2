//! Filling in the times and generations of conditions, wherever they stand in a status.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Map, Value, json};

use super::entries::best_matches;
use crate::{
    diff::{FieldSet, PathElement, Schema},
    types::{
        HashSet,
        conditions::{GENERATION, TIME, UNSTAMPED_TEXT, is_condition},
    },
};

/// Fills in the time and generation that [`Conditions::with`](crate::Conditions::with) leaves unset. A condition whose
/// status equals the stored status keeps its stored transition time.
pub(super) struct Stamper<'a> {
    now: &'a Time,
    generation: Option<i64>,
    pub(super) has_stamped: bool,
    /// Whether a stored condition has no `observedGeneration`, so that the kind may lack that field.
    pub(super) may_lack_generation: bool,
    /// Whether the schema lacks a field that a condition would have had.
    pub(super) has_left_out_a_field: bool,
}

impl<'a> Stamper<'a> {
    pub(super) fn new(now: &'a Time, generation: Option<i64>) -> Self {
        let (has_stamped, may_lack_generation, has_left_out_a_field) = Default::default();
        Self { now, generation, has_stamped, may_lack_generation, has_left_out_a_field }
    }

    /// Stamps every condition in `members`. `stored` is the stored version of that map. `known` and `schema` give the
    /// keys of its lists.
    pub(super) fn stamp_members(
        &mut self,
        members: &mut Map<String, Value>,
        stored: &Value,
        known: Option<&FieldSet>,
        schema: Option<Schema>,
    ) {
        if is_condition(members) {
            return self.stamp(members, stored, schema);
        }
        for (name, member) in members.iter_mut().filter(|(_, member)| has_a_condition(member)) {
            let (known, schema) =
                (known.and_then(|known| known.field(name)), schema.map(|schema| schema.field(name)));
            match member {
                Value::Object(members) => self.stamp_members(members, &stored[name], known, schema),
                Value::Array(items) => {
                    self.stamp_items(items, stored[name].as_array().map_or(&[], Vec::as_slice), known, schema)
                }
                _ => {}
            }
        }
    }

    fn stamp_items(
        &mut self,
        items: &mut [Value],
        stored: &[Value],
        known: Option<&FieldSet>,
        schema: Option<Schema>,
    ) {
        let keys = known.and_then(FieldSet::list_keys).or_else(|| schema?.list_keys());
        let types = HashSet::<_>::from_iter(
            items.iter().filter(|item| item.get(TIME).is_some()).map(|item| item["type"].as_str()),
        );
        // A list that repeats a condition type is a history, in which the times that the hook gives are kept.
        let is_history =
            keys.is_none() && items.iter().all(|item| item.get(TIME).is_some()) && types.len() < items.len();
        let keys = keys.or_else(|| (types.len() == items.len()).then(|| vec!["type".into()]));
        let positions = match &keys {
            Some(keys) => {
                items.iter().map(|item| PathElement::of_item(item, keys).position_in(stored)).collect()
            }
            None => best_matches(items, stored, |_| true),
        };
        for (item, position) in items.iter_mut().zip(positions) {
            let known = known
                .zip(keys.as_ref())
                .and_then(|(known, keys)| known.child(&PathElement::of_item(item, keys)));
            if let Value::Object(members) = item
                && (!is_history || members.get(TIME).is_some_and(is_unset_time))
            {
                let stored = position.and_then(|at| stored.get(at)).unwrap_or(&Value::Null);
                self.stamp_members(members, stored, known, schema.map(Schema::items));
            }
        }
    }

    fn stamp(&mut self, condition: &mut Map<String, Value>, stored: &Value, schema: Option<Schema>) {
        let is_unstamped = condition.get(TIME).is_some_and(is_unset_time);
        let is_same = ["type", "status"].iter().all(|name| stored.get(name) == condition.get(*name));
        // An earlier release stored conditions inside lists with no stamp.
        let kept = stored.get(TIME).filter(|time| is_same && !is_unset_time(time)).cloned();
        condition
            .extend(kept.or_else(|| is_unstamped.then(|| json!(self.now))).map(|time| (TIME.into(), time)));
        if !is_unstamped {
            return;
        }
        condition.extend(self.generation.map(|generation| (GENERATION.into(), generation.into())));
        self.has_stamped |= self.generation.is_some();
        self.may_lack_generation |=
            self.generation.is_some() && stored.is_object() && stored.get(GENERATION).is_none();
        let fields = condition.len();
        condition.retain(|name, _| !schema.is_some_and(|schema| schema.lacks_field(name)));
        self.has_left_out_a_field |= condition.len() < fields;
    }
}

fn is_unset_time(time: &Value) -> bool {
    *time == UNSTAMPED_TEXT
}

pub(super) fn has_a_condition(value: &Value) -> bool {
    match value {
        Value::Object(members) => members.contains_key(TIME) || members.values().any(has_a_condition),
        Value::Array(items) => items.iter().any(has_a_condition),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{
        Conditions,
        diff::{compare::compare, unchanged},
        testing::seeded,
    };

    const OLD: &str = "2020-01-01T00:00:00Z";
    const NOW: &str = "2030-01-01T00:00:00Z";

    fn stamped(mut status: Value, stored: &Value) -> Value {
        let now = Time(NOW.parse().unwrap());
        Stamper::new(&now, Some(7)).stamp_members(status.as_object_mut().unwrap(), stored, None, None);
        status
    }

    fn ready(is_ready: bool) -> Conditions {
        Conditions::new().with("Ready", is_ready, "A", "")
    }

    #[test]
    fn the_transition_time_moves_only_with_the_status() {
        let stored = json!({"conditions": [{"type": "Ready", "status": "True", TIME: OLD}]});
        let [same, changed] = [true, false]
            .map(|is_ready| stamped(json!({"conditions": ready(is_ready)}), &stored)["conditions"][0].take());
        assert_eq!([&same[TIME], &changed[TIME], &same[GENERATION]], [&json!(OLD), &json!(NOW), &json!(7)]);
    }

    #[test]
    fn a_history_keeps_the_times_that_the_hook_gives() {
        let entry = |time| json!({"type": "Ready", "status": "True", TIME: time});
        let status = json!({"history": [entry(OLD), entry("2021-01-01T00:00:00Z")]});
        assert_eq!(
            stamped(status.clone(), &json!({"history": [entry("2019-01-01T00:00:00Z"), entry(OLD)]})),
            status
        );
    }

    #[test]
    fn an_entry_of_an_atomic_list_keeps_its_times_when_another_comes_before_it() {
        let parent =
            |name| json!({"parentRef": {"name": name}, "controllerName": "ours", "conditions": ready(true)});
        let mut stored = json!({"parents": [parent("b")]});
        stored["parents"][0]["conditions"][0][TIME] = json!(OLD);
        let status = stamped(json!({"parents": [parent("a"), parent("b")]}), &stored);
        assert_eq!([0, 1].map(|at| status["parents"][at]["conditions"][0][TIME].clone()), [NOW, OLD]);
    }

    /// A hook's status with one or two conditions, and the generation that it was worked out for.
    fn some_status() -> impl Strategy<Value = (Value, Option<i64>)> {
        let types = prop::sample::subsequence(vec!["Ready", "Synced"], 1..=2).prop_shuffle();
        let (flags, generation) = (any::<[bool; 3]>(), prop::option::weighted(0.8, 1..3i64));
        (types, flags, generation).prop_map(|(types, [is_true, is_explained, has_address], generation)| {
            let message = if is_explained { "why" } else { "" };
            let conditions =
                types.into_iter().fold(Conditions::new(), |all, name| all.with(name, is_true, "A", message));
            let mut status = json!({"conditions": conditions});
            if has_address {
                status["address"] = json!("10.0.0.1");
            }
            (status, generation)
        })
    }

    /// What an apply of `value` owns, if its lists are keyed by `type`.
    fn fields_of(value: &Value) -> FieldSet {
        let members = value.as_object().into_iter().flatten();
        let items = value.as_array().into_iter().flatten();
        let members = members.map(|(name, member)| (PathElement::field(name), fields_of(member)));
        members
            .chain(items.map(|item| (PathElement::of_item(item, &["type".into()]), fields_of(item))))
            .collect()
    }

    proptest! {
        #![proptest_config(seeded(3000))]

        #[test]
        fn the_quick_proof_agrees_with_stamping_and_comparing(
            earlier in some_status(), later in prop::option::of(some_status()), foreign_at in prop::option::of(0..2usize),
        ) {
            let stamped_at = |time: &str, (mut status, generation): (Value, Option<i64>), stored: &Value| {
                let now = Time(time.parse().unwrap());
                Stamper::new(&now, generation).stamp_members(status.as_object_mut().unwrap(), stored, None, None);
                json!({"status": status})
            };
            let mut stored = stamped_at(OLD, earlier.clone(), &Value::Null);
            let owned = fields_of(&stored);
            if let Some(position) = foreign_at {
                let foreign = json!({"type": "Other", "status": "True", TIME: OLD});
                stored["status"]["conditions"].as_array_mut().unwrap().insert(position, foreign);
            }
            let later = later.unwrap_or(earlier);
            let is_proven = unchanged::has_status(&stored.to_string(), &later.0, later.1, &owned);
            let desired = stamped_at(NOW, later, &stored["status"]);
            prop_assert_eq!(is_proven, compare(&desired, &stored, &owned).is_empty());
        }
    }
}
