//! The handles for values that come from `main` or the command line.

use std::{
    any::type_name,
    fmt,
    ops::Deref,
    sync::{Arc, OnceLock},
};

use clap::Args;

use crate::{
    declare::{Fields, Handle, NoOptions, injector::FlagSet},
    types::Seal,
};

/// A value that `main` passes to [`Operator::given`](crate::Operator::given), such as a client for
/// an outside system. It lasts as long as the process, so a term's state does not belong in it.
/// For a value that a test replaces with a fake, use a `Given<Box<dyn Trait>>`.
///
/// The handle dereferences to the value in every hook. Dereferencing it before the operator runs panics.
///
/// ```
/// use operator_core::prelude::*;
///
/// struct Zone(&'static str);
///
/// #[derive(Controller)]
/// struct Dns {
///     zone: Given<Zone>,
/// }
///
/// #[hooks]
/// impl Dns {
///     #[on_init]
///     async fn announce(&self, _: &Cx) -> Result<()> {
///         let Zone(name) = *self.zone;
///         println!("serving {name}");
///         Ok(())
///     }
/// }
///
/// let operator = Operator::new("dns").given(Zone("example.com")).controller::<Dns>();
/// ```
pub struct Given<T>(Arc<OnceLock<Arc<T>>>);

/// Command-line flags that are added to the operator's binary.
///
/// The handle dereferences to the parsed flags in every hook. Dereferencing it before the operator runs panics. A `T`
/// that was passed to [`Operator::given`](crate::Operator::given) is used instead of the command line.
///
/// ```
/// use operator_core::prelude::*;
///
/// #[derive(clap::Args)]
/// struct Region {
///     /// Where new volumes are made
///     #[arg(long, env = "REGION", default_value = "north")]
///     region: String,
/// }
///
/// #[derive(Controller)]
/// struct Volumes {
///     flags: Flags<Region>,
/// }
/// ```
pub struct Flags<T>(Given<T>);

impl<T: Send + Sync + 'static> Handle for Given<T> {
    type Options = NoOptions;

    fn declare(fields: &mut Fields<'_>, _: NoOptions, _: Seal) -> Self {
        Self::declare_slot(fields, None)
    }
}

impl<T: Args + Send + Sync + 'static> Handle for Flags<T> {
    type Options = NoOptions;

    fn declare(fields: &mut Fields<'_>, _: NoOptions, _: Seal) -> Self {
        Self(Given::declare_slot(fields, Some(FlagSet::of::<T>())))
    }
}

impl<T: Send + Sync + 'static> Given<T> {
    fn declare_slot(fields: &mut Fields<'_>, flags: Option<FlagSet>) -> Self {
        Self(fields.declarations.values.add_slot(fields.controller, flags))
    }
}

impl<T> Deref for Given<T> {
    type Target = T;

    fn deref(&self) -> &T {
        match self.0.get() {
            Some(value) => value,
            None => panic!("`{}` is not known until the operator runs. Read it in a hook", type_name::<T>()),
        }
    }
}

impl<T> Deref for Flags<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> Clone for Given<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Clone for Flags<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> fmt::Debug for Given<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Given<{}>", type_name::<T>())
    }
}

impl<T> fmt::Debug for Flags<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Flags<{}>", type_name::<T>())
    }
}
