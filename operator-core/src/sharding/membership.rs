//! One member's reading of the lock: which shards it is given, and for how long the lock protects its work on them.

use std::sync::Arc;

use super::assignment::{Allotment, Assignment};
use crate::{
    election::{LockView, LockWriter},
    env::BootTime,
    fence::Fence,
};

pub(crate) struct Membership {
    /// The name of the member's Lease.
    pub(crate) name: String,
    /// The fence of that Lease. It is closed here if the lock no longer protects the member.
    pub(crate) fence: Arc<Fence>,
    pub(crate) assignment: Assignment,
    /// The annotation from which `assignment` was parsed.
    text: Option<String>,
    /// The revision of the last allotment, or 0 if the lock has never named this member.
    revision: u64,
    /// The lock is known not to have named this member before this time.
    unnamed_until: BootTime,
}

impl Membership {
    /// `began` is a time before the member's Lease was created.
    pub(crate) fn new(name: String, fence: Arc<Fence>, began: BootTime) -> Self {
        Self { name, fence, assignment: Assignment::default(), text: None, revision: 0, unnamed_until: began }
    }

    pub(crate) fn allotment(&self) -> Option<&Allotment> {
        self.assignment.members.get(&self.name)
    }

    /// Takes in a view of the lock. Returns the allotment if it has a new revision, on which the member may act.
    pub(crate) fn observe(&mut self, view: &LockView) -> Option<Allotment> {
        if self.text != view.assignment {
            self.text.clone_from(&view.assignment);
            self.assignment =
                self.text.iter().find_map(|text| serde_json::from_str(text).ok()).unwrap_or_default();
        }
        let revision = self.allotment().map_or(0, |allotment| allotment.revision);
        let is_protected = match view.writer {
            _ if revision < self.revision => false,
            _ if revision == 0 => {
                self.unnamed_until = self.unnamed_until.max(view.read_at);
                return None;
            }
            // An unsharded leader could have come and gone while the lock was not read.
            LockWriter::Sharded(time) => {
                (self.revision > 0 || self.fence.limit(self.unnamed_until + time))
                    && self.fence.limit(view.written_after.max(self.unnamed_until) + time)
            }
            LockWriter::Unsharded => false,
            LockWriter::Nobody => return None,
        };
        if !is_protected {
            self.fence.close();
        }
        let is_new = is_protected && std::mem::replace(&mut self.revision, revision) < revision;
        self.allotment().filter(|_| is_new).cloned()
    }
}
