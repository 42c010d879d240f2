//! Comparing and merging objects as server-side apply does. Nothing here makes a request or reads a clock.
//!
//! A [`path`] names a field, and a [`field_set`] is the fields that one manager owns. [`compare`] finds where a stored
//! object differs from a desired one, and a [`fingerprint`] is a hash of that result. [`unchanged`] proves more quickly
//! that there is no difference. With a kind's [`schema`], [`merge`] works out what an apply would store, and
//! [`json_patch`] turns the merged object into a request. [`foreign`] lists the fields that other writers have added.
//! [`versions`] compares two stored versions, and [`ownership`] moves `managedFields` to another API version.

pub(crate) mod compare;
pub(crate) mod field_set;
pub(crate) mod fingerprint;
pub(crate) mod foreign;
pub(crate) mod json_patch;
pub(crate) mod merge;
pub(crate) mod ownership;
pub(crate) mod path;
pub(crate) mod schema;
pub(crate) mod unchanged;
pub(crate) mod versions;

pub(crate) use self::{
    compare::{Difference, Mismatch},
    field_set::FieldSet,
    fingerprint::Fingerprint,
    json_patch::JsonPatch,
    path::{FieldPath, PathElement},
    schema::{KindSchema, Schema},
};

#[cfg(test)]
mod tests;
