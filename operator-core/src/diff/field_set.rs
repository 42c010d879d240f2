//! The fields that one manager owns, as the `fieldsV1` of its entry in `managedFields` lists them.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ManagedFieldsEntry;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::path::{FieldPath, PathElement};

/// The member that stands for a map or an item itself, beside those that stand for its contents.
const ITSELF: &str = ".";

/// A tree of fields. A node with no children is owned whole: it is a scalar, or an atomic map or list.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct FieldSet(BTreeMap<String, Self>);

impl FieldSet {
    pub(crate) const EMPTY: &'static Self = &Self(BTreeMap::new());

    /// Text that does not parse gives the empty set.
    pub(crate) fn parse(fields_v1: &str) -> Self {
        serde_json::from_str(fields_v1).unwrap_or_default()
    }

    /// All that `entries` own between them.
    pub(crate) fn of_entries<'e>(entries: impl IntoIterator<Item = &'e ManagedFieldsEntry>) -> Self {
        let sets =
            entries.into_iter().filter_map(|entry| Self::deserialize(&entry.fields_v1.as_ref()?.0).ok());
        sets.fold(Self::default(), |mut all, fields| {
            all.add(&fields);
            all
        })
    }

    /// The child nodes, each with its name in `fieldsV1`.
    pub(crate) fn children(&self) -> impl Iterator<Item = (&str, &Self)> {
        self.0
            .iter()
            .filter(|(spelling, _)| *spelling != ITSELF)
            .map(|(spelling, child)| (&**spelling, child))
    }

    /// The names of the children that are fields of a map, as opposed to items of a list.
    pub(crate) fn field_names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().filter_map(|spelling| spelling.strip_prefix("f:"))
    }

    pub(crate) fn is_leaf(&self) -> bool {
        self.children().next().is_none()
    }

    /// Whether the manager owns this map or item itself, and not only something inside it.
    pub(crate) fn includes_itself(&self) -> bool {
        self.0.is_empty() || self.0.contains_key(ITSELF)
    }

    pub(crate) fn field(&self, name: &str) -> Option<&Self> {
        self.child(&PathElement::field(name))
    }

    pub(crate) fn child(&self, element: &PathElement) -> Option<&Self> {
        self.spelled(&element.spelling())
    }

    pub(super) fn spelled(&self, spelling: &str) -> Option<&Self> {
        self.0.get(spelling)
    }

    pub(crate) fn at(&self, path: &FieldPath) -> Option<&Self> {
        path.0.iter().try_fold(self, Self::child)
    }

    /// Whether the manager owns the field at `path`, something inside it, or an atomic value around it.
    pub(crate) fn touches(&self, path: &FieldPath) -> bool {
        let mut node = self;
        for (depth, element) in path.0.iter().enumerate() {
            match node.child(element) {
                Some(child) => node = child,
                None => return depth > 0 && node.0.is_empty(),
            }
        }
        true
    }

    /// The names of the list's keys, if this node shows that the list is keyed. For a list of type `set`, there are no
    /// names.
    pub(crate) fn list_keys(&self) -> Option<Vec<String>> {
        match self.children().next()?.0.split_at_checked(2)? {
            ("k:", key) => {
                Some(serde_json::from_str::<Map<String, Value>>(key).ok()?.keys().cloned().collect())
            }
            ("v:", _) => Some(Vec::new()),
            _ => None,
        }
    }

    pub(crate) fn add(&mut self, other: &Self) {
        for (spelling, child) in &other.0 {
            self.0.entry(spelling.clone()).or_default().add(child);
        }
    }

    /// Takes out the node at `path`, and each node on the way to it that then owns nothing.
    pub(crate) fn remove(&mut self, path: &[PathElement]) {
        let Some((first, rest)) = path.split_first() else { return };
        let spelling = first.spelling();
        let Some(child) = self.0.get_mut(&spelling).filter(|child| rest.is_empty() || !child.is_leaf())
        else {
            return;
        };
        child.remove(rest);
        if rest.is_empty() || child.is_leaf() {
            self.0.remove(&spelling);
        }
    }

    /// The paths of its leaves and of its list items, each after `prefix`. It does not look inside an item.
    pub(crate) fn paths_after(&self, prefix: &FieldPath) -> Vec<FieldPath> {
        if self.is_leaf() || matches!(prefix.0.last(), Some(PathElement::Item(_))) {
            return vec![prefix.clone()];
        }
        let children = self.children();
        children
            .flat_map(|(spelling, child)| child.paths_after(&prefix.join(PathElement::parse(spelling))))
            .collect()
    }
}

impl FromIterator<(PathElement, Self)> for FieldSet {
    fn from_iter<Children: IntoIterator<Item = (PathElement, Self)>>(children: Children) -> Self {
        Self(children.into_iter().map(|(element, child)| (element.spelling(), child)).collect())
    }
}
