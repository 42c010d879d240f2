//! The handle for kinds that are chosen at run time.

use std::sync::Arc;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::ApiResource;

use super::watch::Watch;
use crate::{
    cache::{OpenWatch, Origin},
    context::{AnyCx, Cx, Place},
    declare::{Fields, Handle},
    types::{ClusterError, ErrorKind, KindInfo, Need, Seal, Selection, View, names, view::selection_options},
};

/// Opens watches of kinds that are not known until the operator runs.
///
/// The field states their API groups, and the role can list every kind in those.
///
/// ```
/// use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
/// use operator_core::{WatchSpec, prelude::*};
///
/// #[derive(Controller)]
/// struct Census {
///     #[handle(groups = ["*"])]
///     watches: Watches,
/// }
///
/// #[hooks]
/// impl Census {
///     /// The watch runs for as long as this goes on opening it, and so ends with the CRD.
///     #[reconcile]
///     async fn count(&self, cx: &Cx, crd: &CustomResourceDefinition) -> Result<()> {
///         let Some(spec) = WatchSpec::of_crd(crd) else { return Ok(()) };
///         let objects = self.watches.open(cx, spec.metadata_only())?.list(cx)?;
///         println!("{}: {}", crd.name_any(), objects.len());
///         Ok(())
///     }
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Watches {
    groups: Arc<[String]>,
    place: Place,
}

/// The options of a [`Watches`], of which [`groups`](Self::groups) is required.
#[derive(Debug, Default)]
#[must_use]
pub struct WatchesOptions {
    groups: Vec<String>,
}

impl WatchesOptions {
    /// The API groups whose kinds the handle may watch. `""` is the core group, which has Secrets, and `"*"` is every
    /// group.
    pub fn groups(self, groups: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { groups: groups.into_iter().map(Into::into).collect() }
    }
}

impl Handle for Watches {
    type Options = WatchesOptions;

    fn declare(fields: &mut Fields<'_>, WatchesOptions { groups }: WatchesOptions, _: Seal) -> Self {
        if groups.is_empty() {
            fields.refuse(
                r#"has a `Watches` field that states no API groups. Add `#[handle(groups = ["example.com"])]`, or `groups = ["*"]` to let its role read everything, Secrets too"#,
            );
        }
        for group in &groups {
            if !matches!(group.as_str(), "" | "*") && !names::is_subdomain(group) {
                fields.refuse(format_args!(
                    "has a `Watches` field with the group {group:?}. Name each group in full, with no version"
                ));
            }
            fields.need(Need::AnyKindIn(group.clone()));
        }
        Self { groups: groups.into(), place: fields.place }
    }
}

impl Watches {
    /// Returns the running watch of `spec`, or starts a new one. This call does not wait for the first list.
    ///
    /// The watch stops, and frees its memory, when its last user has gone. Its users are each [`Watch`]
    /// and [`Subscription`](crate::Subscription) that is kept, and each key whose last run opened it.
    pub fn open(&self, cx: &Cx, spec: WatchSpec) -> Result<Watch, ClusterError> {
        cx.reader().check_place(self.place, self);
        let WatchSpec { kind, selection, metadata_only } = spec;
        let is_named_well = (kind.group.is_empty() || names::is_subdomain(&kind.group))
            && names::is_label(kind.version())
            && names::is_label(&kind.plural);
        let view = match is_named_well {
            true => View::new(kind.clone(), metadata_only, &selection),
            false => {
                Err("no kind can have that group, version or plural. Use lower case, as in its CRD".into())
            }
        };
        let action = format_args!("watch {:?}", kind.to_string());
        let view = view.map_err(|why| ClusterError::cannot(ErrorKind::Invalid, action, why))?;
        if !self.groups.iter().any(|group| group == "*" || *group == kind.group) {
            let reason =
                format_args!("its API group is not among {:?}. Add it to the field's `groups`", self.groups);
            return Err(ClusterError::cannot(ErrorKind::Forbidden, action, reason));
        }
        let watch = OpenWatch::of(cx.term().caches(), view, Origin::Opened);
        cx.keep_open(&watch);
        let id = cx.term().scheduled_id(watch.id);
        Ok(Watch(super::watch::ScheduledWatch { open: watch, scheduled_id: id }))
    }
}

/// The kind and the selectors of a [`Watch`].
#[derive(Clone, Debug)]
#[must_use]
pub struct WatchSpec {
    kind: Arc<KindInfo>,
    selection: Selection,
    metadata_only: bool,
}

impl WatchSpec {
    /// A kind whose objects live in namespaces.
    pub fn namespaced(resource: &ApiResource) -> Self {
        Self::new(&resource.group, &resource.version, &resource.kind, &resource.plural, true)
    }

    /// A kind whose objects have no namespace.
    pub fn cluster_scoped(resource: &ApiResource) -> Self {
        Self::new(&resource.group, &resource.version, &resource.kind, &resource.plural, false)
    }

    /// The kind of `crd`, at its stored version if that is served, which needs no conversion. `None` if it
    /// serves no version.
    pub fn of_crd(crd: &CustomResourceDefinition) -> Option<Self> {
        let (spec, names) = (&crd.spec, &crd.spec.names);
        let version =
            spec.versions.iter().filter(|version| version.served).max_by_key(|version| version.storage)?;
        Some(Self::new(&spec.group, &version.name, &names.kind, &names.plural, spec.scope == "Namespaced"))
    }

    /// The server sends only each object's `metadata`.
    pub fn metadata_only(self) -> Self {
        Self { metadata_only: true, ..self }
    }

    selection_options!();

    fn new(group: &str, version: &str, kind: &str, plural: &str, namespaced: bool) -> Self {
        let api_version = if group.is_empty() { version.to_owned() } else { format!("{group}/{version}") };
        let kind = KindInfo::new(&api_version, kind, plural, namespaced);
        Self { kind, selection: Selection::default(), metadata_only: false }
    }
}
