//! Kinds: the Rust types that stand for them, and how the API server addresses them.

use std::{any::TypeId, fmt, sync::Arc};

use k8s_openapi::{ClusterResourceScope, NamespaceResourceScope};
use kube::Resource;
use serde::de::DeserializeOwned;

use super::seal::Seal;

/// A Rust type that stands for one kind of Kubernetes object.
///
/// The types of k8s-openapi implement this trait, and so do the types made by kube's `CustomResource` and `Resource`
/// derives.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a Kubernetes kind",
    label = "not a kind",
    note = "use a type of k8s-openapi, or the one named by `#[kube(kind = \"...\")]` rather than its spec"
)]
pub trait Kind: Resource<DynamicType = ()> + DeserializeOwned + Send + Sync + 'static {}

#[diagnostic::do_not_recommend]
impl<K: Resource<DynamicType = ()> + DeserializeOwned + Send + Sync + 'static> Kind for K {}

/// An object of any kind, plain or in the `Arc` that a cache returns.
///
/// The parameter `Form` only distinguishes those two cases. The compiler always infers it.
pub trait AsObject<Form>: Sync {
    #[doc(hidden)]
    const SEAL: Seal;

    /// The kind of the object.
    type Kind: Kind;

    /// The object itself.
    fn as_object(&self) -> &Self::Kind;
}

pub enum Plain {}
pub enum InArc {}

impl<K: Kind> AsObject<Plain> for K {
    const SEAL: Seal = Seal;

    type Kind = K;

    fn as_object(&self) -> &K {
        self
    }
}

impl<K: Kind> AsObject<InArc> for Arc<K> {
    const SEAL: Seal = Seal;

    type Kind = K;

    fn as_object(&self) -> &K {
        self
    }
}

/// A kind, as the API server addresses it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct KindInfo {
    pub(crate) group: String,
    pub(crate) api_version: String,
    pub(crate) kind: Arc<str>,
    pub(crate) plural: String,
    pub(crate) namespaced: bool,
}

impl KindInfo {
    /// The kind that `crd` defines, in one of its versions.
    pub(crate) fn defined_by(crd: &serde_json::Value, version: &str) -> Arc<Self> {
        let text = |pointer| crd.pointer(pointer).and_then(|value| value.as_str()).unwrap_or_default();
        let (api_version, is_namespaced) =
            (format!("{}/{version}", text("/spec/group")), text("/spec/scope") == "Namespaced");
        Self::new(&api_version, text("/spec/names/kind"), text("/spec/names/plural"), is_namespaced)
    }

    pub(crate) fn of<K: Kind>() -> Arc<Self> {
        Arc::new(Self {
            group: K::group(&()).into_owned(),
            api_version: K::api_version(&()).into_owned(),
            kind: K::kind(&()).into(),
            plural: K::plural(&()).into_owned(),
            namespaced: TypeId::of::<K::Scope>() != TypeId::of::<ClusterResourceScope>(),
        })
    }

    /// A kind that is known only at run time.
    pub(crate) fn new(api_version: &str, kind: &str, plural: &str, namespaced: bool) -> Arc<Self> {
        let (group, api_version) = (group_of(api_version).into(), api_version.into());
        Arc::new(Self { group, api_version, kind: kind.into(), plural: plural.into(), namespaced })
    }

    pub(crate) fn is_built_in(&self) -> bool {
        is_built_in_group(&self.group)
    }

    pub(crate) fn version(&self) -> &str {
        self.api_version
            .strip_prefix(&self.group)
            .and_then(|rest| rest.strip_prefix('/'))
            .unwrap_or(&self.api_version)
    }

    pub(crate) fn is_namespace(&self) -> bool {
        self.group.is_empty() && self.plural == "namespaces"
    }

    /// The group and the plural, which all versions of a kind share.
    pub(crate) fn resource(&self) -> (&str, &str) {
        (&self.group, &self.plural)
    }

    /// Whether deleting an object of this kind loses data that no hook can recreate.
    pub(crate) fn holds_data(&self) -> bool {
        matches!(
            self.resource(),
            ("", "persistentvolumeclaims" | "persistentvolumes" | "namespaces")
                | ("apiextensions.k8s.io", "customresourcedefinitions")
                | ("snapshot.storage.k8s.io", "volumesnapshots" | "volumesnapshotcontents")
        )
    }

    pub(crate) fn is_secret(&self) -> bool {
        self.group.is_empty() && self.plural == "secrets"
    }
}

pub(crate) const NAMESPACES: (&str, &str) = ("", "namespaces");
pub(crate) const CRDS: (&str, &str) = ("apiextensions.k8s.io", "customresourcedefinitions");

/// The group of an API version such as `apps/v1`. It is empty for the core group.
pub(crate) fn group_of(api_version: &str) -> &str {
    api_version.rsplit_once('/').map_or("", |(group, _)| group)
}

/// Whether the group is part of Kubernetes, so that its kinds have no CRD. The `k8s.io` groups that are not listed here
/// come from CRDs.
pub fn is_built_in_group(group: &str) -> bool {
    const GROUPS: &str = "admissionregistration apiextensions apiregistration authentication authorization \
        certificates coordination discovery events flowcontrol.apiserver internal.apiserver networking node \
        rbac.authorization resource scheduling storage storagemigration";
    let is_listed = |group: &str| GROUPS.split(' ').any(|listed| listed == group);
    !group.contains('.') || group.strip_suffix(".k8s.io").is_some_and(is_listed)
}

/// The name that kubectl and RBAC use, such as `routes.router.example.com`.
impl fmt::Display for KindInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.group.as_str() {
            "" => f.write_str(&self.plural),
            group => write!(f, "{}.{group}", self.plural),
        }
    }
}

/// A kind whose objects live in namespaces.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is cluster-scoped, so its objects have no namespace",
    note = "name the object without a namespace, as in `Key::cluster(name)`"
)]
pub trait Namespaced: Kind {}

#[diagnostic::do_not_recommend]
impl<K: Kind<Scope = NamespaceResourceScope>> Namespaced for K {}

/// A kind whose objects have no namespace.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is namespaced, so a name alone does not identify one",
    note = "use `Key::new(namespace, name)`, or `Key::beside(object, name)` for the namespace of another object"
)]
pub trait ClusterScoped: Kind {}

#[diagnostic::do_not_recommend]
impl<K: Kind<Scope = ClusterResourceScope>> ClusterScoped for K {}
