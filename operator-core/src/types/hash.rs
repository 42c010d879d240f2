//! The hash tables of this crate.
//!
//! The order of a table can decide which key is woken first. A simulation must repeat exactly, so the tables on its
//! thread have a fixed seed. Any other table has a random seed, so that nobody can choose names that collide.

#![allow(clippy::disallowed_types, reason = "this module wraps them")]

#[cfg(not(feature = "simulation"))]
use foldhash::fast::RandomState as Seed;

pub(crate) type HashMap<K, V> = std::collections::HashMap<K, V, Seed>;
pub(crate) type HashSet<T> = std::collections::HashSet<T, Seed>;

#[cfg(feature = "simulation")]
thread_local! {
    /// Whether this thread runs a simulation.
    pub static IS_SIMULATING: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

#[cfg(feature = "simulation")]
#[derive(Clone, Debug)]
pub(crate) struct Seed(foldhash::fast::SeedableRandomState);

#[cfg(feature = "simulation")]
impl Default for Seed {
    fn default() -> Self {
        use foldhash::fast::SeedableRandomState;
        Self(if IS_SIMULATING.get() { SeedableRandomState::fixed() } else { SeedableRandomState::random() })
    }
}

#[cfg(feature = "simulation")]
impl std::hash::BuildHasher for Seed {
    type Hasher = foldhash::fast::FoldHasher<'static>;

    fn build_hasher(&self) -> Self::Hasher {
        self.0.build_hasher()
    }
}
