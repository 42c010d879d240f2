//! The handles for values that come from `main` or the command line.

use std::{
    any::{Any, TypeId, type_name},
    collections::HashMap,
    fmt,
    ops::Deref,
    sync::{Arc, OnceLock},
};

use clap::{ArgMatches, Args, Command};

use super::{Fields, Handle, NoOptions, Seal};

type AnyValue = Arc<dyn Any + Send + Sync>;

/// A value that `main` passes to [`Operator::given`](crate::Operator::given), such as a client for
/// an outside system. It lasts as long as the process, so a term's state does not belong in it.
///
/// It dereferences to the value in every hook. Before the operator runs, that panics.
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

/// Flags that join those of the operator's binary.
///
/// It dereferences to their values in every hook. Before the operator runs, that panics. A `T` that
/// was passed to [`Operator::given`](crate::Operator::given) is used instead of the command line.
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
        let parse = |matches: &ArgMatches| Ok(Arc::new(T::from_arg_matches(matches)?) as AnyValue);
        Self(Given::declare_slot(fields, Some(FlagSet { augment: T::augment_args, parse })))
    }
}

impl<T: Send + Sync + 'static> Given<T> {
    fn declare_slot(fields: &mut Fields<'_>, flags: Option<FlagSet>) -> Self {
        let cell = Arc::new(OnceLock::new());
        let filled = Arc::clone(&cell);
        let fill = move |value: AnyValue| drop(value.downcast().map(|value| filled.set(value)));
        fields.declarations.values.slots.push(Slot {
            type_id: TypeId::of::<T>(),
            type_name: type_name::<T>(),
            controller: fields.controller,
            flags,
            fill: Box::new(fill),
        });
        Self(cell)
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

#[derive(Clone, Copy)]
struct FlagSet {
    augment: fn(Command) -> Command,
    parse: fn(&ArgMatches) -> Result<AnyValue, clap::Error>,
}

struct Slot {
    type_id: TypeId,
    type_name: &'static str,
    controller: &'static str,
    flags: Option<FlagSet>,
    fill: Box<dyn FnOnce(AnyValue) + Send + Sync>,
}

/// The values that controllers wait for, and those that are known.
#[derive(Default)]
pub(crate) struct ValueSlots {
    slots: Vec<Slot>,
    known: HashMap<TypeId, AnyValue>,
}

impl ValueSlots {
    pub(crate) fn give<T: Send + Sync + 'static>(&mut self, value: T) {
        self.known.insert(TypeId::of::<T>(), Arc::new(value));
    }

    /// Adds the flags whose values are not known yet, or says which name is taken.
    pub(crate) fn augment(&self, mut command: Command) -> Result<Command, String> {
        let mut added = Vec::new();
        for slot in &self.slots {
            let Some(flags) = slot.flags else { continue };
            if self.known.contains_key(&slot.type_id) || added.contains(&slot.type_id) {
                continue;
            }
            added.push(slot.type_id);
            for new in (flags.augment)(Command::new("")).get_arguments() {
                let same_long =
                    |old: &clap::Arg| new.get_long().is_some() && old.get_long() == new.get_long();
                if command.get_arguments().any(|old| old.get_id() == new.get_id() || same_long(old)) {
                    return Err(format!(
                        "`{}` of `{}` is a flag already. Rename it",
                        new.get_id(),
                        slot.type_name
                    ));
                }
            }
            // The doc comment of the flags' struct would replace the description of the command.
            let about = command.get_about().cloned().unwrap_or_default();
            command = (flags.augment)(command).about(about).long_about(None);
        }
        Ok(command)
    }

    /// `matches` must come from a command that went through [`augment`](Self::augment).
    pub(crate) fn parse(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        for slot in &self.slots {
            if let Some(flags) = slot.flags
                && !self.known.contains_key(&slot.type_id)
            {
                self.known.insert(slot.type_id, (flags.parse)(matches)?);
            }
        }
        Ok(())
    }

    /// Hands every value to its handles, or says which is missing.
    pub(crate) fn fill(self) -> Result<(), String> {
        for Slot { type_id, type_name, controller, fill, .. } in self.slots {
            let value = self.known.get(&type_id).ok_or_else(|| {
                format!("the controller `{controller}` needs a `{type_name}`. Pass one to `Operator::given`")
            })?;
            fill(value.clone());
        }
        Ok(())
    }
}
