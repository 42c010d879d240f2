//! The objects of a lock, with the API server's rule for conditional writes.

use crate::{
    election::record::{LockRecord, Stored},
    types::Version,
};

pub(super) enum LockCall {
    Get,
    /// Replaces the object if it has this version, or creates the object if the version is `None`.
    Put(Option<Version>, LockRecord),
}

pub(super) enum ServerReply {
    Object(Option<Stored>),
    Conflict,
}

pub(super) struct Server {
    pub(super) objects: Vec<Option<Stored>>,
    pub(super) revision: u64,
}

impl Server {
    pub(super) fn serve(&mut self, object: usize, call: LockCall) -> ServerReply {
        match call {
            LockCall::Get => {}
            LockCall::Put(basis, record)
                if basis.as_ref() == self.objects[object].as_ref().map(|now| &now.version) =>
            {
                self.store(object, Some(record));
            }
            LockCall::Put(..) => return ServerReply::Conflict,
        }
        ServerReply::Object(self.objects[object].clone())
    }

    /// Stores `record` in the object, or deletes the object if `record` is `None`.
    pub(super) fn store(&mut self, object: usize, record: Option<LockRecord>) {
        self.revision += 1;
        let uid = self.objects[object].take().map_or_else(|| self.revision.to_string().into(), |old| old.uid);
        self.objects[object] = record.map(|record| Stored { uid, version: self.version(), record });
    }

    pub(super) fn version(&self) -> Version {
        self.revision.to_string().as_str().into()
    }
}
