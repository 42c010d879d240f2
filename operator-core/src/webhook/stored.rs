//! The `old` that a hook gets when the stored object does not decode.
//!
//! Without an `old`, a rule such as "this field cannot change" would pass. So the hook gets the stored object, with
//! only the undecodable values taken from the new object. The search starts from the new object, and undoes each change
//! as long as the result still decodes.

use std::collections::BTreeSet;

use serde_json::Value;

use super::pointer::{scalars, to_field};

/// Each try decodes the whole object.
const MAX_TRIES: u32 = 256;
const MAX_SUSPECTS: usize = 32;

/// Returns `stored` with its undecodable values replaced. `new` must decode. Returns `None` if the search needs more
/// than [`MAX_TRIES`] attempts.
pub(crate) fn repaired(stored: &Value, new: Value, decodes: &dyn Fn(&Value) -> bool) -> Option<Value> {
    let mut search = Search { candidate: new, tries_left: MAX_TRIES, decodes };
    search.undo_within("", stored).map(|()| search.candidate)
}

struct Search<'a> {
    /// The result so far, which always decodes.
    candidate: Value,
    tries_left: u32,
    decodes: &'a dyn Fn(&Value) -> bool,
}

impl Search<'_> {
    /// `stored` is the value at `pointer`, and does not decode as a whole.
    fn undo_within(&mut self, pointer: &str, stored: &Value) -> Option<()> {
        match (stored, self.candidate.pointer(pointer)?.clone()) {
            (Value::Object(stored), Value::Object(new)) => {
                for name in BTreeSet::from_iter(stored.keys().chain(new.keys())) {
                    match (stored.get(name), new.get(name)) {
                        (Some(stored), Some(new)) => self.undo(&to_field(pointer, name), stored, new)?,
                        (Some(stored), None) => {
                            self.restore(pointer, stored, |object, stored| object[name] = stored)?
                        }
                        (None, _) => {
                            _ = self.try_edit(pointer, |object| {
                                _ = object.as_object_mut().map(|all| all.remove(name))
                            })?
                        }
                    }
                }
            }
            (Value::Array(stored), Value::Array(new)) => {
                for (at, (stored, new)) in stored.iter().zip(&new).enumerate() {
                    self.undo(&format!("{pointer}/{at}"), stored, new)?;
                }
                self.try_edit(pointer, |list| {
                    _ = list.as_array_mut().map(|items| items.truncate(stored.len()))
                })?;
                for removed in stored.iter().skip(new.len()) {
                    self.restore(pointer, removed, |list, item| {
                        _ = list.as_array_mut().map(|items| items.push(item))
                    })?;
                }
            }
            _ => {}
        }
        Some(())
    }

    fn undo(&mut self, pointer: &str, stored: &Value, new: &Value) -> Option<()> {
        if stored == new || self.try_edit(pointer, |value| value.clone_from(stored))? {
            return Some(());
        }
        self.undo_within(pointer, stored)?;
        // Fields that depend on each other, such as those of another enum variant, can only be restored together.
        let names = |value: &Value| {
            value.as_object().map(|fields| Vec::from_iter(fields.keys().cloned())).unwrap_or_default()
        };
        let present = names(self.candidate.pointer(pointer)?);
        if names(stored).iter().any(|name| !present.contains(name))
            && present.iter().any(|name| stored.get(name) != self.candidate.pointer(&to_field(pointer, name)))
        {
            self.restore(pointer, stored, |value, stored| *value = stored)?;
        }
        Some(())
    }

    /// Restores a value that the new object lacks. If a single scalar in the value does not decode, it is replaced by
    /// null or 0.
    fn restore(&mut self, pointer: &str, stored: &Value, put: impl Fn(&mut Value, Value)) -> Option<()> {
        let mut suspects = Vec::new();
        scalars(stored, String::new(), &mut suspects);
        let suspects = suspects.iter().filter(|(at, _)| !at.is_empty()).take(MAX_SUSPECTS);
        let variants = suspects.flat_map(|(at, _)| {
            [Value::Null, 0.into()].map(|neutral| {
                let mut variant = stored.clone();
                if let Some(scalar) = variant.pointer_mut(at) {
                    *scalar = neutral;
                }
                variant
            })
        });
        for variant in std::iter::once(stored.clone()).chain(variants) {
            if self.try_edit(pointer, |value| put(value, variant))? {
                break;
            }
        }
        Some(())
    }

    /// Keeps the edit if the object still decodes, and says whether it does.
    fn try_edit(&mut self, pointer: &str, edit: impl FnOnce(&mut Value)) -> Option<bool> {
        self.tries_left = self.tries_left.checked_sub(1)?;
        let value = self.candidate.pointer_mut(pointer)?;
        let before = value.clone();
        edit(value);
        let decodes = (self.decodes)(&self.candidate);
        if !decodes {
            *self.candidate.pointer_mut(pointer)? = before;
        }
        Some(decodes)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn what_the_update_removes_comes_back_around_the_value_that_does_not_decode() {
        let stored = json!({"spec": {"backup": {"bucket": "a", "keep": -1}}});
        let old = repaired(&stored, json!({"spec": {}}), &|object| !object.to_string().contains('-'));
        assert_eq!(old, Some(json!({"spec": {"backup": {"bucket": "a", "keep": null}}})));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(300))]

        /// A negative number does not decode.
        #[test]
        fn only_the_values_that_do_not_decode_come_from_the_new_object(values in proptest::array::uniform4((-2..3i64, 0..3i64))) {
            let object = |[a, b, c, d]: [i64; 4]| json!({"spec": {"a/b": a, "list": [{"size": b}, c]}, "other": d});
            let (stored, new) = (object(values.map(|(stored, _)| stored)), object(values.map(|(_, new)| new)));
            let expected = object(values.map(|(stored, new)| if stored < 0 { new } else { stored }));
            prop_assert_eq!(repaired(&stored, new, &|object| !object.to_string().contains('-')), Some(expected));
        }
    }
}
