//! The handle for objects that have no owner.

use std::{marker::PhantomData, sync::Arc};

use serde::Serialize;
use serde_json::{Value, json};

use super::{
    cache::{decoded, written},
    impl_clone_and_debug,
};
use crate::{
    cache::Record,
    client::body,
    context::{AnyCx, LiveCx, Place},
    declare::{Fields, Handle},
    types::{
        Action, ClusterError, ErrorKind, Kind, KindInfo, Need, Seal, Selection, Verb, View,
        view::namespace_options,
    },
    write::{Apply, Propagation, Target},
};

/// Creates, applies, patches and deletes objects of kind `K` that have no owner.
///
/// It watches nothing, so a later change to what it wrote runs no hook. For that, read the object
/// through a [`Cache`](crate::Cache), or make it a child through [`Owned`](crate::Owned).
///
/// ```
/// use k8s_openapi::api::core::v1::Node;
/// use operator_core::prelude::*;
/// use serde_json::json;
///
/// #[derive(Controller)]
/// struct Labeller {
///     #[handle(verbs = [patch])]
///     nodes: Writer<Node>,
/// }
///
/// #[hooks]
/// impl Labeller {
///     #[reconcile]
///     async fn label(&self, cx: &Cx, node: &Node) -> Result<()> {
///         let patch = json!({"metadata": {"labels": {"example.com/seen": "true"}}});
///         self.nodes.patch(cx, node, patch).await?;
///         Ok(())
///     }
/// }
/// ```
pub struct Writer<K> {
    kind: Arc<KindInfo>,
    verbs: Arc<[Verb]>,
    /// The namespaces that the writer is narrowed to, if any.
    view: Option<Arc<View>>,
    place: Place,
    marker: PhantomData<fn() -> K>,
}

impl_clone_and_debug!(Writer { kind, verbs, view, place });

const VERBS: [Verb; 4] = [Verb::Get, Verb::Create, Verb::Patch, Verb::Delete];

/// The options of a [`Writer`]. Each narrows both what it does and the operator's role.
#[derive(Debug, Default)]
#[must_use]
pub struct WriterOptions {
    verbs: Option<Vec<Verb>>,
    selection: Selection,
}

impl WriterOptions {
    /// Limits the writer to these verbs, out of `get`, `create`, `patch` and `delete`. `patch` and `delete` imply
    /// `get`.
    ///
    /// `create_if_absent` takes `get` and `create`. `apply` takes `patch`, and `create` for a new object.
    pub fn verbs(self, verbs: impl IntoIterator<Item = Verb>) -> Self {
        Self { verbs: Some(verbs.into_iter().collect()), ..self }
    }

    namespace_options!();
}

impl<K: Kind + Serialize> Handle for Writer<K> {
    type Options = WriterOptions;

    fn declare(fields: &mut Fields<'_>, WriterOptions { verbs, selection }: WriterOptions, _: Seal) -> Self {
        let (kind, mut verbs) = (KindInfo::of::<K>(), verbs.unwrap_or(VERBS.into()));
        if verbs.iter().all(|verb| verb.is_read()) || verbs.iter().any(|verb| !VERBS.contains(verb)) {
            fields.refuse(format_args!(
                "has a `Writer` of {kind} with the wrong verbs. Choose from `create`, `patch` and `delete`, and perhaps \
                 `get`. For others, use a `Raw`"
            ));
        }
        // A patch or a delete is planned from the current object, so both need `get`.
        if verbs.iter().any(|verb| matches!(verb, Verb::Patch | Verb::Delete)) {
            verbs.insert(0, Verb::Get);
        }
        let view = (selection != Selection::default()).then(|| View::new(kind.clone(), false, &selection));
        let view = view.and_then(|view| {
            view.map_err(|problem| fields.refuse(format_args!("cannot narrow its {kind}: {problem}"))).ok()
        });
        fields.need(match &view {
            Some(view) => Need::Narrowed(view.clone(), Action::on_object(&verbs)),
            None => Need::Anywhere(kind.clone(), Action::on_object(&verbs)),
        });
        Self { kind, verbs: verbs.into(), view: view.map(Arc::new), place: fields.place, marker: PhantomData }
    }
}

impl<K: Kind + Serialize> Writer<K> {
    /// Creates `object`, which has a name or a `generateName`. A name that is taken gives
    /// [`ErrorKind::AlreadyExists`].
    pub async fn create(&self, cx: &LiveCx, object: K) -> Result<Arc<K>, ClusterError> {
        let target = self.target(cx, &object, &[Verb::Create])?;
        let mut fields = body::desired(&object, &self.kind)?;
        match &object.meta().generate_name {
            Some(prefix) => {
                target.check_placed()?;
                body::edit_metadata(&mut fields, |metadata| {
                    drop(metadata.insert("generateName".into(), json!(prefix)))
                });
            }
            None => target.check_named()?,
        }
        decoded(&*target.create(fields).await?, &self.kind)
    }

    /// Creates `object` unless its name is taken, and returns whether it did.
    pub async fn create_if_absent(&self, cx: &LiveCx, object: K) -> Result<bool, ClusterError> {
        let target = self.target(cx, &object, &[Verb::Get, Verb::Create])?;
        target.check_named()?;
        if Target::named(cx, &self.kind, target.key.clone()).newest_known().await?.is_some() {
            target.note_skip();
            return Ok(false);
        }
        match target.create(body::desired(&object, &self.kind)?).await {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            result => result.map(|_| true),
        }
    }

    /// Creates or updates `object` by server-side apply, and returns it as the server has it.
    ///
    /// The fields that `object` sets become ours, even if another manager had them. Those that it no
    /// longer sets are removed. Nothing is sent if nothing would change. If `object` has a UID or a
    /// `resourceVersion`, the write lands only on that object or version.
    ///
    /// If another writer keeps undoing the write, `apply` and [`patch`](Self::patch) can be postponed. They then return
    /// the object as it is, and the key runs again.
    pub async fn apply(&self, cx: &LiveCx, object: K) -> Result<Arc<K>, ClusterError> {
        let (meta, target) = (object.meta(), self.target(cx, &object, &[Verb::Patch])?);
        target.check_named()?;
        let apply =
            Apply::new(target, body::desired(&object, &self.kind)?, self.verbs.contains(&Verb::Create));
        let target = &apply.target;
        let check = |current: Option<&Record>| {
            if let Some(uid) = &meta.uid {
                target.same_object(current, uid)?;
            }
            if current.is_none() {
                self.check_verb(target, Verb::Create)?;
            }
            match meta.resource_version.as_deref() {
                Some(seen) if current.is_none_or(|current| current.version.as_str() != seen) => {
                    Err(target.changed_since_read())
                }
                _ => Ok(()),
            }
        };
        written(apply.run(&check).await.map_err(|refusal| refusal.error)?, &apply)
    }

    /// Sends a JSON merge patch, in which a null removes a field. It lands only on `object`, never on
    /// a later object of the same name. Nothing is sent if nothing would change. A field that the kind lacks is an
    /// error.
    ///
    /// A list in the patch replaces the whole stored list, so the error is [`ErrorKind::Stale`] if the stored list has
    /// changed since `object` was read. If the patch has a `metadata.resourceVersion`, any change to the object gives
    /// that error.
    pub async fn patch(
        &self,
        cx: &LiveCx,
        object: &K,
        patch: impl Serialize,
    ) -> Result<Arc<K>, ClusterError> {
        let target = self.target(cx, object, &[Verb::Patch])?;
        let (uid, mut patch) = (target.uid_in(object.meta())?, body::to_fields(&patch, &self.kind)?);
        if self.kind.is_secret() {
            body::fold_string_data(&mut patch);
        }
        let required = patch.get("metadata").and_then(|metadata| metadata.get("resourceVersion")?.as_str());
        let patched = target.patch(uid, patch.clone(), |current, is_needed| {
            if required.is_some_and(|required| required != current.version.as_str()) {
                return Err(target.changed_since_read());
            }
            // Both versions are serialized through `K`, so that equal values have the same JSON.
            if is_needed && object.meta().resource_version.as_deref() != Some(current.version.as_str()) {
                let [seen, now] =
                    [object, &*decoded(current, &self.kind)?].map(|side| body::to_fields(side, &self.kind));
                if overwrites_a_changed_list(&patch, &seen?.into(), &now?.into()) {
                    return Err(target.stale("a list that the patch replaces changed since it was read"));
                }
            }
            Ok(())
        });
        decoded(&*patched.await?, &self.kind)
    }

    /// Deletes `object`, and in the background its children. It is no error if it is gone already, and
    /// a later object of the same name is left alone.
    pub async fn delete(&self, cx: &LiveCx, object: &K) -> Result<(), ClusterError> {
        let target = self.target(cx, object, &[Verb::Delete])?;
        let uid = target.uid_in(object.meta())?;
        target.delete(uid, Propagation::Background, |_| true).await
    }

    /// Refuses a verb or a namespace that the field does not declare, even if the operator's role happens to allow it.
    fn target<'a>(
        &'a self,
        cx: &'a LiveCx,
        object: &'a K,
        verbs: &[Verb],
    ) -> Result<Target<'a>, ClusterError> {
        cx.reader().check_place(self.place, self);
        let target = Target::of(cx, &self.kind, object.meta());
        verbs.iter().try_for_each(|verb| self.check_verb(&target, *verb))?;
        if let (Some(view), Some(namespace)) = (&self.view, target.key.namespace())
            && !view.scopes(cx.operator_namespace(), &Default::default()).contains(&Some(namespace.into()))
        {
            let reason = "its `Writer` is narrowed to other namespaces. Add this one to its `#[handle(...)]`";
            return Err(target.error(ErrorKind::Forbidden, reason));
        }
        Ok(target)
    }

    fn check_verb(&self, target: &Target, verb: Verb) -> Result<(), ClusterError> {
        let reason =
            format_args!("its `Writer` lacks the verb `{verb}`. Add it to its `#[handle(verbs = [...])]`");
        if self.verbs.contains(&verb) { Ok(()) } else { Err(target.error(ErrorKind::Forbidden, reason)) }
    }
}

/// Whether a JSON merge patch replaces a list that differs between two versions of its object.
fn overwrites_a_changed_list(patch: &body::BodyFields, seen: &Value, current: &Value) -> bool {
    patch.iter().any(|(name, value)| match value {
        Value::Object(patch) => overwrites_a_changed_list(patch, &seen[name], &current[name]),
        Value::Array(_) => seen[name] != current[name],
        _ => false,
    })
}
