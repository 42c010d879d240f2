//! Paths that name one field of an object.

use std::{collections::BTreeSet, fmt};

use serde_json::{Map, Value};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum PathElement {
    Field(String),
    /// An item of a keyed list or of a set, as `fieldsV1` spells it: `k:{"name":"web"}` or `v:"text"`.
    Item(String),
    Index(usize),
}

impl PathElement {
    pub(crate) fn field(name: &str) -> Self {
        Self::Field(name.into())
    }

    /// Reads the name of a member of `fieldsV1`.
    pub(crate) fn parse(spelling: &str) -> Self {
        spelling.strip_prefix("f:").map_or_else(|| Self::Item(spelling.into()), Self::field)
    }

    /// Names `item` in a list with these keys. A list with no keys is a set.
    pub(crate) fn of_item(item: &Value, keys: &[String]) -> Self {
        if keys.is_empty() {
            return Self::Item(format!("v:{item}"));
        }
        if let [name] = keys
            && let Some(Value::String(text)) = item.get(name)
            && is_plain(name)
            && is_plain(text)
        {
            return Self::Item([r#"k:{""#, name, r#"":""#, text, r#""}"#].concat());
        }
        // The server sorts the keys by name, and a feature of serde_json would keep them in the order given.
        let keys = BTreeSet::from_iter(keys);
        let key =
            Map::from_iter(keys.into_iter().filter_map(|name| Some((name.clone(), item.get(name)?.clone()))));
        Self::Item(format!("k:{}", Value::Object(key)))
    }

    /// The element's name in `fieldsV1`.
    pub(crate) fn spelling(&self) -> String {
        match self {
            Self::Field(name) => format!("f:{name}"),
            Self::Item(spelling) => spelling.clone(),
            Self::Index(index) => format!("i:{index}"),
        }
    }

    pub(crate) fn position_in(&self, items: &[Value]) -> Option<usize> {
        match self {
            Self::Field(_) => None,
            Self::Item(spelling) => position_of_item(spelling, items),
            Self::Index(index) => Some(*index).filter(|index| *index < items.len()),
        }
    }

    pub(crate) fn get<'v>(&self, parent: &'v Value) -> Option<&'v Value> {
        match self {
            Self::Field(name) => parent.get(name),
            _ => parent.get(self.position_in(parent.as_array()?)?),
        }
    }

    pub(crate) fn get_mut<'v>(&self, parent: &'v mut Value) -> Option<&'v mut Value> {
        match self {
            Self::Field(name) => parent.get_mut(name),
            _ => self.position_in(parent.as_array()?).and_then(|position| parent.get_mut(position)),
        }
    }

    pub(crate) fn remove_from(&self, parent: &mut Value) {
        match (self, parent) {
            (Self::Field(name), Value::Object(members)) => drop(members.remove(name)),
            (_, Value::Array(items)) => drop(self.position_in(items).map(|position| items.remove(position))),
            _ => {}
        }
    }
}

/// Whether JSON spells `text` with no escape.
fn is_plain(text: &str) -> bool {
    text.bytes().all(|byte| byte >= b' ' && !matches!(byte, b'"' | b'\\'))
}

/// The name and the value of the key, for the usual item such as `k:{"name":"web"}`, which needs no JSON parser.
pub(super) fn single_text_key(spelling: &str) -> Option<(&str, &str)> {
    let (name, rest) = spelling.strip_prefix(r#"k:{""#)?.split_once('"')?;
    let text = rest.strip_prefix(r#":""#)?.strip_suffix(r#""}"#)?;
    (is_plain(name) && is_plain(text)).then_some((name, text))
}

/// Finds the item that a `k:` or `v:` member of `fieldsV1` names.
///
/// An item may leave out a key that has a default, such as a port's protocol. It then matches any value of that
/// key, unless another item matches in full.
pub(super) fn position_of_item(spelling: &str, items: &[Value]) -> Option<usize> {
    if let Some((name, text)) = single_text_key(spelling) {
        let in_full = items.iter().position(|item| item.get(name).is_some_and(|found| found == text));
        return in_full.or_else(|| items.iter().position(|item| item.get(name).is_none()));
    }
    let wanted: Value = serde_json::from_str(spelling.get(2..)?).ok()?;
    let Some(key) = wanted.as_object().filter(|_| spelling.starts_with("k:")) else {
        return items.iter().position(|item| *item == wanted);
    };
    let find = |may_lack_a_key: bool| {
        items.iter().position(|item| {
            key.iter().all(|(name, value)| item.get(name).map_or(may_lack_a_key, |found| found == value))
        })
    };
    find(false).or_else(|| find(true))
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct FieldPath(pub(crate) Vec<PathElement>);

impl FieldPath {
    pub(crate) fn of_fields<'n>(names: impl IntoIterator<Item = &'n str>) -> Self {
        Self(names.into_iter().map(PathElement::field).collect())
    }

    /// Reads a path as the API server writes one in a refusal, such as `spec.ports[1].name` or `data[a.b]`.
    pub(crate) fn parse(text: &str) -> Self {
        let mut elements = Vec::new();
        for part in text.split(']') {
            let (names, subscript) =
                part.split_once('[').map_or((part, None), |(names, at)| (names, Some(at)));
            elements.extend(names.split('.').filter(|name| !name.is_empty()).map(PathElement::field));
            elements.extend(
                subscript.map(|at| at.parse().map_or_else(|_| PathElement::field(at), PathElement::Index)),
            );
        }
        Self(elements)
    }

    pub(crate) fn join(&self, element: PathElement) -> Self {
        Self(self.0.iter().cloned().chain([element]).collect())
    }

    /// The path up to the first item of a set. Such an item is spelled by its value, which a message must not show.
    pub(crate) fn without_values(&self) -> Self {
        let is_named =
            |element: &&PathElement| !matches!(element, PathElement::Item(item) if item.starts_with("v:"));
        Self(self.0.iter().take_while(is_named).cloned().collect())
    }

    pub(crate) fn split_last(&self) -> Option<(Self, &PathElement)> {
        self.0.split_last().map(|(last, parent)| (Self(parent.to_vec()), last))
    }

    /// The field names in the path, without the list items.
    pub(crate) fn names(&self) -> impl DoubleEndedIterator<Item = &str> {
        self.0.iter().filter_map(|element| match element {
            PathElement::Field(name) => Some(name.as_str()),
            PathElement::Item(_) | PathElement::Index(_) => None,
        })
    }

    /// Whether one path is a prefix of the other, ignoring which list items they name.
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.names().zip(other.names()).all(|(ours, theirs)| ours == theirs)
    }

    /// Whether the path starts with the top-level field `name`.
    pub(crate) fn is_under(&self, name: &str) -> bool {
        self.names().next() == Some(name)
    }

    pub(crate) fn get<'v>(&self, object: &'v Value) -> Option<&'v Value> {
        self.0.iter().try_fold(object, |value, element| element.get(value))
    }

    pub(crate) fn get_mut<'v>(&self, object: &'v mut Value) -> Option<&'v mut Value> {
        self.0.iter().try_fold(object, |value, element| element.get_mut(value))
    }

    /// Sets the field, and adds the maps on the way to it. It never adds an item to a list.
    pub(crate) fn set(&self, object: &mut Value, new: Value) {
        let place = self.0.iter().try_fold(object, |value, element| match (element, value) {
            (PathElement::Field(name), value @ (Value::Object(_) | Value::Null)) => Some(&mut value[name]),
            (element, value) => element.get_mut(value),
        });
        if let Some(place) = place {
            *place = new;
        }
    }

    pub(crate) fn remove(&self, object: &mut Value) {
        if let Some((parent, last)) = self.split_last()
            && let Some(parent) = parent.get_mut(object)
        {
            last.remove_from(parent);
        }
    }
}

/// As in `spec.containers[name="web"].args[0]`.
impl fmt::Display for FieldPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, element) in self.0.iter().enumerate() {
            match element {
                PathElement::Field(name) => {
                    write!(f, "{}{}", if position == 0 { "" } else { "." }, name.escape_debug())?
                }
                PathElement::Index(index) => write!(f, "[{index}]")?,
                PathElement::Item(spelling) => {
                    let text = spelling.get(2..).unwrap_or_default();
                    match serde_json::from_str::<Map<String, Value>>(text) {
                        Ok(key) => {
                            let pairs =
                                Vec::from_iter(key.iter().map(|(name, value)| format!("{name}={value}")));
                            write!(f, "[{}]", pairs.join(","))?
                        }
                        Err(_) => write!(f, "[{text}]")?,
                    }
                }
            }
        }
        Ok(())
    }
}
