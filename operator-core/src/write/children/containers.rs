//! Retains the Namespace and the CRD of a retained child, if they are children of the same owner. Deleting either of
//! them would delete the child with it.

use k8s_openapi::{
    api::core::v1::Namespace, apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};

use super::{
    Child,
    link::{is_retained, set_references},
    ownership::is_applied_for,
};
use crate::{
    cache::Record,
    client::Call,
    diff::FieldPath,
    types::{Cause, ClusterError, KindInfo, ObjectKey, managers, marks},
    write::{apply::annotation_path, target::Target},
};

impl Child<'_> {
    /// Call this before writing a retained child, so that no crash leaves the child in a container that can be deleted.
    pub(super) async fn retain_containers(&self) -> Result<(), ClusterError> {
        let Target { cx, kind, key, .. } = self.target();
        let containers = [
            key.namespace().map(|name| (KindInfo::of::<Namespace>(), name.to_owned())),
            (!kind.is_built_in()).then(|| (KindInfo::of::<CustomResourceDefinition>(), kind.to_string())),
        ];
        for (kind, name) in containers.into_iter().flatten() {
            let key = ObjectKey::new(None, &name);
            let cached = cx.cached(&kind, &key).flatten();
            let has_opted_out =
                |found: &Record| found.annotation(marks::RETAIN).is_some() && !is_retained(found);
            let Some(container) =
                cached.filter(|found| is_applied_for(found, cx, self.owner.uid()) && !has_opted_out(found))
            else {
                continue;
            };
            let writer = Target::named(cx, &kind, key.clone());
            let writer = writer.written_by(writer.manager_with(managers::REPAIR));
            let written = writer.write(|current, guard| {
                let current = writer.same_object(current, &container.uid)?;
                let stored = writer.json_of(current)?;
                let mut retained = stored.clone();
                set_references(&mut retained, |references| {
                    references.retain(|reference| reference["uid"] != self.owner.uid());
                });
                FieldPath::of_fields(["metadata", "labels", marks::OWNER_UID]).remove(&mut retained);
                annotation_path(marks::BELONGS_TO).set(&mut retained, self.owner.mark_on(&key).into());
                annotation_path(marks::RETAIN).set(&mut retained, "true".into());
                let unchanged = ["/metadata/ownerReferences"];
                Ok(Some(Call::Patch(guard.json_patch(current, &stored, &retained, &unchanged))))
            });
            written.await?;
            // The hook has to apply the container once more, as a retained child.
            let cause = Cause::Change(cx.term().changed_object(&kind, key));
            cx.schedule(|scheduler, run| scheduler.wake(cx.env().now(), run.queue_key.clone(), cause));
        }
        Ok(())
    }
}
