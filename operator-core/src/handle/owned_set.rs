//! The handle for children of mixed kinds.

use std::{fmt, sync::Arc};

use kube::api::{DynamicObject, TypeMeta};

use super::{manifests::Manifests, owned::child_options};
use crate::{
    context::{AnyCx, ChildPolicy, Cx, Place, SetAccess, SetKinds},
    declare::{Fields, Handle},
    types::{AsObject, ClusterError, Need, ResourceName, Seal, Verb},
    write::{Owner, set::SetField},
};

/// Applies children of mixed kinds, such as the rendered YAML of an add-on, as one set.
///
/// The field states the kinds that the set may have, and the operator's role follows from that.
///
/// ```
/// use k8s_openapi::api::core::v1::Namespace;
/// use operator_core::prelude::*;
///
/// #[derive(Controller)]
/// struct Installer {
///     #[handle(kinds = ["serviceaccounts", "deployments.apps"])]
///     agent: OwnedSet,
///     manifest: Given<String>,
/// }
///
/// #[hooks]
/// impl Installer {
///     #[reconcile]
///     async fn install(&self, cx: &Cx, namespace: &Namespace) -> Result<()> {
///         let rendered = self.manifest.replace("NAMESPACE", &namespace.name_any());
///         self.agent.apply_only(cx, namespace, rendered).await?.ready(cx)?;
///         Ok(())
///     }
/// }
/// ```
#[derive(Clone)]
pub struct OwnedSet(Arc<SetField>, Place);

/// The options of an [`OwnedSet`], which needs [`kinds`](Self::kinds) or [`groups`](Self::groups).
#[derive(Debug, Default)]
#[must_use]
pub struct OwnedSetOptions {
    kinds: Vec<String>,
    groups: Vec<String>,
    retired: Vec<String>,
    policy: ChildPolicy,
    escalates: bool,
}

impl OwnedSetOptions {
    /// The resources that the set may have, as RBAC names them: `secrets`, `deployments.apps`.
    pub fn kinds(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { kinds: names.into_iter().map(Into::into).collect(), ..self }
    }

    /// The API groups of which the set may have any kind, such as `metallb.io`.
    pub fn groups(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { groups: names.into_iter().map(Into::into).collect(), ..self }
    }

    /// The resources that an earlier release had in the set, written as in [`kinds`](Self::kinds) or as `*.group`. The
    /// operator may only list and delete them, which is enough to prune what is left.
    pub fn retired(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { retired: names.into_iter().map(Into::into).collect(), ..self }
    }

    child_options!();
}

impl Handle for OwnedSet {
    type Options = OwnedSetOptions;

    fn declare(fields: &mut Fields<'_>, options: OwnedSetOptions, _: Seal) -> Self {
        let OwnedSetOptions { kinds, groups, retired, policy, escalates } = options;
        if kinds.is_empty() && groups.is_empty() && retired.is_empty() {
            fields.refuse(
                r#"has an `OwnedSet` that states no kinds. Add `#[handle(kinds = ["secrets", "deployments.apps"])]`"#,
            );
        }
        let mut parse = |names: Vec<String>, prefix: &str, remedy: &str| {
            let parsed = names.iter().filter_map(|name| {
                let parsed = format!("{prefix}{name}").parse::<ResourceName>();
                parsed
                    .map_err(|()| {
                        fields.refuse(format_args!("has an `OwnedSet` that states {name:?}. {remedy}"))
                    })
                    .ok()
            });
            Vec::from_iter(parsed)
        };
        let as_resource =
            "Write a kind as its lower-case plural and its group, as in `secrets` or `deployments.apps`";
        let as_group =
            "Name each group in full, with no version, and list the kinds of the core group in `kinds`";
        let current = [parse(kinds, "", as_resource), parse(groups, "*.", as_group)].concat();
        let kinds = SetKinds { current, retired: parse(retired, "", as_resource) };

        let to_keep = [Verb::Get, Verb::List, Verb::Watch, Verb::Create, Verb::Patch, Verb::Delete];
        for (names, verbs) in [(&kinds.current, &to_keep[..]), (&kinds.retired, &[Verb::List, Verb::Delete])]
        {
            names.iter().for_each(|name| fields.need(Need::Named(name.clone(), verbs.into())));
        }
        fields.need_for_children(
            |resource| kinds.access_to(resource) == Some(SetAccess::Watch),
            policy,
            escalates,
        );
        let controllers_kinds = fields.set_kinds.clone();
        controllers_kinds.lock().current.extend(kinds.current.iter().cloned());
        controllers_kinds.lock().retired.extend(kinds.retired.iter().cloned());
        Self(
            Arc::new(SetField { name: fields.name_owned(None), policy, kinds, controllers_kinds }),
            fields.place,
        )
    }
}

impl OwnedSet {
    /// Applies each of `manifests` as a child of `owner`, prunes the set's other objects, and returns the objects as
    /// the server has them. Call [`ready`](crate::Ready::ready) on the result to wait for them.
    ///
    /// All objects are checked first. If one does not parse, is given twice or is of a kind that the field does not
    /// state, nothing is applied or pruned. The same holds if there is no object, unless you pass [`Manifests::none`].
    ///
    /// Namespaces and CRDs are applied first, and the error is [`Waiting`](crate::ErrorKind::Waiting) until they are
    /// ready. Then come settings, bindings, workloads, custom objects, and webhooks last. Pruning works as in
    /// [`Owned::apply_only`](crate::Owned::apply_only), with webhooks and custom objects first, and also covers kinds
    /// that the set no longer has. Nothing is pruned unless every object was applied.
    ///
    /// An object with no namespace gets the owner's. An object can be in any watched namespace, or in none.
    pub async fn apply_only<Form>(
        &self,
        cx: &Cx,
        owner: &impl AsObject<Form>,
        manifests: impl Into<Manifests>,
    ) -> Result<Vec<Arc<DynamicObject>>, ClusterError> {
        cx.reader().check_place(self.1, self);
        let (owner, rendered) = (Owner::of(cx, owner.as_object())?, manifests.into().checked());
        let stored = Box::pin(self.0.apply_only(cx, &owner, rendered)).await?;
        let objects = stored.into_iter().map(|(kind, record)| {
            let object = record.decode(&kind).map_err(|error| error.about(&record.key))?;
            let types = TypeMeta { api_version: kind.api_version.clone(), kind: kind.kind.to_string() };
            Ok(Arc::new(DynamicObject { types: Some(types), ..object }))
        });
        objects.collect()
    }
}

impl fmt::Debug for OwnedSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("OwnedSet").field(&self.0.name.text).finish()
    }
}
