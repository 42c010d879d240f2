//! The names of objects, with and without their kind.

use std::{cmp::Ordering, fmt, hash::Hash, marker::PhantomData, sync::Arc};

use kube::api::ObjectMeta;

use super::{
    kind::{AsObject, ClusterScoped, Kind, Namespaced},
    seal::Seal,
};

/// A namespace and a name in one shared allocation. Keys sort by namespace, then by name.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct ObjectKey {
    text: Arc<str>,
    name_at: usize,
}

impl ObjectKey {
    pub(crate) fn new(namespace: Option<&str>, name: &str) -> Self {
        match namespace {
            None | Some("") => Self { text: name.into(), name_at: 0 },
            Some(namespace) => {
                Self { text: [namespace, "/", name].concat().into(), name_at: namespace.len() + 1 }
            }
        }
    }

    pub(crate) fn of(meta: &ObjectMeta) -> Self {
        Self::new(meta.namespace.as_deref(), meta.name.as_deref().unwrap_or_default())
    }

    pub(crate) fn namespace(&self) -> Option<&str> {
        self.text.get(..self.name_at.checked_sub(1)?)
    }

    pub(crate) fn name(&self) -> &str {
        self.text.get(self.name_at..).unwrap_or_default()
    }

    /// `namespace/name`, or only the name.
    pub(crate) fn as_str(&self) -> &str {
        &self.text
    }

    /// Whether the key lies in `namespace`, where `None` means every namespace.
    pub(crate) fn is_within(&self, namespace: Option<&str>) -> bool {
        namespace.is_none() || self.namespace() == namespace
    }
}

impl Ord for ObjectKey {
    fn cmp(&self, other: &Self) -> Ordering {
        match self.name_at == other.name_at {
            true => self.text.cmp(&other.text),
            false => self.namespace().cmp(&other.namespace()),
        }
    }
}

impl PartialOrd for ObjectKey {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// Escapes control characters. A key can come from a field that anyone may fill in, and must not break a log line.
impl fmt::Display for ObjectKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.text.contains(char::is_control) {
            write!(f, "{}", self.text.escape_debug())
        } else {
            f.write_str(&self.text)
        }
    }
}

impl fmt::Debug for ObjectKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.text, f)
    }
}

/// The name of an object of kind `K`, which may or may not exist. It prints as `namespace/name`.
///
/// ```
/// use k8s_openapi::api::core::v1::{Node, Secret};
/// use operator_core::Key;
///
/// assert_eq!(Key::<Secret>::new("shop", "tls").to_string(), "shop/tls");
/// assert_eq!(Key::<Node>::cluster("worker-1").namespace(), None);
/// ```
pub struct Key<K> {
    pub(crate) untyped: ObjectKey,
    kind: PhantomData<fn() -> K>,
}

impl<K> Key<K> {
    pub(crate) fn typed(untyped: ObjectKey) -> Self {
        Self { untyped, kind: PhantomData }
    }

    /// The namespace, or `None` for a cluster-scoped kind.
    pub fn namespace(&self) -> Option<&str> {
        self.untyped.namespace()
    }

    /// The name.
    pub fn name(&self) -> &str {
        self.untyped.name()
    }
}

impl<K: Kind> Key<K> {
    /// The key of `object`.
    pub fn of(object: &K) -> Self {
        Self::typed(ObjectKey::of(object.meta()))
    }

    /// The key of a namespaced object.
    pub fn new(namespace: impl AsRef<str>, name: impl AsRef<str>) -> Self
    where
        K: Namespaced,
    {
        Self::typed(ObjectKey::new(Some(namespace.as_ref()), name.as_ref()))
    }

    /// The key of the object called `name` in the namespace of `other`.
    pub fn beside<Form>(other: &impl AsObject<Form, Kind: Namespaced>, name: impl AsRef<str>) -> Self
    where
        K: Namespaced,
    {
        let namespace = kube::Resource::meta(other.as_object()).namespace.as_deref();
        Self::typed(ObjectKey::new(namespace, name.as_ref()))
    }

    /// The key of a cluster-scoped object.
    pub fn cluster(name: impl AsRef<str>) -> Self
    where
        K: ClusterScoped,
    {
        Self::typed(ObjectKey::new(None, name.as_ref()))
    }
}

impl<K> Clone for Key<K> {
    fn clone(&self) -> Self {
        Self::typed(self.untyped.clone())
    }
}

impl<K> PartialEq for Key<K> {
    fn eq(&self, other: &Self) -> bool {
        self.untyped == other.untyped
    }
}

impl<K> Eq for Key<K> {}

impl<K> Ord for Key<K> {
    fn cmp(&self, other: &Self) -> Ordering {
        self.untyped.cmp(&other.untyped)
    }
}

impl<K> PartialOrd for Key<K> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<K> Hash for Key<K> {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.untyped.hash(state);
    }
}

impl<K> fmt::Display for Key<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.untyped, f)
    }
}

impl<K> fmt::Debug for Key<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.untyped, f)
    }
}

/// A value that identifies an object of kind `K`: a [`Key`], or a plain name if the kind is cluster-scoped.
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not name a `{K}`",
    label = "expected a `Key<{K}>`",
    note = "use `Key::new(namespace, name)` or `Key::beside(object, name)`; a plain name serves only for a cluster-scoped kind"
)]
pub trait IntoKey<K> {
    #[doc(hidden)]
    const SEAL: Seal;

    /// Converts the value into a key.
    fn into_key(self) -> Key<K>;
}

impl<K> IntoKey<K> for Key<K> {
    const SEAL: Seal = Seal;

    fn into_key(self) -> Key<K> {
        self
    }
}

impl<K> IntoKey<K> for &Key<K> {
    const SEAL: Seal = Seal;

    fn into_key(self) -> Key<K> {
        self.clone()
    }
}

impl<K: ClusterScoped> IntoKey<K> for &str {
    const SEAL: Seal = Seal;

    fn into_key(self) -> Key<K> {
        Key::cluster(self)
    }
}

impl<K: ClusterScoped> IntoKey<K> for &String {
    const SEAL: Seal = Seal;

    fn into_key(self) -> Key<K> {
        Key::cluster(self)
    }
}

impl<K: ClusterScoped> IntoKey<K> for String {
    const SEAL: Seal = Seal;

    fn into_key(self) -> Key<K> {
        Key::cluster(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slash_in_a_name_does_not_make_a_namespace() {
        assert_ne!(ObjectKey::new(None, "a/b"), ObjectKey::new(Some("a"), "b"));
        assert_eq!(ObjectKey::new(None, "a/b").namespace(), None);
    }

    #[test]
    fn the_keys_of_one_namespace_sort_together() {
        assert!(ObjectKey::new(Some("a"), "z") < ObjectKey::new(Some("a-b"), "a"));
    }

    #[test]
    fn a_key_prints_on_one_line() {
        assert_eq!(ObjectKey::new(Some("a"), "b\nc").to_string(), "a/b\\nc");
    }
}
