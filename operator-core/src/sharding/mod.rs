//! Decides which replica works on which shards.
//!
//! Each replica is a *member*: it renews a Lease of its own, and keeps a report in it. The leader's [`coordinator`]
//! keeps a [`roster`] of those Leases, and records an [`assignment`] on the lock. Each replica reads its part of that
//! through its [`membership`].
//!
//! A shard is granted only when its last holder has reported that it has stopped, or when the leader has cleared that
//! holder's expired Lease. Both are conditional writes, so no lagging watch can make two replicas hold one shard.

pub(crate) mod assignment;
pub(crate) mod coordinator;
pub(crate) mod membership;
mod roster;

pub(crate) use self::{
    assignment::{Assignment, Layout, MemberReport, ShardHandover},
    coordinator::Coordinator,
    membership::Membership,
};
