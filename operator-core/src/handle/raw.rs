//! The handle for whatever the others cannot do.

use std::{marker::PhantomData, sync::Arc};

use kube::Api;

use super::impl_clone_and_debug;
use crate::{
    context::{AnyCx, LiveCx, Place},
    declare::{Fields, Handle},
    types::{Action, Kind, KindInfo, Need, Seal, Verb},
    write::RawAccess,
};

/// A plain `kube::Api<K>`, limited to the verbs and the subresource that its field states.
///
/// Its writes are fenced, and later cached reads show them. They are not guarded, skipped or retried,
/// and they can wake their own key. A stream such as `exec` counts as `create`, and is fenced only when
/// it is opened.
///
/// ```
/// use k8s_openapi::api::apps::v1::Deployment;
/// use kube::api::{Patch, PatchParams};
/// use operator_core::prelude::*;
///
/// #[derive(Controller)]
/// struct Night {
///     #[handle(subresource = "scale", verbs = [patch])]
///     scales: Raw<Deployment>,
/// }
///
/// #[hooks]
/// impl Night {
///     #[reconcile(labels = "example.com/sleep")]
///     async fn sleep(&self, cx: &Cx, deployment: &Deployment) -> Result<()> {
///         let api = self.scales.namespaced(cx, deployment.namespace().unwrap_or_default());
///         let none = Patch::Merge(serde_json::json!({"spec": {"replicas": 0}}));
///         api.patch_scale(&deployment.name_any(), &PatchParams::default(), &none).await?;
///         Ok(())
///     }
/// }
/// ```
pub struct Raw<K> {
    kind: Arc<KindInfo>,
    access: Arc<RawAccess>,
    place: Place,
    marker: PhantomData<fn() -> K>,
}

impl_clone_and_debug!(Raw { kind, access, place });

/// The options of a [`Raw`], of which [`verbs`](Self::verbs) is required.
#[derive(Debug, Default)]
#[must_use]
pub struct RawOptions {
    verbs: Vec<Verb>,
    subresource: Option<String>,
}

impl RawOptions {
    /// The verbs that the handle may use.
    pub fn verbs(self, verbs: impl IntoIterator<Item = Verb>) -> Self {
        Self { verbs: verbs.into_iter().collect(), ..self }
    }

    /// Applies the verbs to a subresource, such as `scale` or `exec`, instead of the objects themselves.
    pub fn subresource(self, name: impl Into<String>) -> Self {
        Self { subresource: Some(name.into()), ..self }
    }
}

impl<K: Kind> Handle for Raw<K> {
    type Options = RawOptions;

    fn declare(fields: &mut Fields<'_>, RawOptions { verbs, subresource }: RawOptions, _: Seal) -> Self {
        let kind = KindInfo::of::<K>();
        if verbs.is_empty() {
            fields.refuse(format_args!("has a `Raw` of {kind} with no verb. Add `#[handle(verbs = [...])]`"));
        }
        let mut action = Action { verbs: verbs.clone(), subresource: subresource.clone() };
        // kube opens a stream with a GET, and servers check that as `get`, as `create` or as both.
        let is_stream = matches!(subresource.as_deref(), Some("exec" | "attach" | "portforward"));
        action.verbs.extend(is_stream.then_some(Verb::Get));
        fields.need(Need::Anywhere(kind.clone(), action));
        Self {
            access: Arc::new(RawAccess { kind: kind.clone(), subresource, verbs }),
            kind,
            place: fields.place,
            marker: PhantomData,
        }
    }
}

impl<K: Kind> Raw<K> {
    /// An `Api` for the objects of one namespace. It works for as long as the term lasts.
    pub fn namespaced(&self, cx: &LiveCx, namespace: impl AsRef<str>) -> Api<K>
    where
        K: kube::Resource<Scope = k8s_openapi::NamespaceResourceScope>,
    {
        cx.reader().check_place(self.place, self);
        Api::namespaced(self.access.client(cx), namespace.as_ref())
    }

    /// An `Api` for a cluster-scoped kind, or for lists across namespaces.
    pub fn all(&self, cx: &LiveCx) -> Api<K> {
        cx.reader().check_place(self.place, self);
        Api::all(self.access.client(cx))
    }
}
