//! Matches the items of a list after a hook ran to the items before, so that fields which the Rust type lacks stay with
//! their item.

use std::collections::VecDeque;

use serde_json::Value;

use crate::types::HashMap;

/// For each item of `after`, returns its index in `before`, or `None` if it is new. `sent` has the items of `before` as
/// the API server sent them.
///
/// Returns `None` if the match is ambiguous and a wrong guess would lose fields.
pub(super) fn origins(sent: &[Value], before: &[Value], after: &[Value]) -> Option<Vec<Option<usize>>> {
    // A name that several items share, as mounts of one volume do, cannot identify an item.
    let is_shared = |name: &&Value| {
        [before, after]
            .iter()
            .any(|items| items.iter().filter(|item| item.get("name") == Some(name)).count() > 1)
    };
    let shared = before.iter().filter_map(|item| item.get("name")).filter(is_shared).collect();
    let mut pairing = Pairing {
        before,
        after,
        shared,
        origins: vec![None; after.len()],
        is_taken: vec![false; before.len()],
    };
    let in_place = |pairing: &mut Pairing, is_same: fn(&Value, &Value) -> bool| {
        (0..after.len())
            .filter(|at| before.len() == after.len() && is_same(&before[*at], &after[*at]))
            .for_each(|at| pairing.pair(at, at));
    };
    in_place(&mut pairing, |old, new| old == new);
    pairing.pair_by(|_, item| Some(item.to_string()));
    pairing.pair_by(|pairing, item| Some(pairing.name_of(item)?.to_string()));
    in_place(&mut pairing, is_renamed);
    pairing.pair_the_most_alike();

    // As in Kubernetes, an item with a new name is a new item.
    let (old, new) = pairing.rest();
    let hides_fields = |at: &usize| has_more(&sent[*at], &before[*at]);
    if old.len() == new.len() {
        old.iter().zip(new).for_each(|(old, new)| pairing.pair(*old, new));
    } else if !new.is_empty() && old.iter().any(hides_fields) {
        return None;
    }
    // Two items may differ only in fields that the type lacks. If one was removed or changed, there is no telling
    // which.
    let is_in_doubt = |at: usize| {
        let is_kept = pairing
            .origins
            .iter()
            .zip(after)
            .any(|(origin, item)| *origin == Some(at) && *item == before[at]);
        !is_kept
            && (0..before.len()).any(|twin| {
                before[twin] == before[at] && sent[twin] != sent[at] && after.contains(&before[twin])
            })
    };
    (before.len() == after.len() || !(0..before.len()).any(is_in_doubt)).then_some(pairing.origins)
}

struct Pairing<'a> {
    before: &'a [Value],
    after: &'a [Value],
    /// The names that several items have.
    shared: Vec<&'a Value>,
    origins: Vec<Option<usize>>,
    is_taken: Vec<bool>,
}

impl Pairing<'_> {
    fn pair(&mut self, old: usize, new: usize) {
        if !self.is_taken[old] && self.origins[new].is_none() {
            (self.origins[new], self.is_taken[old]) = (Some(old), true);
        }
    }

    /// Pairs the items that have equal keys, in list order.
    fn pair_by(&mut self, key_of: fn(&Self, &Value) -> Option<String>) {
        let mut places = HashMap::<_, VecDeque<_>>::default();
        for (old, item) in self.before.iter().enumerate().filter(|(old, _)| !self.is_taken[*old]) {
            key_of(self, item).into_iter().for_each(|key| places.entry(key).or_default().push_back(old));
        }
        for (new, item) in self.after.iter().enumerate() {
            if self.origins[new].is_none()
                && let Some(old) = key_of(self, item).and_then(|key| places.get_mut(&key)?.pop_front())
            {
                self.pair(old, new);
            }
        }
    }

    /// Pairs an old and a new item if each has more fields in common with the other than with any third item.
    fn pair_the_most_alike(&mut self) {
        let (old, new) = self.rest();
        let likeness = |old: usize, new: usize| {
            let fields = self.before[old].as_object().into_iter().flatten();
            fields
                .filter(|(name, value)| !value.is_null() && self.after[new].get(name) == Some(value))
                .count()
        };
        let pairs = Vec::from_iter(new.iter().filter_map(|&item| {
            let origin = sole_best(&old, |origin| likeness(origin, item))?;
            (sole_best(&new, |other| likeness(origin, other)) == Some(item)).then_some((origin, item))
        }));
        pairs.into_iter().for_each(|(old, new)| self.pair(old, new));
    }

    fn name_of<'v>(&self, item: &'v Value) -> Option<&'v Value> {
        item.get("name").filter(|name| !name.is_null() && !self.shared.contains(name))
    }

    /// Returns the indexes of the unpaired old items that have no unique name, and of all unpaired new items.
    fn rest(&self) -> (Vec<usize>, Vec<usize>) {
        let old = (0..self.before.len())
            .filter(|at| !self.is_taken[*at] && self.name_of(&self.before[*at]).is_none());
        let new = (0..self.after.len()).filter(|at| self.origins[*at].is_none());
        (old.collect(), new.collect())
    }
}

fn sole_best(places: &[usize], score: impl Fn(usize) -> usize) -> Option<usize> {
    let scores = Vec::from_iter(places.iter().map(|at| (score(*at), *at)));
    let (best, at) = *scores.iter().max().filter(|(best, _)| *best > 0)?;
    (scores.iter().filter(|(score, _)| *score == best).count() == 1).then_some(at)
}

/// Whether the items have fields other than `name`, and are equal in all of those fields.
fn is_renamed(old: &Value, new: &Value) -> bool {
    let rest = |item: &Value| {
        let mut fields = item.as_object().cloned().unwrap_or_default();
        fields.retain(|name, value| name != "name" && !value.is_null());
        Vec::from_iter(fields)
    };
    !rest(old).is_empty() && rest(old) == rest(new)
}

/// Whether `sent` has a field that the type does not show.
pub(super) fn has_more(sent: &Value, shown: &Value) -> bool {
    match sent {
        Value::Object(fields) => {
            fields.iter().any(|(name, value)| shown.get(name).is_none_or(|shown| has_more(value, shown)))
        }
        Value::Array(items) => items.iter().enumerate().any(|(at, item)| has_more(item, &shown[at])),
        _ => false,
    }
}
