//! How the lock keeps an unsharded replica from leading while other replicas work on shards.
//!
//! An unsharded leader works on every key at once. It may be of a release that knows nothing of shards, so only the
//! lock's record can hold it off. A sharded leader therefore states a much longer lease duration, and does not clear
//! the holder when it releases the lock. It puts the true duration, and whether it has released the lock, into an
//! annotation that only sharded candidates read. Replicas work on shards only while the stated duration protects them.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{record::LockRecord, settings::Timings};
use crate::{env::BootTime, fence::LONGEST_WRITE_DELAY};

pub(super) const SHARDED_LEADER: &str = "operator-core/sharded-leader";

/// For how many lease durations the work on shards goes on while nobody renews the lock.
const LEASES_WITHOUT_A_LEADER: u32 = 3;
/// The part of the stated duration that is certain to pass on every clock.
const AFTER_DRIFT: f64 = 0.95;

/// The content of the annotation [`SHARDED_LEADER`]. It counts only while the record names the same holder.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct ShardedLeader {
    holder: String,
    lease_duration_seconds: u64,
    released: bool,
}

impl ShardedLeader {
    /// Returns the annotation and the record to store when `identity` writes `record`.
    pub(super) fn writing(record: &LockRecord, identity: &str, timings: Timings) -> (Self, LockRecord) {
        let needed =
            timings.stated_duration() * LEASES_WITHOUT_A_LEADER + LONGEST_WRITE_DELAY + timings.overhang();
        let duration = Duration::from_secs(needed.div_f64(AFTER_DRIFT).as_secs() + 1);
        let (holder, lease_duration_seconds) = (identity.to_owned(), record.duration.as_secs());
        let stored = LockRecord { holder: holder.clone(), duration, ..record.clone() };
        (Self { holder, lease_duration_seconds, released: record.holder.is_empty() }, stored)
    }

    /// Parses the annotation, if it belongs to the `stored` record.
    pub(super) fn of(stored: &LockRecord, annotation: Option<&str>) -> Option<Self> {
        serde_json::from_str(annotation?).ok().filter(|leader: &Self| leader.holder == stored.holder)
    }

    /// The record as sharded candidates understand it.
    pub(super) fn meaning(self, stored: LockRecord) -> LockRecord {
        let holder = if self.released { String::new() } else { self.holder };
        LockRecord { holder, duration: Duration::from_secs(self.lease_duration_seconds), ..stored }
    }
}

/// Who has last written the lock.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum LockWriter {
    /// The lock is free, missing, or has not been read yet.
    #[default]
    Nobody,
    Unsharded,
    /// Writes for shards may start for this long after the record was written.
    Sharded(Duration),
}

impl LockWriter {
    pub(super) fn of(stored: &LockRecord, annotation: Option<&str>, timings: Timings) -> Self {
        match ShardedLeader::of(stored, annotation) {
            Some(_) => Self::Sharded(
                stored
                    .duration
                    .mul_f64(AFTER_DRIFT)
                    .saturating_sub(LONGEST_WRITE_DELAY.max(timings.overhang())),
            ),
            None if stored.holder.is_empty() => Self::Nobody,
            None => Self::Unsharded,
        }
    }
}

/// The lock, as the election driver has last read or written it.
#[derive(Clone, Default)]
pub(crate) struct LockView {
    pub(crate) writer: LockWriter,
    /// The Lease's resource version.
    pub(crate) version: Option<u64>,
    /// When the request that gave this view was sent.
    pub(crate) read_at: BootTime,
    /// The record is known to have been written after this time.
    pub(crate) written_after: BootTime,
    pub(crate) assignment: Option<String>,
    pub(crate) groups: Option<String>,
    pub(crate) namespaces: Option<String>,
}
