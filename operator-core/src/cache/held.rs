//! The two forms in which a store holds an object: whole, or as a [stub](super::residency) that takes one allocation.

use std::sync::Arc;

use super::{entry::Entry, record::Record};
use crate::types::ObjectKey;

pub(crate) enum HeldObject {
    Whole(Arc<Entry>),
    /// A letter for how the object is being deleted, then its UID, a line feed and its version.
    Stub(Box<str>),
}

const LIVE: char = '-';
const DELETING: char = 'd';
const ORPHANING: char = 'o';

impl From<Arc<Entry>> for HeldObject {
    fn from(entry: Arc<Entry>) -> Self {
        if entry.is_stub() { Self::stub_of(&entry.record) } else { Self::Whole(entry) }
    }
}

impl HeldObject {
    pub(super) fn stub_of(Record { uid, version, deleting, orphans_children, .. }: &Record) -> Self {
        let mut text = String::with_capacity(uid.len() + version.as_str().len() + 2);
        text.push(match (deleting, orphans_children) {
            (_, true) => ORPHANING,
            (true, false) => DELETING,
            (false, false) => LIVE,
        });
        text.extend([uid, "\n", version.as_str()]);
        Self::Stub(text.into())
    }

    pub(super) fn whole(&self) -> Option<&Arc<Entry>> {
        if let Self::Whole(entry) = self { Some(entry) } else { None }
    }

    /// The UID and the resource version.
    pub(super) fn stamp(&self) -> [&str; 2] {
        match self {
            Self::Whole(entry) => [&entry.record.uid, entry.record.version.as_str()],
            Self::Stub(text) => {
                text.get(1..).and_then(|rest| rest.rsplit_once('\n')).unwrap_or_default().into()
            }
        }
    }

    /// The object as readers get it. For a stub, this makes a new entry.
    pub(super) fn entry(&self, key: &ObjectKey) -> Arc<Entry> {
        match self {
            Self::Whole(entry) => entry.clone(),
            Self::Stub(text) => {
                let ([uid, version], is_live) = (self.stamp(), text.starts_with(LIVE));
                let mut record = Record::without_content(key.clone(), uid.into(), version.into());
                (record.deleting, record.orphans_children) = (!is_live, text.starts_with(ORPHANING));
                Arc::new(Entry::stub(record))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing;

    #[test]
    fn a_stub_keeps_the_identity_the_version_and_the_way_of_deletion() {
        for (uid, version) in [("a-1", "7"), ("", ""), ("two\nlines", "x y")] {
            for deletion in [(false, false), (true, false), (true, true)] {
                let mut record = Record::without_content(testing::key(0), uid.into(), version.into());
                (record.deleting, record.orphans_children) = deletion;
                let entry = HeldObject::stub_of(&record).entry(&record.key);
                assert!(entry.is_stub() && entry.record.is_same_version(&record));
                assert_eq!((entry.record.deleting, entry.record.orphans_children), deletion);
            }
        }
    }
}
