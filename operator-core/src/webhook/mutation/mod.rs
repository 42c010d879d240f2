//! Pure functions that turn a hook's edit of a typed object into a JSON Patch. [`items`] matches up the items of lists.
//!
//! The object as it was sent can have fields that the Rust type lacks, and lack fields that the type fills in. So the
//! typed object is serialized before and after the hook, and only the difference is applied to the object that was
//! sent.

mod items;
#[cfg(test)]
mod tests;

use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use self::items::{has_more, origins};
use crate::client::body::drop_unset;

pub(crate) struct Mutation<'a> {
    sent: &'a str,
    before: Value,
}

/// How much of the serialized typed object is written along with a change. The variants are tried in order.
#[derive(Clone, Copy, PartialEq)]
enum Filling {
    /// Only what changed. If the type now omits a struct, the struct's fields that the type lacks are kept.
    Sparing,
    /// Only what changed.
    Least,
    /// Also the whole of a changed struct that was not sent, since it may not decode in part.
    Structs,
    /// Also nulls, for a type that distinguishes null from a missing field.
    Nulls,
}

impl<'a> Mutation<'a> {
    /// `object` is what `sent` decoded as.
    pub(crate) fn begin(sent: &'a str, object: &impl Serialize) -> Result<Self, String> {
        Ok(Self { sent, before: view_of(object)? })
    }

    /// Returns the JSON Patch, or `None` if `object` is unchanged.
    pub(crate) fn patch_to<K: Serialize + DeserializeOwned>(
        self,
        object: &K,
    ) -> Result<Option<Vec<u8>>, String> {
        let after = view_of(object)?;
        if after == self.before {
            return Ok(None);
        }
        let sent = serde_json::from_str(self.sent).map_err(|_| "the object is nested too deeply")?;
        let edited = edited(&sent, &self.before, &after, |json| view_of(&K::deserialize(json).ok()?).ok())?;
        serde_json::to_vec(&json_patch::diff(&sent, &edited)).map(Some).map_err(|error| error.to_string())
    }
}

fn view_of(object: &impl Serialize) -> Result<Value, String> {
    serde_json::to_value(object).map_err(|error| format!("the object does not serialize: {error}"))
}

/// Returns `sent` with the smallest change that makes it decode as `after`.
fn edited(
    sent: &Value,
    before: &Value,
    after: &Value,
    through_type: impl Fn(&Value) -> Option<Value>,
) -> Result<Value, String> {
    let (goal, mut least) = (through_type(after), None);
    for filling in [Filling::Sparing, Filling::Least, Filling::Structs, Filling::Nulls] {
        let candidate = filling.carry_over("", sent, before, after)?;
        if through_type(&candidate) == goal {
            return Ok(candidate);
        }
        least = least.or((filling == Filling::Least).then_some(candidate));
    }
    // A type with a default that differs each time, such as the current time, never compares equal. Use the smallest
    // change unchecked.
    least.filter(|_| through_type(after) != goal).ok_or_else(|| {
        "its change cannot be made without touching other fields. Look for an `alias`, or a set of structs, in the Rust type".into()
    })
}

impl Filling {
    fn carry_over(self, path: &str, sent: &Value, before: &Value, after: &Value) -> Result<Value, String> {
        Ok(match (sent, before, after) {
            _ if before == after => sent.clone(),
            (Value::Object(sent), Value::Object(before), Value::Object(after)) => {
                self.fields(path, sent.clone(), before, after)?
            }
            (Value::Null, Value::Object(before), Value::Object(after))
                if matches!(self, Self::Sparing | Self::Least) =>
            {
                self.fields(path, Map::new(), before, after)?
            }
            (Value::Array(sent), Value::Array(before), Value::Array(after))
                if sent.len() == before.len()
                    && after.iter().any(|item| item.is_object() || item.is_array()) =>
            {
                let origins = origins(sent, before, after).ok_or_else(|| {
                    format!("there is no telling which items of `{path}` it changed. Give their Rust type a field that tells them apart, such as `name`")
                })?;
                let item = |(after, origin): (&Value, Option<usize>)| match origin
                    .and_then(|at| sent.get(at).zip(before.get(at)))
                {
                    Some((sent, before)) => self.carry_over(path, sent, before, after),
                    None => Ok(self.fresh(after)),
                };
                after.iter().zip(origins).map(item).collect::<Result<_, _>>()?
            }
            _ => self.fresh(after),
        })
    }

    fn fields(
        self,
        path: &str,
        mut sent: Map<String, Value>,
        before: &Map<String, Value>,
        after: &Map<String, Value>,
    ) -> Result<Value, String> {
        for (name, was) in before.iter().filter(|(name, _)| !after.contains_key(*name)) {
            match sent.remove(name).filter(|was_sent| self == Self::Sparing && has_more(was_sent, was)) {
                Some(was_sent) if was.is_object() => {
                    sent.insert(name.clone(), self.carry_over(path, &was_sent, was, &Map::new().into())?)
                }
                _ => None,
            };
        }
        for (name, now) in after.iter().filter(|(name, now)| before.get(*name) != Some(now)) {
            if now.is_null() && self != Self::Nulls {
                sent.remove(name);
                continue;
            }
            let [was_sent, was] = [&sent, before].map(|fields| fields.get(name).unwrap_or(&Value::Null));
            let path = if path.is_empty() { name.clone() } else { format!("{path}.{name}") };
            let edited = match was {
                // The type leaves an empty struct out, though it may have been sent with fields that the type lacks.
                Value::Null if was_sent.is_object() && now.is_object() => {
                    self.carry_over(&path, was_sent, &Map::new().into(), now)?
                }
                _ => self.carry_over(&path, was_sent, was, now)?,
            };
            sent.insert(name.clone(), edited);
        }
        Ok(sent.into())
    }

    fn fresh(self, value: &Value) -> Value {
        match value {
            _ if self == Self::Nulls => value.clone(),
            Value::Array(items) => items.iter().map(|item| self.fresh(item)).collect(),
            Value::Object(fields) => {
                let mut fields = fields.clone();
                drop_unset(&mut fields);
                fields.into()
            }
            _ => value.clone(),
        }
    }
}
