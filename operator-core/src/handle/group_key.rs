//! The keys of groups and of indexes.

use std::collections::BTreeSet;

use serde::{Serialize, de::DeserializeOwned};

use crate::{
    cache::{Grouping, StoreId},
    declare::Fields,
    types::{Key, Kind, ObjectKey, Seal, Shard},
};

/// The key of a group: a [`Key`], or any value that serde can write and read, such as a `String`.
///
/// With a `Key<R>`, every object of kind `R` has a group, even one with no members.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be the key of a group",
    note = "use a `Key<K>`, a `String`, or another type that is `Serialize + Deserialize`"
)]
pub trait GroupKey: Sized + Send + Sync + 'static {
    #[doc(hidden)]
    fn to_queue_key(&self) -> Option<ObjectKey>;

    #[doc(hidden)]
    fn from_queue_key(key: &ObjectKey) -> Option<Self>;

    /// The store of the objects that such keys name.
    #[doc(hidden)]
    fn named_store(_: &mut Fields<'_>) -> Option<StoreId> {
        None
    }
}

#[diagnostic::do_not_recommend]
impl<R: Kind> GroupKey for Key<R> {
    fn to_queue_key(&self) -> Option<ObjectKey> {
        Some(self.untyped.clone())
    }

    fn from_queue_key(key: &ObjectKey) -> Option<Self> {
        Some(Self::typed(key.clone()))
    }

    fn named_store(fields: &mut Fields<'_>) -> Option<StoreId> {
        Some(fields.usual_store::<R>())
    }
}

impl Shard {
    /// Whether the object or the group with this key is in this shard.
    pub fn contains(self, key: &impl GroupKey) -> bool {
        key.to_queue_key().is_some_and(|key| self.has(&key))
    }
}

/// How the key `()` shows in logs. It is not JSON, so no other key can be spelled like it.
const EVERYTHING: &str = "all";

#[diagnostic::do_not_recommend]
impl<T: Serialize + DeserializeOwned + Send + Sync + 'static> GroupKey for T {
    fn to_queue_key(&self) -> Option<ObjectKey> {
        // Going through `Value` sorts the members of a map, so that equal keys are spelled alike.
        let mut value = serde_json::to_value(self).ok()?;
        value.sort_all_objects();
        Some(if value.is_null() { everything() } else { ObjectKey::new(None, &value.to_string()) })
    }

    fn from_queue_key(key: &ObjectKey) -> Option<Self> {
        serde_json::from_str(if key.name() == EVERYTHING { "null" } else { key.name() }).ok()
    }
}

pub(crate) fn grouping_by<K: 'static, G: GroupKey, Keys: GroupKeys<G>>(
    keys_of: impl Fn(&K) -> Keys + Send + Sync + 'static,
) -> Grouping {
    Box::new(move |object| {
        let keys = object.downcast_ref().into_iter().flat_map(|object| keys_of(object).into_group_keys());
        keys.filter_map(|key| key.to_queue_key()).collect()
    })
}

pub(crate) fn everything() -> ObjectKey {
    ObjectKey::new(None, EVERYTHING)
}

/// What a `group_by` function returns: one key, or an `Option`, `Vec`, array or `BTreeSet` of them.
#[diagnostic::on_unimplemented(
    message = "this function returns `{Self}`, but the keys are of type `{G}`",
    label = "expected a function that returns `{G}`, or an `Option` or `Vec` of it",
    note = "the key's type is the second parameter of `Group<K, G>` or `Index<K, G>`"
)]
pub trait GroupKeys<G> {
    #[doc(hidden)]
    const SEAL: Seal;

    /// The keys.
    fn into_group_keys(self) -> impl IntoIterator<Item = G>;
}

#[diagnostic::do_not_recommend]
impl<G> GroupKeys<G> for G {
    const SEAL: Seal = Seal;

    fn into_group_keys(self) -> impl IntoIterator<Item = G> {
        [self]
    }
}

macro_rules! collections_of_keys {
    ($([$($generics:tt)*] $collection:ty),*) => {$(
        #[diagnostic::do_not_recommend]
        impl<G, $($generics)*> GroupKeys<G> for $collection {
            const SEAL: Seal = Seal;

            fn into_group_keys(self) -> impl IntoIterator<Item = G> {
                self
            }
        }
    )*};
}

collections_of_keys!([] Option<G>, [] Vec<G>, [] BTreeSet<G>, [const N: usize] [G; N]);
