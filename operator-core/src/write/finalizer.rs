//! Putting our finalizers on an object and taking them off, without touching anyone else's.

use serde_json::json;

use super::{attempt::Guard, target::Target};
use crate::{
    cache::Record,
    client::{BodyFields, Call, Patch},
    types::ClusterError,
};

impl Target<'_> {
    /// An object that is being deleted takes no new finalizer, and is left alone.
    pub(crate) async fn add_finalizers(&self, uid: &str, names: &[&str]) -> Result<(), ClusterError> {
        self.edit_finalizers(uid, |current, finalizers| {
            for name in names {
                if !current.deleting && !finalizers.iter().any(|present| present == name) {
                    finalizers.push((*name).to_owned());
                }
            }
        })
        .await
    }

    pub(crate) async fn remove_finalizer(&self, uid: &str, name: &str) -> Result<(), ClusterError> {
        self.edit_finalizers(uid, |_, finalizers| finalizers.retain(|present| present != name)).await
    }

    /// A merge patch replaces the whole list, which is safe only on the version that was read.
    async fn edit_finalizers(
        &self,
        uid: &str,
        edit: impl Fn(&Record, &mut Vec<String>),
    ) -> Result<(), ClusterError> {
        let written = self.write(|current, guard| {
            let Some(current) = current.filter(|current| *current.uid == *uid) else { return Ok(None) };
            let mut finalizers = current.finalizers();
            edit(current, &mut finalizers);
            if finalizers == current.finalizers() {
                return Ok(None);
            }
            let patch = match guard {
                Guard::Version => {
                    let patch =
                        BodyFields::from_iter([("metadata".into(), json!({"finalizers": finalizers}))]);
                    Patch::Merge(guard.body(patch, Some(current)))
                }
                Guard::Uid => {
                    let stored = self.json_of(current)?;
                    let mut changed = stored.clone();
                    changed["metadata"]["finalizers"] = json!(finalizers);
                    guard.json_patch(current, &stored, &changed, &["/metadata/deletionTimestamp"])
                }
            };
            Ok(Some(Call::SetFinalizers(patch)))
        });
        written.await.map(drop)
    }
}
