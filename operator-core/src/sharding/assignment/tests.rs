use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::testing::seeded;

fn layout(count: u32) -> Layout {
    Layout { count, controllers: vec!["deployer".into()] }
}

/// A leader and its members. A member's report is its true state, and the leader may see an older one.
#[derive(Default)]
struct Fleet {
    assignment: Assignment,
    members: BTreeMap<String, ReplicaState>,
    seen: BTreeMap<String, ReplicaState>,
    /// The count under which each member's shards were granted.
    counts: BTreeMap<String, u32>,
    /// How many times each shard has been started.
    starts: BTreeMap<u32, u64>,
}

impl Fleet {
    fn join(&mut self, count: u32) {
        let report = MemberReport { wants: layout(count), ..MemberReport::default() };
        let member = ReplicaState { liveness: Liveness::Live, report, is_witnessed: true };
        self.members.insert(format!("{:03}", self.members.len()), member);
    }

    fn live(&self) -> Vec<String> {
        let live = self.members.iter().filter(|(_, member)| member.liveness == Liveness::Live);
        live.map(|(name, _)| name.clone()).collect()
    }

    /// The member reads its allotment and starts its new shards. If it `finishes`, it also loads and drains.
    fn act(&mut self, name: &str, finishes: bool) {
        let Some(allotment) = self.assignment.members.get(name) else { return };
        let count = self.assignment.layout.count;
        for other in self.live().iter().filter(|other| *other != name && !allotment.shards.is_empty()) {
            let held = &self.members[other].report.held;
            assert!(held.is_disjoint(&allotment.shards), "{other} still holds a shard of {name}");
            assert!(
                held.is_empty() || self.counts[other] == count,
                "{other} still works under another count"
            );
        }
        let report = &mut self.members.get_mut(name).unwrap().report;
        for shard in &allotment.shards - &report.held {
            let starts = self.starts.entry(shard).or_default();
            for note in self.assignment.handovers.iter().filter(|note| note.shards.contains(&shard)) {
                assert_eq!(note.caches[shard.to_string()], *starts, "the note is not from the last holder");
            }
            *starts += 1;
            report.held.insert(shard);
            self.counts.insert(name.into(), count);
        }
        report.revision = allotment.revision;
        if finishes {
            let shards = &report.held - &allotment.shards;
            let caches = json!(BTreeMap::from_iter(
                shards.iter().map(|shard| (shard.to_string(), self.starts[shard]))
            ));
            (report.held, report.loaded) = (allotment.shards.clone(), allotment.incoming.clone());
            report.handover = Some(ShardHandover { shards, caches });
        }
    }

    fn end(&mut self, name: &str) {
        self.members.get_mut(name).unwrap().liveness = Liveness::Gone;
    }

    fn settle(&mut self) {
        for _ in 0..12 {
            self.seen = self.members.clone();
            self.assignment.advance(&self.seen, &layout(7));
            self.live().iter().for_each(|name| self.act(name, true));
        }
        assert!(
            self.assignment.is_at_rest() && self.assignment.handovers.is_empty(),
            "{:?}",
            self.assignment
        );
    }

    fn sizes(&self) -> Vec<usize> {
        let staying = self.assignment.members.values().filter(|allotment| !allotment.leaving);
        staying.map(|allotment| allotment.shards.len()).collect()
    }

    fn check_even(&self) {
        let sizes = self.sizes();
        let (Some(least), Some(most)) = (sizes.iter().min(), sizes.iter().max()) else { return };
        assert!(most - least <= 1, "{sizes:?}");
        assert_eq!(sizes.iter().sum::<usize>(), self.assignment.layout.count as usize);
    }

    /// How many shards are started because of `change`.
    fn moves_for(&mut self, change: impl FnOnce(&mut Self)) -> usize {
        let before: u64 = self.starts.values().sum();
        change(self);
        self.settle();
        self.check_even();
        (self.starts.values().sum::<u64>() - before) as usize
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn no_shard_ever_has_two_holders_and_all_end_up_evenly_spread(steps in prop::collection::vec((0..16u8, 0..64usize), 0..150)) {
        let mut fleet = Fleet::default();
        for (step, choice) in steps {
            let live = fleet.live();
            match (step, live.get(choice % live.len().max(1))) {
                (0, _) | (_, None) => fleet.join(if choice % 3 == 0 { 5 } else { 7 }),
                (1, Some(name)) if choice % 2 == 0 => fleet.end(name),
                (1, Some(name)) => fleet.members.get_mut(name).unwrap().report.leaving = true,
                (2..8, Some(name)) => fleet.act(name, step > 3),
                (8..11, Some(name)) => _ = fleet.seen.insert(name.clone(), fleet.members[name].clone()),
                (11, _) => fleet.seen = fleet.members.clone(),
                _ => fleet.assignment.advance(&fleet.seen, &layout(7)),
            }
        }
        fleet.settle();
        fleet.check_even();
    }

    #[test]
    fn a_member_that_joins_or_leaves_moves_only_its_own_share(count in 1..80u32, members in 1..12usize, choice in 0..64usize) {
        let mut fleet = Fleet::default();
        for joined in 1..=members + 1 {
            prop_assert_eq!(fleet.moves_for(|fleet| fleet.join(count)), count as usize / joined);
        }
        for is_clean in [true, false].into_iter().take(members) {
            let staying = Vec::from_iter(fleet.live().into_iter().filter(|name| !fleet.members[name].report.leaving));
            let name = &staying[choice % staying.len()];
            let share = fleet.assignment.members[name].shards.len();
            let moves = fleet.moves_for(|fleet| match is_clean {
                true => fleet.members.get_mut(name).unwrap().report.leaving = true,
                false => fleet.end(name),
            });
            prop_assert_eq!(moves, share);
        }
    }
}

#[test]
fn the_count_changes_once_every_member_wants_the_new_one() {
    let mut fleet = Fleet::default();
    fleet.moves_for(|fleet| [4, 4].into_iter().for_each(|count| fleet.join(count)));
    fleet.moves_for(|fleet| fleet.join(9));
    fleet.moves_for(|fleet| fleet.end("000"));
    assert_eq!(fleet.sizes(), [2, 2]);
    fleet.moves_for(|fleet| fleet.end("001"));
    assert_eq!(fleet.sizes(), [9]);
}

#[test]
fn a_leader_with_other_sharded_controllers_recalls_every_shard_first() {
    let mut fleet = Fleet::default();
    fleet.moves_for(|fleet| fleet.join(4));
    let other = Layout { count: 4, controllers: vec!["deployer".into(), "router".into()] };
    fleet.assignment.advance(&fleet.members, &other);
    assert_eq!(fleet.assignment.layout, layout(4));
    fleet.act("000", true);
    fleet.assignment.advance(&fleet.members, &other);
    assert_eq!((&fleet.assignment.layout, fleet.assignment.members["000"].occupied().len()), (&other, 0));
}

#[test]
fn the_stored_formats_stay_the_same() {
    let text = r#"{"count":3,"controllers":["deployer"],"members":{"a":{"revision":2,"shards":[0],"incoming":[1],"releasing":[2],"leaving":true}},"handovers":[{"shards":[0],"caches":{}}]}"#;
    assert_eq!(serde_json::to_string(&serde_json::from_str::<Assignment>(text).unwrap()).unwrap(), text);
    let text = r#"{"wants":{"count":3,"controllers":["deployer"]},"revision":2,"held":[0],"loaded":[1],"leaving":true,"handover":{"shards":[2],"caches":{}}}"#;
    assert_eq!(serde_json::to_string(&serde_json::from_str::<MemberReport>(text).unwrap()).unwrap(), text);
}
