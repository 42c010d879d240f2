//! Which shard a key belongs to. Replicas of different releases must agree on that, so the hash must never change.

use std::collections::BTreeSet;

use super::{digest, key::ObjectKey};

/// The largest value of `--shards`. Each shard that a replica holds adds a little work to every watch event.
pub(crate) const MAX_SHARDS: u32 = 1024;

/// The indexes of some shards.
pub(crate) type ShardSet = BTreeSet<u32>;

/// One of the parts into which `--shards` divides the keys of a `sharded` controller.
///
/// [`LiveCx::shard`](crate::LiveCx::shard) returns the shard of the running hook.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    pub(crate) index: u32,
    pub(crate) count: u32,
}

/// The only shard of a controller that is not divided.
impl Default for Shard {
    fn default() -> Self {
        Self { index: 0, count: 1 }
    }
}

impl Shard {
    /// The number of this shard, from 0.
    pub fn index(self) -> u32 {
        self.index
    }

    /// How many shards there are.
    pub fn count(self) -> u32 {
        self.count
    }

    pub(crate) fn has(self, key: &ObjectKey) -> bool {
        self.count == 1 || shard_of(key, self.count) == self.index
    }
}

/// Hashes `NAMESPACE/NAME` with FNV-1a. Its low bits are alike for names that are alike, so the result is mixed with
/// the finalizer of SplitMix64.
pub(crate) fn shard_of(key: &ObjectKey, count: u32) -> u32 {
    let mut hash = digest::of_bytes(key.as_str().bytes());
    for (shift, factor) in [(30, 0xbf58_476d_1ce4_e5b9), (27, 0x94d0_49bb_1331_11eb), (31, 1)] {
        hash = (hash ^ (hash >> shift)).wrapping_mul(factor);
    }
    (hash % u64::from(count.max(1))) as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_in_the_same_shard_in_every_release() {
        let keys = [(Some("shop"), "web"), (Some("shop"), "web-1"), (None, "node-a"), (None, "all")];
        assert_eq!(
            keys.map(|(namespace, name)| shard_of(&ObjectKey::new(namespace, name), 1000)),
            [739, 793, 103, 360]
        );
    }

    #[test]
    fn names_that_are_alike_spread_evenly() {
        for count in [2, 4, 16, 25] {
            let mut sizes = vec![0; count as usize];
            for number in 0..1000 * count {
                sizes[shard_of(&ObjectKey::new(Some("shop"), &format!("web-{}", number * 16)), count)
                    as usize] += 1;
            }
            assert!(sizes.iter().all(|size| (880..1120).contains(size)), "{sizes:?}");
        }
    }
}
