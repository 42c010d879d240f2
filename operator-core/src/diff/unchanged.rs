//! A quick proof that an apply would change nothing.
//!
//! Most applies are of that sort. So the stored JSON is checked as it is read, and no tree of it is built. If the
//! proof fails, nothing follows from that, and [`compare`](super::compare::compare) decides.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use super::{
    field_set::FieldSet,
    path::{position_of_item, single_text_key},
};
use crate::types::{
    BorrowedStr,
    conditions::{CONDITIONS, GENERATION, TIME, UNSTAMPED_TEXT, is_condition},
};

/// Whether `owned` has exactly the fields of `desired`, and the JSON `stored` has the same values for them. If
/// `metadata` is given, it takes the place of the metadata in `desired`.
pub(crate) fn has_object(stored: &str, desired: &Value, metadata: Option<&Value>, owned: &FieldSet) -> bool {
    let replaced = metadata.map(|metadata| ("metadata", metadata));
    Expected { replaced, ..Expected::new(desired, owned, None) }.is_met_by(stored)
}

/// The same for a status. A condition that the hook has given no `lastTransitionTime` matches any stored time, and
/// must be stored with `generation` as its `observedGeneration`.
///
/// Conditions in an atomic list are never proven unchanged. `managedFields` do not show which of them are ours, so the
/// full comparison has to remember that.
pub(crate) fn has_status(stored: &str, status: &Value, generation: Option<i64>, owned: &FieldSet) -> bool {
    let (nothing, generation) = (Value::Object(Map::new()), generation.map(Value::from));
    let stamp = Stamp { generation: generation.as_ref() };
    Expected { replaced: Some(("status", status)), ..Expected::new(&nothing, owned, Some(stamp)) }
        .is_met_by(stored)
}

/// What a write fills into a condition, besides the time.
#[derive(Clone, Copy)]
struct Stamp<'a> {
    generation: Option<&'a Value>,
}

/// Reads one stored value to its end, and tells whether it is the desired one.
#[derive(Clone, Copy)]
struct Expected<'a> {
    desired: &'a Value,
    /// What we own of the value. It is a leaf if the value is atomic, or lies inside an atomic value.
    owned: &'a FieldSet,
    /// How conditions are filled in, or `None` if the value is not part of a status.
    stamp: Option<Stamp<'a>>,
    /// A member that is added to `desired`, or replaces one of its members.
    replaced: Option<(&'a str, &'a Value)>,
    /// The keys of a list item that `desired` leaves to their defaults. They tell our item from another manager's.
    defaulted_keys: Option<&'a Map<String, Value>>,
}

/// A desired item of a keyed list or of a set.
struct OwnedItem<'a> {
    owned: &'a FieldSet,
    defaulted_keys: Map<String, Value>,
}

impl<'a> Expected<'a> {
    fn new(desired: &'a Value, owned: &'a FieldSet, stamp: Option<Stamp<'a>>) -> Self {
        Self { desired, owned, stamp, replaced: None, defaulted_keys: None }
    }

    fn is_met_by(self, stored: &str) -> bool {
        !self.owned.is_leaf()
            && self.deserialize(&mut serde_json::Deserializer::from_str(stored)).unwrap_or(false)
    }

    fn is_scalar(self, is_equal: bool) -> bool {
        is_equal && self.owned.is_leaf()
    }

    /// What we own of each item of `desired`. `None` unless we own exactly those items.
    fn owned_items(self, desired: &[Value]) -> Option<Vec<OwnedItem<'a>>> {
        let mut items = Vec::with_capacity(desired.len());
        for (spelling, owned) in self.owned.children() {
            let position = position_of_item(spelling, desired)?;
            let is_given = |name: &str| desired[position].get(name).is_some();
            let mut defaulted_keys = match (single_text_key(spelling), spelling.strip_prefix("k:")) {
                (Some((name, _)), _) if is_given(name) => Map::new(),
                (_, Some(key)) => serde_json::from_str(key).ok()?,
                (_, None) => Map::new(),
            };
            defaulted_keys.retain(|name, _| !is_given(name));
            items.push((position, OwnedItem { owned, defaulted_keys }));
        }
        items.sort_unstable_by_key(|(position, _)| *position);
        let has_each_once = items.iter().map(|(position, _)| *position).eq(0..desired.len());
        has_each_once.then(|| items.into_iter().map(|(_, item)| item).collect())
    }
}

impl<'de> DeserializeSeed<'de> for Expected<'_> {
    type Value = bool;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<bool, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Expected<'_> {
    type Value = bool;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any JSON")
    }

    fn visit_unit<E: Error>(self) -> Result<bool, E> {
        Ok(self.is_scalar(self.desired.is_null()))
    }

    fn visit_bool<E: Error>(self, stored: bool) -> Result<bool, E> {
        Ok(self.is_scalar(*self.desired == stored))
    }

    fn visit_i64<E: Error>(self, stored: i64) -> Result<bool, E> {
        Ok(self.is_scalar(*self.desired == stored))
    }

    fn visit_u64<E: Error>(self, stored: u64) -> Result<bool, E> {
        Ok(self.is_scalar(*self.desired == stored))
    }

    fn visit_f64<E: Error>(self, stored: f64) -> Result<bool, E> {
        Ok(self.is_scalar(self.desired.is_f64() && *self.desired == stored))
    }

    fn visit_str<E: Error>(self, stored: &str) -> Result<bool, E> {
        let needs_a_time = self.stamp.is_some() && stored == UNSTAMPED_TEXT;
        Ok(self.is_scalar(*self.desired == stored) && !needs_a_time)
    }

    fn visit_seq<Items: SeqAccess<'de>>(self, mut stored: Items) -> Result<bool, Items::Error> {
        let Some(desired) = self.desired.as_array() else {
            return IgnoredAny.visit_seq(stored).map(|_| false);
        };
        if self.owned.is_leaf() {
            for item in desired {
                match stored.next_element_seed(Self::new(item, FieldSet::EMPTY, self.stamp))? {
                    Some(true) => {}
                    Some(false) => return IgnoredAny.visit_seq(stored).map(|_| false),
                    None => return Ok(false),
                }
            }
            let has_more = stored.next_element::<IgnoredAny>()?.is_some();
            return if has_more { IgnoredAny.visit_seq(stored).map(|_| false) } else { Ok(true) };
        }
        let Some(owned_items) = self.owned_items(desired) else {
            return IgnoredAny.visit_seq(stored).map(|_| false);
        };
        for (item, OwnedItem { owned, defaulted_keys }) in desired.iter().zip(&owned_items) {
            let expected =
                Expected { defaulted_keys: Some(defaulted_keys), ..Expected::new(item, owned, self.stamp) };
            // Other managers' items may stand between ours.
            loop {
                match stored.next_element_seed(expected)? {
                    Some(true) => break,
                    Some(false) => {}
                    None => return Ok(false),
                }
            }
        }
        IgnoredAny.visit_seq(stored).map(|_| true)
    }

    fn visit_map<Members: MapAccess<'de>>(self, mut stored: Members) -> Result<bool, Members::Error> {
        let Some(desired) = self.desired.as_object() else {
            return IgnoredAny.visit_map(stored).map(|_| false);
        };
        let is_atomic = self.owned.is_leaf();
        let stamp = self.stamp.filter(|_| {
            !is_atomic
                && desired.get(TIME).is_some_and(|time| *time == UNSTAMPED_TEXT)
                && is_condition(desired)
        });
        let replaced = self.replaced.or_else(|| Some((GENERATION, stamp?.generation?)));
        let wanted =
            desired.len() + usize::from(replaced.is_some_and(|(name, _)| !desired.contains_key(name)));
        let mut is_same = is_atomic || self.owned.children().count() == wanted;
        let mut missing = wanted + self.defaulted_keys.map_or(0, Map::len);
        while is_same && let Some(BorrowedStr(name)) = stored.next_key()? {
            let owned = if is_atomic { Some(FieldSet::EMPTY) } else { self.owned.field(&name) };
            let member = |owned| match replaced {
                Some((replaced, member)) if replaced == name => Some((member, owned)),
                _ => Some((desired.get(&*name)?, owned)),
            };
            let key = || Some((self.defaulted_keys?.get(&*name)?, FieldSet::EMPTY));
            let Some((member, owned)) = owned.and_then(member).or_else(key) else {
                stored.next_value::<IgnoredAny>()?;
                is_same = !is_atomic;
                continue;
            };
            is_same = match stamp {
                Some(_) if name == TIME => {
                    stored.next_value::<Option<BorrowedStr>>()?.is_some_and(|time| time.0 != UNSTAMPED_TEXT)
                }
                _ => stored.next_value_seed(Self::new(member, owned, self.stamp))?,
            };
            is_same &= !(self.stamp.is_some() && name == CONDITIONS && owned.is_leaf());
            missing = missing.wrapping_sub(1);
        }
        if is_same { Ok(missing == 0) } else { IgnoredAny.visit_map(stored).map(|_| false) }
    }
}
