//! The fields that one manager owns, as the `fieldsV1` of its entry in `managedFields` lists them.

use std::{fmt, sync::Arc};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ManagedFieldsEntry;
use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{MapAccess, Visitor},
};
use serde_json::{Map, Value};

use super::path::{FieldPath, PathElement, single_text_key};

/// The member that stands for a map or an item itself, beside those that stand for its contents.
const ITSELF: &str = ".";

/// A tree of fields. A node with no children is owned whole: it is a scalar, or an atomic map or list.
///
/// Clones share their nodes, and an edit copies only the nodes on its way.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct FieldSet(Option<Arc<FieldsV1Members>>);

/// The members of one node, sorted by their names in `fieldsV1`. It is never empty.
type FieldsV1Members = Vec<(Box<str>, FieldSet)>;

impl FieldSet {
    pub(crate) const EMPTY: &'static Self = &Self(None);

    fn of_members(mut members: FieldsV1Members) -> Self {
        members.sort_by(|(first, _), (second, _)| first.cmp(second));
        members.dedup_by(|(first, _), (second, _)| first == second);
        Self((!members.is_empty()).then(|| Arc::new(members)))
    }

    fn members(&self) -> &[(Box<str>, Self)] {
        self.0.as_deref().map_or(&[], Vec::as_slice)
    }

    fn position_of(&self, spelling: &str) -> Result<usize, usize> {
        self.members().binary_search_by(|(name, _)| (**name).cmp(spelling))
    }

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
        let members = self.members().iter().map(|(spelling, child)| (&**spelling, child));
        members.filter(|(spelling, _)| *spelling != ITSELF)
    }

    /// The names of the children that are fields of a map, as opposed to items of a list.
    pub(crate) fn field_names(&self) -> impl Iterator<Item = &str> {
        self.members().iter().filter_map(|(spelling, _)| spelling.strip_prefix("f:"))
    }

    pub(crate) fn is_leaf(&self) -> bool {
        self.children().next().is_none()
    }

    /// Whether the manager owns this map or item itself, and not only something inside it.
    pub(crate) fn includes_itself(&self) -> bool {
        self.0.is_none() || self.position_of(ITSELF).is_ok()
    }

    pub(crate) fn field(&self, name: &str) -> Option<&Self> {
        let compare = |spelling: &str| match spelling.strip_prefix("f:") {
            Some(field) => field.cmp(name),
            None => spelling.cmp("f:"),
        };
        let position = self.members().binary_search_by(|(spelling, _)| compare(spelling)).ok()?;
        Some(&self.members()[position].1)
    }

    pub(crate) fn child(&self, element: &PathElement) -> Option<&Self> {
        let position = match element {
            PathElement::Field(name) => return self.field(name),
            PathElement::Item(spelling) => self.position_of(spelling),
            PathElement::Index(_) => self.position_of(&element.spelling()),
        };
        Some(&self.members()[position.ok()?].1)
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
                None => return depth > 0 && node.0.is_none(),
            }
        }
        true
    }

    /// The names of the list's keys, if this node shows that the list is keyed. For a list of type `set`, there are no
    /// names.
    pub(crate) fn list_keys(&self) -> Option<Vec<String>> {
        let (spelling, _) = self.children().next()?;
        if let Some((name, _)) = single_text_key(spelling) {
            return Some(vec![name.into()]);
        }
        match spelling.split_at_checked(2)? {
            ("k:", key) => {
                Some(serde_json::from_str::<Map<String, Value>>(key).ok()?.keys().cloned().collect())
            }
            ("v:", _) => Some(Vec::new()),
            _ => None,
        }
    }

    pub(crate) fn add(&mut self, other: &Self) {
        let (Some(members), Some(added)) = (&mut self.0, &other.0) else {
            self.0 = self.0.take().or_else(|| other.0.clone());
            return;
        };
        let members = Arc::make_mut(members);
        for (spelling, child) in added.iter() {
            match members.binary_search_by(|(name, _)| name.cmp(spelling)) {
                Ok(position) => members[position].1.add(child),
                Err(position) => members.insert(position, (spelling.clone(), child.clone())),
            }
        }
    }

    /// Gives `uid` to the owner reference whose UID is empty. Returns `None` if the set has no such reference.
    pub(crate) fn with_owner_uid(mut self, uid: &str) -> Option<Self> {
        let references = self.member_mut("f:metadata")?.member_mut("f:ownerReferences")?;
        let position = references.position_of(r#"k:{"uid":""}"#).ok()?;
        let members = Arc::make_mut(references.0.as_mut()?);
        members[position].0 = [r#"k:{"uid":""#, uid, r#""}"#].concat().into();
        members.sort_by(|(first, _), (second, _)| first.cmp(second));
        Some(self)
    }

    fn member_mut(&mut self, spelling: &str) -> Option<&mut Self> {
        let position = self.position_of(spelling).ok()?;
        Some(&mut Arc::make_mut(self.0.as_mut()?)[position].1)
    }

    /// Takes out the node at `path`, and each node on the way to it that then owns nothing.
    pub(crate) fn remove(&mut self, path: &[PathElement]) {
        let Some((first, rest)) = path.split_first() else { return };
        let (Ok(position), Some(members)) = (self.position_of(&first.spelling()), &mut self.0) else {
            return;
        };
        if !rest.is_empty() && members[position].1.is_leaf() {
            return;
        }
        let members = Arc::make_mut(members);
        members[position].1.remove(rest);
        if rest.is_empty() || members[position].1.is_leaf() {
            members.remove(position);
        }
        self.0.take_if(|members| members.is_empty());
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
        Self::of_members(
            children.into_iter().map(|(element, child)| (element.spelling().into(), child)).collect(),
        )
    }
}

impl Serialize for FieldSet {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.members().iter().map(|(spelling, child)| (spelling, child)))
    }
}

impl<'de> Deserialize<'de> for FieldSet {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct FieldsV1Visitor;

        impl<'de> Visitor<'de> for FieldsV1Visitor {
            type Value = FieldSet;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a `fieldsV1` object")
            }

            fn visit_map<Members: MapAccess<'de>>(
                self,
                mut map: Members,
            ) -> Result<FieldSet, Members::Error> {
                let members = std::iter::from_fn(|| map.next_entry().transpose());
                members.collect::<Result<_, _>>().map(FieldSet::of_members)
            }
        }
        deserializer.deserialize_map(FieldsV1Visitor)
    }
}
