//! Hashes. Two builds agree on the results of these functions, which the hashers of the standard library do not promise.

use std::hash::{BuildHasher, Hash};

/// FNV-1a.
pub(crate) fn of_bytes(bytes: impl Iterator<Item = u8>) -> u64 {
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3))
}

/// Of each of `lines` and a line feed.
pub(crate) fn of_lines<'a>(lines: impl IntoIterator<Item = &'a str>) -> u64 {
    of_bytes(lines.into_iter().flat_map(|line| line.bytes().chain([b'\n'])))
}

/// Stands for a set of objects, each given as its UID and version, in whatever order.
pub fn of_objects<'a>(objects: impl IntoIterator<Item = [&'a str; 2]>) -> u64 {
    objects.into_iter().map(of_lines).fold(0, u64::wrapping_add)
}

/// A hash that stands for a value within this process. It is never stored in a cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Digest(u64);

impl Digest {
    pub(crate) fn of(value: impl Hash) -> Self {
        Self(foldhash::quality::FixedState::default().hash_one(value))
    }
}
