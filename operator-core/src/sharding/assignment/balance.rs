//! Spreads the shards evenly over the members, and moves as few as possible.

use std::{cmp::Reverse, collections::BTreeMap};

use super::Allotment;
use crate::types::ShardSet;

/// Sets the `incoming` shards of each member, so that no two members will differ by more than one shard.
pub(super) fn plan_moves(members: &mut BTreeMap<String, Allotment>, count: u32) {
    members.values_mut().filter(|member| member.leaving).for_each(|member| member.incoming.clear());
    let moving = ShardSet::from_iter(members.values().flat_map(|member| &member.incoming).copied());
    // A member's plan is what it will have when the moves so far are over. Its last shards are the first to give up.
    let plan_of = |member: &Allotment| {
        Vec::from_iter(member.shards.difference(&moving).chain(&member.incoming).copied())
    };
    let mut plans = Vec::from_iter(
        members.values_mut().filter(|member| !member.leaving).map(|member| (plan_of(member), member)),
    );
    plans.sort_by_key(|(plan, _)| Reverse(plan.len()));
    let (count, takers) = (count as usize, plans.len());
    let quota = |rank: usize| count / takers + usize::from(rank < count % takers);

    let mut spare = ShardSet::from_iter(0..count as u32);
    for (rank, (plan, _)) in plans.iter_mut().enumerate() {
        plan.truncate(quota(rank));
        plan.iter().for_each(|shard| _ = spare.remove(shard));
    }
    for (rank, (plan, member)) in plans.iter_mut().enumerate() {
        let still_held = spare.extract_if(.., |shard| member.shards.contains(shard));
        plan.extend(still_held.take(quota(rank) - plan.len()));
    }
    for (rank, (mut plan, member)) in plans.into_iter().enumerate() {
        plan.extend(std::iter::from_fn(|| spare.pop_first()).take(quota(rank) - plan.len()));
        member.incoming = plan.into_iter().filter(|shard| !member.shards.contains(shard)).collect();
    }
}
