//! Makes the writes that this replica has just admitted visible to a hook, even if the watches have not delivered them
//! yet.
//!
//! Without this, a rule such as "no two may share a name" would miss the second of two objects in one file.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::future::join_all;
use parking_lot::Mutex;

use crate::{
    cache::{Caches, Parser, SharedStore},
    context::{AdmissionCx, AnyCx},
    install::{AdmissionPhase, AdmissionRule},
    types::{KindInfo, ObjectKey, Operation, Version},
    webhook::{Admission, ReviewedObjects},
};

const MAX_WRITES: usize = 256;
/// The most live reads per review. A client that writes many objects concurrently gets no guarantee, and must not cause
/// many reads.
const MAX_READS: usize = 4;
/// A write that a live read does not show after this long has failed.
const TIME_TO_LAND: Duration = Duration::from_secs(1);
/// If the live reads take longer than this, the hook runs on the caches as they are.
const LIVE_READ_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct AdmittedWrites {
    /// The stores that any admission hook reads.
    stores: Vec<Arc<SharedStore>>,
    /// The kinds that have a validating hook. Their writes are recorded after validation, which may still deny a
    /// mutated write.
    validated: Vec<Arc<KindInfo>>,
    writes: Mutex<VecDeque<Arc<AdmittedWrite>>>,
}

struct AdmittedWrite {
    user: Option<String>,
    admitted_at: Instant,
    kind: Arc<KindInfo>,
    key: ObjectKey,
    /// The resource version that the write replaces, or `None` for a create.
    replaced: Option<Version>,
    /// Each store that should show the write, with the UID that the store had under the key at admission.
    awaited: Vec<(Arc<SharedStore>, Option<Box<str>>)>,
}

impl AdmittedWrite {
    fn is_shown(&self) -> bool {
        self.awaited.iter().all(|(store, shown)| match (store.record(&self.key), &self.replaced) {
            (Some(now), Some(replaced)) => now.version > *replaced,
            (now, _) => now.map(|now| now.uid.clone()) != *shown,
        })
    }
}

impl AdmittedWrites {
    pub(super) fn among<'a>(
        caches: &Caches,
        admissions: impl Iterator<Item = &'a Admission> + Clone,
    ) -> Self {
        let is_read = |store: &&Arc<SharedStore>| {
            admissions.clone().any(|admission| admission.stores.contains_key(&store.id))
        };
        let validating =
            admissions.clone().filter(|admission| admission.rule.phase == AdmissionPhase::Validate);
        Self {
            stores: caches.declared().iter().filter(is_read).cloned().collect(),
            validated: validating.map(|admission| admission.rule.view.source.kind.clone()).collect(),
            writes: Mutex::default(),
        }
    }

    /// Records an admitted write. The write may still fail, or change nothing.
    pub(super) fn note(
        &self,
        rule: &AdmissionRule,
        cx: &AdmissionCx,
        ReviewedObjects { new, old }: ReviewedObjects,
    ) {
        let kind = &rule.view.source.kind;
        let mut stores = self.stores.iter().filter(|store| store.kind == *kind).peekable();
        if stores.peek().is_none() || (rule.phase == AdmissionPhase::Mutate && self.validated.contains(kind))
        {
            return;
        }
        // An object whose name is yet to be generated does not parse, and is not recorded.
        let parser = Parser::new("");
        let Ok(new) = parser.parse(new) else { return };
        let replaced = old.and_then(|old| parser.parse(old).ok()).map(|old| old.version);
        let replaced = replaced.or_else(|| (cx.operation == Operation::Delete).then(|| new.version.clone()));
        let awaited =
            stores.filter(|store| store.check_watched(new.key.namespace()).is_ok()).filter_map(|store| {
                let shown = store.record(&new.key).map(|record| record.uid.clone());
                let is_concerned = shown.is_some() || store.source.selectors.matches(|path| new.field(path));
                is_concerned.then(|| (store.clone(), shown))
            });
        let (user, admitted_at) = (cx.user.username.clone(), cx.api.env.now());
        let write = AdmittedWrite {
            user,
            admitted_at,
            kind: kind.clone(),
            key: new.key.clone(),
            replaced,
            awaited: awaited.collect(),
        };
        let mut writes = self.writes.lock();
        writes.retain(|earlier| (&earlier.kind, &earlier.key) != (kind, &write.key));
        writes.push_front(write.into());
        writes.truncate(MAX_WRITES);
    }

    /// Reads from the API server the objects that the same user wrote last, if the hook's caches should show those
    /// writes and do not yet.
    pub(super) async fn catch_up(&self, cx: &AdmissionCx, admission: &Admission, reviewed: &ObjectKey) {
        let is_due = |write: &&Arc<AdmittedWrite>| {
            write.user == cx.user.username
                && write.awaited.iter().any(|(store, _)| admission.stores.contains_key(&store.id))
                && (&write.kind, &write.key) != (&admission.rule.view.source.kind, reviewed)
        };
        let (due, asked_at) = {
            let mut writes = self.writes.lock();
            writes.retain(|write| !write.is_shown());
            (Vec::from_iter(writes.iter().filter(is_due).take(MAX_READS).cloned()), cx.api.env.now())
        };
        let reads = Vec::from_iter(due.iter().map(|write| cx.reader().read_live(&write.kind, &write.key)));
        let _ =
            tokio::time::timeout(LIVE_READ_TIMEOUT.min(admission.rule.timeout / 4), join_all(reads)).await;
        let has_failed = |write: &Arc<AdmittedWrite>| {
            asked_at > write.admitted_at + TIME_TO_LAND && due.iter().any(|read| Arc::ptr_eq(read, write))
        };
        self.writes.lock().retain(|write| !has_failed(write));
    }
}
