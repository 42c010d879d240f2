//! The fields of a controller. A handle can be made only by declaring it, so what an operator watches
//! and writes follows from its types.

pub(crate) mod cache;
pub(crate) mod listing;
pub(crate) mod owned;
pub(crate) mod status;
pub(crate) mod values;
pub(crate) mod writer;

use std::collections::BTreeSet;

use self::values::ValueSlots;
use crate::{
    cache::{StoreId, shared::Catalog},
    vocabulary::kind::Kind,
};

/// A type that can be a field of a controller.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a handle, so it cannot be a field of a controller",
    label = "not a handle",
    note = "the handles are `Cache<K>`, `Owned<K>`, `StatusWriter<K>`, `Writer<K>`, `Flags<T>` and `Given<T>`",
    note = "wrap a value from `main` as `Given<{Self}>`, and return state that changes from `#[on_init]`"
)]
pub trait Handle: Sized + Send + Sync + 'static {
    #[doc(hidden)]
    fn declare(fields: &mut Fields<'_>, seal: Seal) -> Self;
}

/// Other crates cannot name this, and so cannot implement [`Handle`].
pub struct Seal(());

/// What the controllers of an operator declare between them.
#[derive(Default)]
pub(crate) struct Declarations {
    pub(crate) catalog: Catalog,
    pub(crate) values: ValueSlots,
    /// The kind, group and name of each finalizer.
    pub(crate) finalizers: BTreeSet<(String, String, String)>,
    /// Mistakes that stop the operator from starting.
    pub(crate) problems: Vec<String>,
}

/// Makes the fields of a controller, in [`Controller::declare`](crate::Controller::declare).
pub struct Fields<'a> {
    pub(crate) declarations: &'a mut Declarations,
    pub(crate) controller: &'static str,
    /// The stores that the controller cannot work without.
    pub(crate) stores: BTreeSet<StoreId>,
}

impl Fields<'_> {
    /// Declares one handle.
    pub fn handle<H: Handle>(&mut self) -> H {
        H::declare(self, Seal(()))
    }

    pub(crate) fn watch<K: Kind>(&mut self) -> StoreId {
        let store = self.declarations.catalog.store_of::<K>();
        self.stores.insert(store);
        store
    }
}

/// A handle of a kind is `Clone` and `Debug` whether or not the kind is.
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
