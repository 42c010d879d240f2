//! The handle for looking objects up by a key of the user's own.

use std::{fmt, marker::PhantomData};

use super::{
    cache::{Cache, CacheOptions},
    group_key::{GroupKey, GroupKeys, grouping_by},
    listing::Listing,
};
use crate::{
    cache::{Grouping, GroupingId},
    context::CacheCx,
    declare::{Fields, Handle},
    queue::ReadScope,
    types::{Kind, Seal, Selection, view::selection_options},
};

/// Finds the objects of kind `K` that have a key `G`, without a search.
///
/// ```
/// use k8s_openapi::api::core::v1::{Node, Pod};
/// use operator_core::prelude::*;
///
/// #[derive(Controller)]
/// struct Census {
///     #[handle(by = |pod| pod.spec.as_ref()?.node_name.clone())]
///     pods_by_node: Index<Pod, String>,
/// }
///
/// #[hooks]
/// impl Census {
///     #[reconcile]
///     async fn count(&self, cx: &Cx, node: &Node) -> Result<()> {
///         // Only the Pods of this Node run this again.
///         println!("{}", self.pods_by_node.get(cx, &node.name_any()).decoded().len());
///         Ok(())
///     }
/// }
/// ```
pub struct Index<K, G> {
    cache: Cache<K>,
    grouping: GroupingId,
    marker: PhantomData<fn(G)>,
}

/// The options of an [`Index`], of which [`by`](Self::by) is required.
#[must_use]
pub struct IndexOptions<K, G> {
    grouping: Option<Grouping>,
    selection: Selection,
    is_optional: bool,
    marker: PhantomData<fn(K, G)>,
}

impl<K, G> Default for IndexOptions<K, G> {
    fn default() -> Self {
        Self { grouping: None, selection: Selection::default(), is_optional: false, marker: PhantomData }
    }
}

impl<K: 'static, G: GroupKey> IndexOptions<K, G> {
    /// Sets the function that returns an object's key, or an `Option` or `Vec` of keys. The keys must depend only on
    /// the object.
    pub fn by<Keys: GroupKeys<G>>(self, keys_of: impl Fn(&K) -> Keys + Send + Sync + 'static) -> Self {
        Self { grouping: Some(grouping_by(keys_of)), ..self }
    }

    selection_options!();

    /// As [`CacheOptions::optional`].
    pub fn optional(self) -> Self {
        Self { is_optional: true, ..self }
    }
}

impl<K: Kind, G: GroupKey> Handle for Index<K, G> {
    type Options = IndexOptions<K, G>;

    fn declare(fields: &mut Fields<'_>, options: Self::Options, seal: Seal) -> Self {
        let IndexOptions { grouping, selection, is_optional, .. } = options;
        let cache = Cache::declare(fields, CacheOptions { selection, is_optional }, seal);
        let grouping = grouping.unwrap_or_else(|| {
            fields.refuse(format_args!(
                "has an index of {} with no key. Add `#[handle(by = ...)]`",
                cache.kind
            ));
            Box::new(|_| Vec::new())
        });
        Self {
            grouping: fields.declarations.catalog.add_grouping(cache.store, grouping),
            cache,
            marker: PhantomData,
        }
    }
}

impl<K: Kind, G: GroupKey> Index<K, G> {
    /// The objects that have `key`. The listing also includes the objects that never decoded, since their keys are
    /// unknown.
    ///
    /// [`Listing::all`] would therefore fail for every key while one such object exists. Use [`Listing::decoded`], or
    /// [`Listing::with_undecodable`] to look at them.
    pub fn get(&self, cx: &impl CacheCx, key: &G) -> Listing<K> {
        let cx = cx.reader();
        let Some(key) = key.to_queue_key() else { return Listing::new(Vec::new()) };
        let store = self.cache.open(cx);
        cx.depend(self.cache.store, ReadScope::Undecodable);
        let mut entries = cx.among_served(store, || {
            cx.read(store, ReadScope::Indexed(self.grouping, key.clone()), |store| {
                Vec::from_iter(store.members(self.grouping, &key).chain(store.never_decoded()).cloned())
            })
        });
        entries.sort_by(|a, b| a.record.key.cmp(&b.record.key));
        Listing::new(entries)
    }
}

impl<K, G> Clone for Index<K, G> {
    fn clone(&self) -> Self {
        Self { cache: self.cache.clone(), grouping: self.grouping, marker: PhantomData }
    }
}

impl<K, G> fmt::Debug for Index<K, G> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Index<{}>", self.cache.kind.kind)
    }
}
