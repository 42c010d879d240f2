//! Declaring a controller's admission webhooks.

use std::{collections::BTreeSet, marker::PhantomData, sync::Arc, time::Duration};

use heck::ToKebabCase;
use serde::Serialize;

use super::{Hooks, Mutate, Validate, registry::Registry};
use crate::{
    cache::{DecodeError, entry::decode},
    context::AdmissionCx,
    install::{AdmissionPhase, AdmissionRule},
    types::{Kind, KindInfo, Operation, Selection, View, names, view::namespace_options},
    webhook::{Admission, AdmissionCall, Mutation, ReviewedObjects, stored},
};

const OF_OTHER_KINDS: [&str; 9] =
    ["attach", "binding", "eviction", "exec", "log", "portforward", "proxy", "scale", "token"];

/// A node must write these resources to join the cluster. Their webhooks fail open by default, because there may be no
/// node yet on which a replica could run.
const NEEDED_TO_JOIN: [(&str, &str); 3] =
    [("", "nodes"), ("storage.k8s.io", "csinodes"), ("certificates.k8s.io", "certificatesigningrequests")];

/// The options of a [`Validate<K, ID>`] or a [`Mutate<K, ID>`].
#[must_use]
pub struct AdmissionHook<K, const ID: usize = 0> {
    name: &'static str,
    operations: BTreeSet<Operation>,
    subresources: Vec<String>,
    timeout: Duration,
    fails_open: Option<bool>,
    selection: Selection,
    marker: PhantomData<fn() -> K>,
}

impl<K, const ID: usize> AdmissionHook<K, ID> {
    /// `name` starts the webhook's name, which a user sees in each refusal.
    pub fn new(name: &'static str) -> Self {
        let (subresources, fails_open, selection, marker) = Default::default();
        let operations = [Operation::Create, Operation::Update].into();
        Self {
            name,
            operations,
            subresources,
            timeout: Duration::from_secs(10),
            fails_open,
            selection,
            marker,
        }
    }

    /// The operations that the webhook sees. The default is creates and updates.
    pub fn operations(self, operations: impl IntoIterator<Item = Operation>) -> Self {
        Self { operations: operations.into_iter().collect(), ..self }
    }

    /// The webhook also sees writes to these subresources, which must take a whole `K`, as `status` does.
    pub fn subresources(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { subresources: names.into_iter().map(Into::into).collect(), ..self }
    }

    /// How long the API server waits for the webhook, in whole seconds from 1 to 30. The default is 10.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Admits the write if no replica answers in time. By default such a write is refused, except for the kinds that a
    /// node needs to join the cluster: Node, CSINode and CertificateSigningRequest.
    pub fn fail_open(self) -> Self {
        Self { fails_open: Some(true), ..self }
    }

    /// Refuses the write if no replica answers in time, even for a kind that a node needs to join the cluster.
    pub fn fail_closed(self) -> Self {
        Self { fails_open: Some(false), ..self }
    }

    /// Only objects that have these labels, before or after the write.
    pub fn labels(mut self, selector: impl Into<String>) -> Self {
        self.selection.labels = selector.into();
        self
    }

    namespace_options!();

    fn mistake(&self, phase: AdmissionPhase) -> Option<String> {
        let mistake = match self.subresources.iter().find(|name| !names::is_label(name)) {
            Some(name) => return Some(format!("the subresource {name:?}. Name one as in `status`")),
            None if self.subresources.iter().any(|name| OF_OTHER_KINDS.contains(&name.as_str())) => {
                "a subresource that takes another kind of object, as `scale` and `eviction` do. Remove it"
            }
            None if !names::is_label(&self.name.to_kebab_case()) => {
                "a name that Kubernetes would refuse. Use up to 63 ASCII letters, digits and `_`"
            }
            None if self.operations.is_empty() => "no operation. Name one, or leave `operations` out",
            None if phase == AdmissionPhase::Mutate && self.operations.contains(&Operation::Delete) => {
                "the operation `delete`, which has no object to edit. Use `#[validate]`"
            }
            None if !(1..=30).contains(&self.timeout.as_secs()) || self.timeout.subsec_nanos() > 0 => {
                "a `timeout` that Kubernetes would refuse. Use whole seconds, from 1s to 30s"
            }
            None => return None,
        };
        Some(mistake.into())
    }
}

impl<C: Hooks> Registry<'_, C> {
    /// Adds one of the controller's [`Validate`] hooks.
    pub fn validate<K: Kind, const ID: usize>(&mut self, options: AdmissionHook<K, ID>)
    where
        C: Validate<K, ID>,
    {
        let instance = self.instance.clone();
        let call: AdmissionCall = Box::new(move |cx, objects| {
            let instance = instance.clone();
            Box::pin(async move {
                let Some((object, old)) = decoded::<K>(cx, objects) else { return Ok(None) };
                instance.validate(cx, &object, old.as_ref()).await.map(|()| None)
            })
        });
        self.admission(AdmissionPhase::Validate, options, call);
    }

    /// Adds one of the controller's [`Mutate`] hooks.
    pub fn mutate<K: Kind + Serialize, const ID: usize>(&mut self, options: AdmissionHook<K, ID>)
    where
        C: Mutate<K, ID>,
    {
        let instance = self.instance.clone();
        let call: AdmissionCall = Box::new(move |cx, objects| {
            let instance = instance.clone();
            Box::pin(async move {
                let Some((mut object, old)) = decoded::<K>(cx, objects) else { return Ok(None) };
                let mutation = Mutation::begin(objects.new, &object)?;
                instance.mutate(cx, &mut object, old.as_ref()).await?;
                Ok(mutation.patch_to(&object)?)
            })
        });
        self.admission(AdmissionPhase::Mutate, options, call);
    }

    fn admission<K: Kind, const ID: usize>(
        &mut self,
        phase: AdmissionPhase,
        options: AdmissionHook<K, ID>,
        call: AdmissionCall,
    ) {
        let (kind, hook, controller): (Arc<KindInfo>, _, _) =
            (KindInfo::of::<K>(), options.name, self.fields.controller);
        self.note(phase.name(), Some(&kind.kind), Some(hook));
        if let Some(mistake) = options.mistake(phase) {
            return self.refuse(format_args!("has a webhook `{hook}` with {mistake}"));
        }
        let view = match View::new(kind, false, &options.selection) {
            Ok(view) => view,
            Err(problem) => {
                return self.refuse(format_args!("cannot narrow its webhook `{hook}`: {problem}"));
            }
        };
        let AdmissionHook { operations, subresources, timeout, fails_open, .. } = options;
        let fails_open = fails_open.unwrap_or(NEEDED_TO_JOIN.contains(&view.source.kind.resource()));
        let rule = AdmissionRule {
            phase,
            controller,
            hook: hook.to_kebab_case(),
            view,
            operations,
            subresources,
            timeout,
            fails_open,
        };
        let admission = Admission { rule, stores: self.stores_of_handles.clone(), call };
        if !self.fields.declarations.webhooks.add(admission) {
            self.refuse(format_args!("has two webhooks called `{hook}`. Rename one"));
        }
    }
}

/// Decodes the new and the old object. If that fails, denies the write and returns `None`.
fn decoded<K: Kind>(
    cx: &AdmissionCx,
    ReviewedObjects { new, old }: ReviewedObjects,
) -> Option<(K, Option<K>)> {
    let kind = KindInfo::of::<K>();
    let deny = |DecodeError { path, problem, .. }| {
        let remedy = if cx.operation() == Operation::Delete { ". Correct the object first" } else { "" };
        cx.deny(path.trim_start_matches('.'), problem + remedy);
    };
    let object = decode(new, &kind).map_err(deny).ok()?;
    let old = match old.map(|old| (old, decode(old, &kind))) {
        None => None,
        Some((_, Ok(old))) => Some(old),
        Some((old, Err(error))) => {
            let decodes = |object: &serde_json::Value| decode::<K>(&object.to_string(), &kind).is_ok();
            let repaired = old
                .parse()
                .ok()
                .zip(new.parse().ok())
                .and_then(|(old, new)| stored::repaired(&old, new, &decodes));
            let problem = format!("the stored {} does not decode ({error})", kind.kind);
            let Some(repaired) = repaired.and_then(|repaired| decode(&repaired.to_string(), &kind).ok())
            else {
                cx.deny("", format!("{problem}, and this update changes too much else to be judged. Correct only that first"));
                return None;
            };
            cx.warn(format!("{problem}, so the rules take that field to have had its new value"));
            Some(repaired)
        }
    };
    Some((object, old))
}
