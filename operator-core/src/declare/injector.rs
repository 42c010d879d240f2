//! Injects values into `Given` and `Flags` fields, matching them by type.

use std::{
    any::{Any, TypeId, type_name},
    collections::BTreeSet,
    sync::{Arc, OnceLock},
};

use clap::{ArgMatches, Args, Command};

use crate::types::{HashMap, Result};

type AnyValue = Arc<dyn Any + Send + Sync>;

#[derive(Clone, Copy)]
struct Type {
    id: TypeId,
    name: &'static str,
}

impl Type {
    fn of<T: 'static>() -> Self {
        Self { id: TypeId::of::<T>(), name: type_name::<T>() }
    }
}

/// A type whose value comes from the command line, unless it is given.
#[derive(Clone, Copy)]
pub(crate) struct FlagSet {
    type_: Type,
    augment: fn(Command) -> Command,
    parse: fn(&ArgMatches) -> Result<AnyValue, clap::Error>,
}

impl FlagSet {
    pub(crate) fn of<T: Args + Send + Sync + 'static>() -> Self {
        let parse = |matches: &ArgMatches| Ok(Arc::new(T::from_arg_matches(matches)?) as AnyValue);
        Self { type_: Type::of::<T>(), augment: T::augment_args, parse }
    }
}

struct ValueSlot {
    type_: Type,
    controller: &'static str,
    flags: Option<FlagSet>,
    fill: Box<dyn FnOnce(AnyValue) + Send + Sync>,
}

/// Makes a value from flags, unless that value is given.
struct Provider {
    type_: Type,
    flags: FlagSet,
    make: Box<dyn FnOnce(AnyValue) -> Result<AnyValue> + Send + Sync>,
}

/// The values that controllers wait for, and those that are known.
#[derive(Default)]
pub(crate) struct Injector {
    slots: Vec<ValueSlot>,
    known: HashMap<TypeId, AnyValue>,
    providers: Vec<Provider>,
    /// The types that were given explicitly. It is an error if no field takes one of them.
    given: Vec<Type>,
}

impl Injector {
    pub(crate) fn add_slot<T: Send + Sync + 'static>(
        &mut self,
        controller: &'static str,
        flags: Option<FlagSet>,
    ) -> Arc<OnceLock<Arc<T>>> {
        let cell = Arc::new(OnceLock::new());
        let filled = Arc::clone(&cell);
        let fill = move |value: AnyValue| drop(value.downcast().map(|value| filled.set(value)));
        self.slots.push(ValueSlot { type_: Type::of::<T>(), controller, flags, fill: Box::new(fill) });
        cell
    }

    pub(crate) fn give<T: Send + Sync + 'static>(&mut self, value: T) {
        self.given.push(Type::of::<T>());
        self.offer(value);
    }

    /// As [`give`](Self::give), for a value that no field need take.
    pub(crate) fn offer<T: Send + Sync + 'static>(&mut self, value: T) {
        self.known.insert(TypeId::of::<T>(), Arc::new(value));
    }

    pub(crate) fn give_from_flags<F: Args + Send + Sync + 'static, T: Send + Sync + 'static>(
        &mut self,
        make: impl FnOnce(&F) -> Result<T> + Send + Sync + 'static,
    ) {
        let type_ = Type::of::<T>();
        let make = |flags: AnyValue| -> Result<AnyValue> {
            Ok(Arc::new(make(flags.downcast_ref().ok_or("the flags are of another type")?)?))
        };
        self.given.push(type_);
        self.known.remove(&type_.id);
        self.providers.retain(|earlier| earlier.type_.id != type_.id);
        self.providers.push(Provider { type_, flags: FlagSet::of::<F>(), make: Box::new(make) });
    }

    /// An error message for each given value that no field takes. Without this check, a fake of the wrong type would be
    /// ignored, and its test would call the real system.
    pub(crate) fn untaken(&self) -> impl Iterator<Item = String> {
        let of_providers = self.providers.iter().map(|provider| provider.flags.type_);
        let taken = Vec::from_iter(self.slots.iter().map(|slot| slot.type_).chain(of_providers));
        let names = BTreeSet::from_iter(taken.iter().map(|taken| taken.name));
        let remedy = match Vec::from_iter(names).join("`, `") {
            names if names.is_empty() => "Remove it".to_owned(),
            names => format!("Remove it, or give it as one of `{names}`"),
        };
        let untaken = self.given.iter().filter(move |given| taken.iter().all(|taken| taken.id != given.id));
        untaken.map(move |given| format!("a `{}` is given, and no field takes one. {remedy}", given.name))
    }

    /// Adds the flags whose values are not known yet, or says which name is taken.
    pub(crate) fn augment(&self, mut command: Command) -> Result<Command, String> {
        for flags in self.wanted_flags() {
            for new in (flags.augment)(Command::new("")).get_arguments() {
                let same_long =
                    |old: &clap::Arg| new.get_long().is_some() && old.get_long() == new.get_long();
                if command.get_arguments().any(|old| old.get_id() == new.get_id() || same_long(old)) {
                    return Err(format!(
                        "`{}` of `{}` is a flag already. Rename it",
                        new.get_id(),
                        flags.type_.name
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
        for flags in self.wanted_flags() {
            self.known.insert(flags.type_.id, (flags.parse)(matches)?);
        }
        Ok(())
    }

    /// Hands every value to its handles, or says which is missing.
    pub(crate) fn fill(mut self) -> Result<(), String> {
        for Provider { type_, flags, make } in self.providers {
            if let (None, Some(flags)) = (self.known.get(&type_.id), self.known.get(&flags.type_.id)) {
                let made = make(flags.clone())
                    .map_err(|error| format!("cannot make a `{}`: {error}", type_.name))?;
                self.known.insert(type_.id, made);
            }
        }
        for ValueSlot { type_: Type { id, name }, controller, fill, .. } in self.slots {
            let missing =
                || format!("the controller `{controller}` needs a `{name}`. Pass one to `Operator::given`");
            fill(self.known.get(&id).ok_or_else(missing)?.clone());
        }
        Ok(())
    }

    /// The flag sets that are needed and have no value yet, without duplicates.
    fn wanted_flags(&self) -> Vec<FlagSet> {
        let is_unknown = |type_: Type| !self.known.contains_key(&type_.id);
        let of_providers = self
            .providers
            .iter()
            .filter(|provider| is_unknown(provider.type_))
            .map(|provider| provider.flags);
        let mut wanted = Vec::<FlagSet>::new();
        for flags in self.slots.iter().filter_map(|slot| slot.flags).chain(of_providers) {
            if is_unknown(flags.type_) && wanted.iter().all(|earlier| earlier.type_.id != flags.type_.id) {
                wanted.push(flags);
            }
        }
        wanted
    }
}
