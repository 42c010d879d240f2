//! Groups of objects.

use std::{fmt, iter::FusedIterator, panic::AssertUnwindSafe, slice, sync::Arc, time::Duration};

use crate::{
    cache::{Entry, NamespaceStanding, Store, StoreId},
    context::{AnyCx, Cx, Unseen},
    handle::{group_key::GroupKey, listing::Undecodable},
    queue::ReadScope,
    telemetry::{RunEvent, TraceLine},
    types::{Error, Kind, ObjectKey},
};

/// All the objects of kind `K` that share the key `G`, as `#[reconcile_all]` gets them.
///
/// The members are a snapshot from when the hook began, ordered by namespace and name. They include objects that are
/// being deleted. A group can be empty: that is how a hook learns that the last member has left.
///
/// ```
/// use k8s_openapi::api::core::v1::{Namespace, Service};
/// use operator_core::prelude::*;
///
/// #[derive(Controller)]
/// struct Zones;
///
/// #[hooks]
/// impl Zones {
///     #[reconcile_all(group_by = |service| service.namespace().map(Key::cluster))]
///     async fn render(&self, _: &Cx, services: &Group<Service, Key<Namespace>>) -> Result<()> {
///         let names: Vec<_> = services.iter().map(|service| service.name_any()).collect();
///         println!("{} has {names:?}", services.key());
///         Ok(())
///     }
/// }
/// ```
pub struct Group<K, G = ()> {
    key: G,
    members: Vec<Arc<K>>,
    /// The wrapper keeps a `Group` usable inside `catch_unwind`. A panic cannot leave an entry half changed.
    undecoded: AssertUnwindSafe<Arc<[Arc<Entry>]>>,
    store: StoreId,
}

/// A group, as the runtime knows it.
pub(crate) struct GroupMembers {
    pub(crate) key: ObjectKey,
    pub(crate) entries: Vec<Arc<Entry>>,
    /// The objects of the kind that never decoded, as of the same moment.
    pub(crate) undecoded: Arc<[Arc<Entry>]>,
    pub(crate) store: StoreId,
}

impl<K: Kind, G: GroupKey> Group<K, G> {
    /// Returns `None` for an empty group whose key does not parse as `G`, because an earlier version of the operator
    /// stored a key of another type.
    pub(crate) fn new(
        GroupMembers { key, entries, undecoded, store }: GroupMembers,
    ) -> Result<Option<Self>, Error> {
        let key = match G::from_queue_key(&key) {
            Some(key) => key,
            None if entries.is_empty() => return Ok(None),
            None => return Err(Error::permanent("the group's key does not deserialize from its own JSON")),
        };
        Entry::prefetch(&entries);
        let members = entries.iter().map(|entry| entry.require()).collect::<Result<_, _>>()?;
        Ok(Some(Self { key, members, undecoded: AssertUnwindSafe(undecoded), store }))
    }

    /// Drops the group, and makes the allocator tidy up at once.
    ///
    /// glibc puts off merging small freed blocks until the next large allocation, so this makes one. Left to the next
    /// run, when the blocks are no longer in the processor's cache, the merging takes nearly a tenth of that run's time.
    pub(crate) fn free(self) {
        drop(self);
        std::hint::black_box(Vec::<u8>::with_capacity(4 << 10));
    }

    /// What the members have in common.
    pub fn key(&self) -> &G {
        &self.key
    }

    /// The members, in order.
    pub fn iter(&self) -> GroupIter<'_, K> {
        self.into_iter()
    }

    /// The number of members.
    pub fn len(&self) -> usize {
        self.members.len()
    }

    /// Whether there is no member.
    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    /// The objects of kind `K` that never decoded, and so are in no group though they may be meant
    /// for this one. The group runs again when they change.
    ///
    /// While any such object exists, the run prunes no child. Calling this method lifts that protection, so the hook
    /// must then decide about those objects' children itself.
    pub fn undecodable(&self, cx: &Cx) -> Vec<Undecodable<K>> {
        cx.clear_unseen(Unseen::Undecoded(self.store));
        let store = cx.term().caches().store(self.store);
        cx.tell_observer(|| RunEvent::Read(format!("{} {}", store.kind.kind, ReadScope::Undecodable)));
        cx.trace_read(|| TraceLine::saying(&ReadScope::Undecodable.in_words(&store.kind.kind)));
        cx.reader().depend(store.id, ReadScope::Undecodable);
        // An undecodable object may have changed between the snapshot and the subscription.
        let is_served =
            |entry: &&Arc<Entry>| store.standing_of(&entry.record.key) == NamespaceStanding::Served;
        let is_current = |store: &Store| {
            store
                .never_decoded()
                .filter(is_served)
                .map(Arc::as_ptr)
                .eq(self.undecoded.iter().map(Arc::as_ptr))
        };
        if !store.read(is_current) {
            cx.rerun_after(Duration::ZERO);
        }
        self.undecoded.iter().cloned().map(Undecodable::new).collect()
    }
}

impl<'a, K, G> IntoIterator for &'a Group<K, G> {
    type Item = &'a K;
    type IntoIter = GroupIter<'a, K>;

    fn into_iter(self) -> Self::IntoIter {
        GroupIter(self.members.iter())
    }
}

impl<K, G: fmt::Debug> fmt::Debug for Group<K, G> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("key", &self.key).field("len", &self.members.len()).finish()
    }
}

/// The members of a [`Group`], in order.
pub struct GroupIter<'a, K>(slice::Iter<'a, Arc<K>>);

impl<'a, K> Iterator for GroupIter<'a, K> {
    type Item = &'a K;

    fn next(&mut self) -> Option<&'a K> {
        self.0.next().map(Arc::as_ref)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.0.size_hint()
    }
}

impl<'a, K> DoubleEndedIterator for GroupIter<'a, K> {
    fn next_back(&mut self) -> Option<&'a K> {
        self.0.next_back().map(Arc::as_ref)
    }
}

impl<K> ExactSizeIterator for GroupIter<'_, K> {}

impl<K> FusedIterator for GroupIter<'_, K> {}

impl<K> Clone for GroupIter<'_, K> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<K> fmt::Debug for GroupIter<'_, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GroupIter").field("len", &self.len()).finish()
    }
}
