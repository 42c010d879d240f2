//! Creating a child whose contents are never written again.
//!
//! The request is a create and not an apply. The API server lets only one create of a name succeed, so however often a
//! hook runs and whichever replies are lost, only one version of the contents is ever stored.

use std::sync::Arc;

use super::Child;
use crate::{
    cache::Record,
    client::body,
    context::AnyCx,
    term::WriteType,
    types::{ClusterError, ErrorKind},
    write::{apply::Precondition, at_rest::DesiredState, fight::Repeat},
};

impl Child<'_> {
    /// Returns the child as the server has it, or `None` if it does not exist or is not ours yet.
    pub(super) async fn create_once(&self) -> Result<Option<Arc<Record>>, ClusterError> {
        let target = self.target();
        let new = self.apply.as_new_object();
        if target.kind.resource() == ("batch", "jobs") && new["spec"].get("ttlSecondsAfterFinished").is_some()
        {
            let reason = "it would run again each time that it expires. Leave out `ttlSecondsAfterFinished`";
            return Err(target.error(ErrorKind::Invalid, reason));
        } else if let Some(current) = target.newest_known().await? {
            return self.keep(&current).await;
        }
        // The contents may differ in each run, so they play no part in detecting a fight.
        let desired = DesiredState { write: WriteType::Apply, hash: 0, differences: &|_| Vec::new() };
        let repeat =
            Repeat { desired: &desired, current: None, differences: &[], owner: self.apply.owner.as_ref() };
        if !self.allows(None).await? || target.postpones(&repeat).await {
            return Ok(None);
        }
        match target.create(body::into_fields(new)).await {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                let current = target.cx.reader().read_live(target.kind, &target.key).await?;
                self.keep(&*current.ok_or_else(|| target.stale("it is gone"))?).await
            }
            created => created.inspect(|_| target.count_write(&repeat)).map(Some),
        }
    }

    async fn keep(&self, current: &Record) -> Result<Option<Arc<Record>>, ClusterError> {
        if !self.allows(Some(current)).await? {
            return Ok(None);
        }
        let kept = self.relink(self.target(), current).await?;
        if kept.is_same_version(current) {
            self.target().note_skip();
        }
        Ok(Some(kept))
    }
}
