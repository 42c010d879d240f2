//! Where a stored object differs from a desired one.
//!
//! An apply changes nothing if it sets exactly the fields that its manager owns, to the values that they have. The
//! manager's own field set shows how each list merges, so this needs no schema.

use serde_json::{Map, Value};

use super::{
    field_set::FieldSet,
    path::{FieldPath, PathElement, position_of_item},
};

/// One field that differs. The type has no `Debug`, because its values can be a Secret's data.
#[derive(Clone, PartialEq)]
pub(crate) struct Difference {
    pub(crate) path: FieldPath,
    pub(crate) mismatch: Mismatch,
    pub(crate) desired: Option<Value>,
    pub(crate) stored: Option<Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mismatch {
    /// We own the field, and it holds another value. Either we want a new one, or the server rewrote ours.
    Changed,
    /// We own the field, and it is not stored. The server or a webhook dropped it, or it is new in an atomic value.
    Missing,
    /// We want the field, and do not own it. It is new, or another writer has changed or removed it.
    Unowned,
    /// We own the field, and no longer want it.
    Unwanted,
}

/// The differences that an apply of `desired` would address, for the manager that owns `owned`.
pub(crate) fn compare(desired: &Value, stored: &Value, owned: &FieldSet) -> Vec<Difference> {
    let mut found = Differences::default();
    found.in_members(desired.as_object().unwrap_or(&Map::new()), Some(stored), owned);
    found.0
}

/// For a write that replaces `stored` with `desired`, whoever owns what. An absent field counts as
/// [unowned](Mismatch::Unowned), unless its value is one that the server may leave out.
pub(crate) fn compare_values(desired: &Value, stored: &Value) -> Vec<Difference> {
    let mut found = Differences::default();
    found.in_atomic(Some(desired), Some(stored));
    let absent = found.0.iter_mut().filter(|difference| difference.mismatch == Mismatch::Missing);
    absent
        .filter(|difference| !difference.desired.as_ref().is_some_and(is_zero))
        .for_each(|new| new.mismatch = Mismatch::Unowned);
    found.0
}

/// Whether an apply would take the last entry out of a map or a list that it still names.
///
/// The server then stores a null in a custom resource, or refuses that (kubernetes/kubernetes#135841).
pub(crate) fn empties_a_collection(desired: &Value, differences: &[Difference]) -> bool {
    let unwanted = differences.iter().filter(|difference| difference.mismatch == Mismatch::Unwanted);
    unwanted
        .filter_map(|difference| difference.path.split_last())
        .any(|(parent, _)| !parent.0.is_empty() && parent.get(desired).is_some_and(is_empty_collection))
}

/// Whether Go's `omitempty` omits this value.
pub(crate) fn is_zero(value: &Value) -> bool {
    is_empty_collection(value) || *value == false || *value == 0 || *value == ""
}

fn is_empty_collection(value: &Value) -> bool {
    value.as_object().is_some_and(Map::is_empty) || value.as_array().is_some_and(Vec::is_empty)
}

/// The first few paths, for a message.
pub(crate) fn name_fields<'d>(differences: impl IntoIterator<Item = &'d Difference>) -> String {
    const MAX_NAMED: usize = 3;
    let mut paths =
        Vec::from_iter(differences.into_iter().map(|it| format!("`{}`", it.path.without_values())));
    paths.dedup();
    let mut paths = paths.into_iter();
    let named = Vec::from_iter(paths.by_ref().take(MAX_NAMED)).join(", ");
    match paths.count() {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}

#[derive(Default)]
struct Differences(Vec<Difference>);

impl Differences {
    fn add(&mut self, mismatch: Mismatch, desired: Option<&Value>, stored: Option<&Value>) {
        let (desired, stored) = (desired.cloned(), stored.cloned());
        self.0.push(Difference { path: FieldPath::default(), mismatch, desired, stored });
    }

    /// Runs `look`, and prefixes `element` to the paths of the differences that it finds. Paths are built afterwards,
    /// so equal objects cause no allocation for them.
    fn under(&mut self, element: impl Fn() -> PathElement, look: impl FnOnce(&mut Self)) {
        let before = self.0.len();
        look(self);
        self.0.iter_mut().skip(before).for_each(|difference| difference.path.0.insert(0, element()));
    }

    fn in_value(&mut self, desired: &Value, stored: Option<&Value>, owned: Option<&FieldSet>) {
        match (desired, owned) {
            (_, Some(owned)) if owned.is_leaf() => self.in_atomic(Some(desired), stored),
            (Value::Object(desired), Some(owned)) => self.in_members(desired, stored, owned),
            (Value::Array(desired), Some(owned)) => self.in_items(desired, stored, owned),
            (Value::Object(desired), None) if !desired.is_empty() => {
                self.in_members(desired, stored, FieldSet::EMPTY)
            }
            _ => self.add(Mismatch::Unowned, Some(desired), stored),
        }
    }

    fn in_members(&mut self, desired: &Map<String, Value>, stored: Option<&Value>, owned: &FieldSet) {
        let stored = |name: &str| stored.and_then(|stored| stored.get(name));
        for (name, desired) in desired {
            let owned = owned.field(name);
            self.under(|| PathElement::field(name), |found| found.in_value(desired, stored(name), owned));
        }
        for name in owned.field_names().filter(|name| !desired.contains_key(*name)) {
            self.under(
                || PathElement::field(name),
                |found| found.add(Mismatch::Unwanted, None, stored(name)),
            );
        }
    }

    /// Others may own items in between, but ours must stand in the order that we give them.
    fn in_items(&mut self, desired: &[Value], stored: Option<&Value>, owned: &FieldSet) {
        let items = stored.and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
        // For each desired item that we own, where it is stored.
        let mut positions = vec![None; desired.len()];
        for (spelling, owned) in owned.children() {
            let stored_at = position_of_item(spelling, items);
            let stored = stored_at.and_then(|at| items.get(at));
            let matched = position_of_item(spelling, desired)
                .and_then(|at| desired.get(at).zip(positions.get_mut(at)))
                .filter(|(_, position)| position.is_none());
            self.under(
                || PathElement::parse(spelling),
                |found| match matched {
                    None => found.add(Mismatch::Unwanted, None, stored),
                    Some((desired, position)) => {
                        *position = Some(stored_at);
                        match stored {
                            None => found.add(Mismatch::Missing, Some(desired), None),
                            Some(_) => found.in_value(desired, stored, Some(owned)),
                        }
                    }
                },
            );
        }
        for (item, _) in desired.iter().zip(&positions).filter(|(_, position)| position.is_none()) {
            let element = PathElement::of_item(item, &owned.list_keys().unwrap_or_default());
            let stored = element.position_in(items).and_then(|at| items.get(at));
            self.under(|| element.clone(), |found| found.add(Mismatch::Unowned, Some(item), stored));
        }
        if !positions.iter().flatten().flatten().is_sorted() {
            self.add(Mismatch::Changed, Some(&desired.into()), stored);
        }
    }

    fn in_atomic(&mut self, desired: Option<&Value>, stored: Option<&Value>) {
        match (desired, stored) {
            _ if desired == stored => {}
            (Some(Value::Object(desired)), Some(Value::Object(stored))) if !desired.is_empty() => {
                for name in desired.keys().chain(stored.keys().filter(|name| !desired.contains_key(*name))) {
                    let (desired, stored) = (desired.get(name), stored.get(name));
                    self.under(|| PathElement::field(name), |found| found.in_atomic(desired, stored));
                }
            }
            (Some(Value::Array(desired)), Some(Value::Array(stored))) if desired.len() == stored.len() => {
                for (index, (desired, stored)) in desired.iter().zip(stored).enumerate() {
                    self.under(
                        || PathElement::Index(index),
                        |found| found.in_atomic(Some(desired), Some(stored)),
                    );
                }
            }
            // The server writes `1.0` as `1`.
            (Some(desired), Some(stored)) if desired.is_f64() && desired.as_f64() == stored.as_f64() => {}
            (_, None) => self.add(Mismatch::Missing, desired, None),
            _ => self.add(Mismatch::Changed, desired, stored),
        }
    }
}
