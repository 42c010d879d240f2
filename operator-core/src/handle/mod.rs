//! Handles, which are the fields of a controller. A handle can be made only by declaring it, so what an operator
//! watches and writes follows from its types.
//!
//! [`ready`] and [`restarts`] are not handles. They have the methods that a hook calls on the children themselves.

pub(crate) mod cache;
pub(crate) mod events;
pub(crate) mod group_key;
pub(crate) mod index;
pub(crate) mod listing;
pub(crate) mod manifests;
pub(crate) mod members;
pub(crate) mod metrics;
pub(crate) mod owned;
pub(crate) mod owned_set;
pub(crate) mod raw;
pub(crate) mod ready;
pub(crate) mod restarts;
pub(crate) mod status;
pub(crate) mod values;
pub(crate) mod waker;
pub(crate) mod watch;
pub(crate) mod watches;
pub(crate) mod writer;

/// Implements `Clone` and `Debug` for a handle of `K`. A derive would require both traits of `K` too.
macro_rules! impl_clone_and_debug {
    ($handle:ident { $($field:ident),* }) => {
        impl<K> Clone for $handle<K> {
            fn clone(&self) -> Self {
                Self { $($field: self.$field.clone(),)* marker: std::marker::PhantomData }
            }
        }

        impl<K> std::fmt::Debug for $handle<K> {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                write!(f, "{}<{}>", stringify!($handle), self.kind.kind)
            }
        }
    };
}
use impl_clone_and_debug;
