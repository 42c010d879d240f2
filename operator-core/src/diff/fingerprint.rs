//! A short record of a desired object, and of where the server stored something else.
//!
//! Fingerprints are stored in annotations, so how they are worked out must never change.

use std::{fmt, str::FromStr};

use serde_json::Value;

use super::compare::{Difference, Mismatch};
use crate::types::digest;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Fingerprint {
    /// The [`hash`] of the desired object.
    pub(crate) desired: u64,
    /// The hash of the differences that were left after it was written.
    pub(crate) differences: u64,
}

/// Does not depend on the order of a map's members, which a feature of serde_json changes.
pub(crate) fn hash(value: &Value) -> u64 {
    match value {
        Value::Object(members) => hash_members(members.iter().map(|(name, value)| (&**name, value))),
        Value::Array(items) => hash_items(items),
        Value::String(text) => digest::of_lines(["\"", text]),
        scalar => digest::of_lines([&*scalar.to_string()]),
    }
}

/// The [`hash`] of the list that has these items.
pub(crate) fn hash_items<'v>(items: impl IntoIterator<Item = &'v Value>) -> u64 {
    combine(b'[', items.into_iter().map(hash))
}

/// The [`hash`] of the map that has these members.
pub(crate) fn hash_members<'v>(members: impl Iterator<Item = (&'v str, &'v Value)>) -> u64 {
    let mut members = Vec::from_iter(members);
    members.sort_unstable_by_key(|(name, _)| *name);
    combine(b'{', members.into_iter().flat_map(|(name, value)| [digest::of_lines([name]), hash(value)]))
}

fn combine(tag: u8, parts: impl Iterator<Item = u64>) -> u64 {
    digest::of_bytes([tag].into_iter().chain(parts.flat_map(u64::to_le_bytes)))
}

/// Hashes the differences of an apply. The value of a field that we own is left out, because a webhook may give the
/// field a new value at each write. A change by another writer still shows, since that writer takes over the field.
pub(crate) fn hash_paths<'d>(differences: impl IntoIterator<Item = &'d Difference>) -> u64 {
    hash_each(differences, |difference| {
        let unowned = difference.stored.as_ref().filter(|_| difference.mismatch == Mismatch::Unowned);
        (difference.path.to_string(), unowned)
    })
}

/// Hashes the differences of a patch with their values, since ownership reveals nothing there. List indexes are left
/// out, because others' entries shift ours.
pub(crate) fn hash_values<'d>(differences: impl IntoIterator<Item = &'d Difference>) -> u64 {
    hash_each(differences, |difference| {
        (Vec::from_iter(difference.path.names()).join("."), difference.stored.as_ref())
    })
}

fn hash_each<'d>(
    differences: impl IntoIterator<Item = &'d Difference>,
    describe: impl Fn(&'d Difference) -> (String, Option<&'d Value>),
) -> u64 {
    let hashes = differences.into_iter().map(|difference| {
        let mismatch = match difference.mismatch {
            Mismatch::Changed => "changed",
            Mismatch::Missing => "missing",
            Mismatch::Unowned => "unowned",
            Mismatch::Unwanted => "unwanted",
        };
        let (path, value) = describe(difference);
        digest::of_lines([&path, mismatch, &value.map(|value| hash(value).to_string()).unwrap_or_default()])
    });
    hashes.fold(0, u64::wrapping_add)
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}.{:016x}", self.desired, self.differences)
    }
}

impl FromStr for Fingerprint {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (desired, differences) = text.split_once('.').unwrap_or_default();
        Ok(Self {
            desired: u64::from_str_radix(desired, 16)?,
            differences: u64::from_str_radix(differences, 16)?,
        })
    }
}
