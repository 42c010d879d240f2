//! Hashes. The `of_*` functions give the same result in every build, which the standard library's hashers do not
//! promise.

use std::hash::{BuildHasher, Hash};

/// FNV-1a.
pub(crate) fn of_bytes(bytes: impl Iterator<Item = u8>) -> u64 {
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3))
}

/// Hashes `lines`, with a line feed after each line.
pub(crate) fn of_lines<'a>(lines: impl IntoIterator<Item = &'a str>) -> u64 {
    of_bytes(lines.into_iter().flat_map(|line| line.bytes().chain([b'\n'])))
}

/// Hashes a set of objects, each given as its UID and resource version. The order of the objects does not matter.
pub fn of_objects<'a>(objects: impl IntoIterator<Item = [&'a str; 2]>) -> u64 {
    objects.into_iter().map(of_lines).fold(0, u64::wrapping_add)
}

/// A hash of a value, for comparisons within this process. It is never stored in a cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Digest(u64);

impl Digest {
    pub(crate) fn of(value: impl Hash) -> Self {
        Self(foldhash::quality::FixedState::default().hash_one(value))
    }
}
