//! Handles, which are the fields of a controller. A handle can be made only by declaring it, so what an operator
//! watches and writes follows from its types.

pub(crate) mod cache;
pub(crate) mod events;
pub(crate) mod group_key;
pub(crate) mod index;
pub(crate) mod listing;
pub(crate) mod metrics;
pub(crate) mod owned;
pub(crate) mod raw;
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
