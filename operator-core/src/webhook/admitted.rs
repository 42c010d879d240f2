//! Showing a hook the writes that this replica has just let through, which its watches may not have brought yet.
//!
//! Without this, a rule such as "no two may share a name" would miss the second of two objects in one file.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use futures::future::join_all;
use parking_lot::Mutex;

use super::declared::{Admission, Objects};
use crate::{
    cache::{catalog::Caches, record::Record, shared::SharedStore},
    context::reader::Reader,
    install::webhooks::{AdmissionRule, Phase},
    vocabulary::{key::ObjectKey, kind::KindInfo, operation::Operation, version::Version},
};

const MOST_WRITES: usize = 64;
/// After this, a hook runs on the caches as they are.
const PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct Admitted {
    /// Those that any admission hook reads.
    stores: Vec<Arc<SharedStore>>,
    /// Of these, a mutating hook does not have the last word.
    validated: Vec<Arc<KindInfo>>,
    writes: Mutex<VecDeque<Write>>,
}

struct Write {
    kind: Arc<KindInfo>,
    key: ObjectKey,
    /// There is none in a create.
    replaced: Option<Version>,
    /// Each store that it concerns, and the UID that this showed under the key.
    awaited: Vec<(Arc<SharedStore>, Option<Box<str>>)>,
}

impl Write {
    fn is_shown(&self) -> bool {
        self.awaited.iter().all(|(store, shown)| match (store.record(&self.key), &self.replaced) {
            (Some(now), Some(replaced)) => now.version > *replaced,
            (now, _) => now.map(|now| now.uid.clone()) != *shown,
        })
    }
}

impl Admitted {
    pub(super) fn among<'a>(
        caches: &Caches,
        admissions: impl Iterator<Item = &'a Admission> + Clone,
    ) -> Self {
        let is_read = |store: &&Arc<SharedStore>| {
            admissions.clone().any(|admission| admission.stores.contains_key(&store.id))
        };
        let validating = admissions.clone().filter(|admission| admission.rule.phase == Phase::Validate);
        Self {
            stores: caches.declared().iter().filter(is_read).cloned().collect(),
            validated: validating.map(|admission| admission.rule.view.source.kind.clone()).collect(),
            writes: Mutex::default(),
        }
    }

    /// The write may still fail, or change nothing.
    pub(super) fn note(&self, rule: &AdmissionRule, operation: Operation, Objects { new, old }: Objects) {
        let kind = &rule.view.source.kind;
        let mut stores = self.stores.iter().filter(|store| store.kind == *kind).peekable();
        if stores.peek().is_none() || (rule.phase == Phase::Mutate && self.validated.contains(kind)) {
            return;
        }
        // One whose name is yet to be generated has no record.
        let Ok(new) = Record::parse(new, "") else { return };
        let replaced = old.and_then(|old| Record::parse(old, "").ok()).map(|old| old.version);
        let replaced = replaced.or_else(|| (operation == Operation::Delete).then(|| new.version.clone()));
        let awaited =
            stores.filter(|store| store.check_watched(new.key.namespace()).is_ok()).filter_map(|store| {
                let shown = store.record(&new.key).map(|record| record.uid.clone());
                let is_concerned = shown.is_some() || store.source.selectors.admit(|path| new.field(path));
                is_concerned.then(|| (store.clone(), shown))
            });
        let write = Write { kind: kind.clone(), key: new.key.clone(), replaced, awaited: awaited.collect() };
        let mut writes = self.writes.lock();
        writes.retain(|earlier| (&earlier.kind, &earlier.key) != (kind, &write.key));
        writes.push_front(write);
        writes.truncate(MOST_WRITES);
    }

    /// Reads live what `admission` could read and its caches do not show yet. Each write is asked about once.
    pub(super) async fn catch_up(&self, cx: Reader<'_>, admission: &Admission, reviewed: &ObjectKey) {
        let is_due = |write: &Write| {
            write.awaited.iter().any(|(store, _)| admission.stores.contains_key(&store.id))
                && (&write.kind, &write.key) != (&admission.rule.view.source.kind, reviewed)
        };
        let due: VecDeque<_> = {
            let mut writes = self.writes.lock();
            let (due, others) = writes.drain(..).partition(is_due);
            *writes = others;
            due
        };
        let reads = Vec::from_iter(
            due.iter().filter(|write| !write.is_shown()).map(|write| cx.read_live(&write.kind, &write.key)),
        );
        let _ = tokio::time::timeout(PATIENCE.min(admission.rule.timeout / 4), join_all(reads)).await;
    }
}
