//! The hash tables of this crate.
//!
//! The order of a table can decide which key is woken first. A simulation must repeat exactly, so a test build hashes
//! with a fixed seed. Any other build uses a random seed, so that nobody can choose names that collide.

#![allow(clippy::disallowed_types, reason = "this module wraps them")]

#[cfg(feature = "simulation")]
use foldhash::fast::FixedState as Seed;
#[cfg(not(feature = "simulation"))]
use foldhash::fast::RandomState as Seed;

pub(crate) type HashMap<K, V> = std::collections::HashMap<K, V, Seed>;
pub(crate) type HashSet<T> = std::collections::HashSet<T, Seed>;
