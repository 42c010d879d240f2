//! Applies, prunes and tears down children of mixed kinds as one set.
//!
//! [`resolve`] checks the objects and sorts them by their [`order`]. The owner's [`inventory`] remembers their kinds,
//! and [`members`] finds the objects that exist. Each object is then written and pruned as any other child is, apart
//! from its [`placeholders`]. [`teardown`] deletes all of them.

pub(crate) mod inventory;
mod members;
pub(super) mod order;
mod placeholders;
pub(crate) mod resolve;
pub(super) mod teardown;

use std::sync::Arc;

use parking_lot::Mutex;

use self::{
    members::Remains,
    order::{ApplyStage, DeletionStage},
    resolve::{Rendered, SetMember},
};
use super::{
    children::{
        ApplyMethod, Child, Link, Owner, prune,
        teardown::{add_finalizer, can_add_finalizer},
    },
    target::Target,
};
use crate::{
    cache::Record,
    context::{AnyCx, ChildField, ChildPolicy, ChildSource, Cx, FieldName, PruneRequest, SetKinds},
    events::ObjectRef,
    queue::ReadScope,
    readiness::{KindFacts, Readiness},
    types::{
        ClusterError, ErrorKind, KindInfo, ResourceName,
        kind::{CRDS, NAMESPACES},
        marks,
    },
};

/// One `OwnedSet` field of a controller.
pub(crate) struct SetField {
    pub(crate) name: Arc<FieldName>,
    pub(crate) policy: ChildPolicy,
    pub(crate) kinds: SetKinds,
    /// The kinds of all the controller's sets, which share one inventory.
    pub(crate) controllers_kinds: Arc<Mutex<SetKinds>>,
}

/// An object as the server has it, with its kind.
pub(crate) type StoredMember = (Arc<KindInfo>, Arc<Record>);

impl SetField {
    /// Applies `rendered`, and asks for the owner's other objects to be pruned.
    pub(crate) async fn apply_only(
        &self,
        cx: &Cx,
        owner: &Owner<'_>,
        rendered: Result<Vec<Rendered>, ClusterError>,
    ) -> Result<Vec<StoredMember>, ClusterError> {
        let applied = async {
            let members = resolve::resolve(cx, self, owner, &rendered?).await?;
            self.apply_and_prune(cx, owner, &members).await
        };
        // The hook may ignore the error. Another call of this field must not then prune this call's objects.
        applied
            .await
            .inspect_err(|_| cx.children().iter_mut().for_each(|log| log.hold_back(&self.name, owner.uid())))
    }

    async fn apply_and_prune(
        &self,
        cx: &Cx,
        owner: &Owner<'_>,
        members: &[SetMember],
    ) -> Result<Vec<StoredMember>, ClusterError> {
        let (mut fields, is_ordered) = (Vec::<Arc<ChildField>>::new(), self.has_ordered_teardown(cx, owner));
        for SetMember { kind, .. } in members {
            if fields.iter().all(|field| field.kind != *kind) {
                let source = ChildSource::Opened(members::open(cx, kind, owner.uid()));
                let policy =
                    ChildPolicy { avoids_references: is_ordered && must_outlast_crds(kind), ..self.policy };
                fields.push(Arc::new(ChildField { policy, ..self.of_kind(kind.clone(), source) }));
            }
        }
        let lacks_reference = |field: &Arc<ChildField>| {
            let mut of_kind = members.iter().filter(|member| member.kind == field.kind);
            of_kind.any(|member| Link::of(&member.key, &member.desired, field.policy, owner) == Link::Label)
        };
        if fields.iter().any(lacks_reference) {
            add_finalizer(cx, owner)
                .await
                .map_err(|error| error.within("the set has objects that can have no owner reference"))?;
        }
        let rendered_kinds = Vec::from_iter(fields.iter().map(|field| ResourceName::of(&field.kind)));
        for log in cx.children().iter_mut() {
            fields.iter().for_each(|field| log.name_kind(&field.kind));
        }
        let owners_target = Target::of(owner.cx, &owner.kind, owner.meta);
        let mut dropped =
            inventory::edit(cx, &owners_target, owner.uid(), |kinds| kinds.extend(rendered_kinds.clone()))
                .await
                .map_err(|error| match error.kind() {
                    ErrorKind::Forbidden => error.and(
                        "A set lists its kinds on its owner, so the controller must have a `#[reconcile]` hook for the owner's kind",
                    ),
                    _ => error,
                })?;
        dropped.retain(|kind| !rendered_kinds.contains(kind));

        let stored = self.apply_in_stages(cx, owner, members, &fields).await?;

        // An object that is not written yet may be meant to replace one of those that would be pruned.
        let is_incomplete = stored.len() < members.len() || cx.unwritten().is_some();
        let mut requests = Vec::from_iter(
            fields.into_iter().map(|field| PruneRequest::new(field, owner.uid(), is_incomplete)),
        );
        let stated = self.controllers_kinds.lock().clone();
        let reported_on =
            ObjectRef { kind: owner.kind.clone(), key: owners_target.key, uid: owner.uid().into() };
        let listed_on = (owner.kind.clone(), reported_on.key.clone());
        for resource in dropped.into_iter().filter(|_| !is_incomplete) {
            match members::remains_of(cx, &stated, &reported_on, &resource).await? {
                Remains::Found(kind, source) => requests.push(PruneRequest {
                    dropped_from: Some(listed_on.clone()),
                    ..PruneRequest::new(Arc::new(self.of_kind(kind, source)), owner.uid(), false)
                }),
                Remains::None => inventory::remove(cx, &listed_on, owner.uid(), resource).await?,
                Remains::Unknown => {}
            }
        }
        for request in &mut requests {
            // Each field's kinds are in `stated` once.
            let count = |kinds: &SetKinds| {
                kinds.current.iter().filter(|name| name.includes(request.field.kind.resource())).count()
            };
            request.is_siblings_kind = count(&stated) > count(&self.kinds);
        }
        prune::request(cx, requests, members.iter().map(|member| (&*member.kind, &member.key))).await?;
        Ok(stored)
    }

    /// Within a stage, one failure does not stop the other writes. The next stage does not begin after a failure, since
    /// a workload would then roll out without its config.
    async fn apply_in_stages(
        &self,
        cx: &Cx,
        owner: &Owner<'_>,
        members: &[SetMember],
        fields: &[Arc<ChildField>],
    ) -> Result<Vec<StoredMember>, ClusterError> {
        // A run can end between two calls for the same owner. Pruning must not then delete the second call's objects.
        let is_again = cx.children().as_ref().is_some_and(|log| log.has_request_by(&self.name, owner.uid()));
        let method = if is_again { ApplyMethod::Apply } else { ApplyMethod::ApplyOnly };
        let stage_of = |member: &SetMember| ApplyStage::of(member.kind.resource());
        let mut stored = Vec::new();
        for stage in members.chunk_by(|one, other| stage_of(one) == stage_of(other)) {
            let mut results = Vec::new();
            for member in stage {
                let Some(field) = fields.iter().find(|field| field.kind == member.kind) else { continue };
                let written = write(cx, field, owner, member, method).await;
                results.push(written.map(|record| record.map(|record| (member.kind.clone(), record))));
            }
            let written = results.into_iter().collect::<Result<Vec<_>, _>>()?;
            stored.extend(written.into_iter().flatten());
            if stage.iter().any(|member| stage_of(member) == ApplyStage::Definitions) {
                stored.iter().try_for_each(check_ready)?;
            }
        }
        Ok(stored)
    }

    /// Whether the controller's sets may hold an add-on with a controller of its own. The garbage collector could
    /// delete that controller before the custom objects whose finalizers need it. This depends only on the stated
    /// kinds, so that it is the same for each of the controller's sets, and in each run.
    fn has_ordered_teardown(&self, cx: &Cx, owner: &Owner) -> bool {
        let stated = &self.controllers_kinds.lock().current.clone();
        let finalizer = marks::finalizer_of(cx.manager());
        stated.iter().any(|name| name.includes(CRDS))
            && stated.iter().any(|name| ApplyStage::of(name.resource()) == ApplyStage::Workloads)
            && can_add_finalizer(owner)
            && (owner.meta.deletion_timestamp.is_none()
                || owner.meta.finalizers.iter().flatten().any(|name| *name == finalizer))
    }

    fn of_kind(&self, kind: Arc<KindInfo>, source: ChildSource) -> ChildField {
        ChildField { kind, name: self.name.clone(), policy: self.policy, source }
    }
}

/// Whether an add-on's controller may need objects of this kind. They get no owner reference, since a deletion in the
/// foreground would delete them at once.
fn must_outlast_crds(kind: &KindInfo) -> bool {
    DeletionStage::of(kind.resource()) > DeletionStage::Crds
        && (!kind.holds_data() || kind.resource() == NAMESPACES)
}

async fn write(
    cx: &Cx,
    field: &ChildField,
    owner: &Owner<'_>,
    SetMember { kind, key, desired }: &SetMember,
    method: ApplyMethod,
) -> Result<Option<Arc<Record>>, ClusterError> {
    // The set may have created or labelled the namespace a moment ago.
    cx.reader().check_selected(kind, key.namespace()).map_err(|_| {
        ClusterError::waiting(format_args!(
            "the namespace {} to be served",
            key.namespace().unwrap_or_default()
        ))
    })?;
    let mut cached = None;
    if let ChildSource::Opened(watch) = &field.source {
        members::until_listed(watch).await?;
        // The key has subscribed to the objects with its owner's label, which covers most members with one entry.
        cached = watch.store().ok().and_then(|store| store.record(key));
        if cached.as_ref().is_none_or(|cached| cached.label(marks::OWNER_UID) != Some(owner.uid())) {
            cx.reader().depend(watch.id, ReadScope::Name(key.clone()));
        }
    }
    let desired = placeholders::without_filled(kind, desired.clone(), cached.as_deref(), cx.manager());
    Child::new(Target::named(cx, kind, key.clone()), field, owner, desired, method).write().await
}

fn check_ready((kind, record): &StoredMember) -> Result<(), ClusterError> {
    Readiness::of_record(kind, record, KindFacts::default()).into_result(&kind.kind, &record.key)
}
