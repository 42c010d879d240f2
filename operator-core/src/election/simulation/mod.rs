//! Tests the election's state machine under seeded schedules of lost and late messages, freezes, crashes and tampering.
//!
//! `ELECTION_SEED=N` runs one schedule alone, and prints what happened in it.

mod candidate;
mod server;
mod world;

use std::time::Duration;

use self::world::{ElectionHistory, SimulatedWorld, TermSpan};
use super::settings::Timings;

const SCHEDULES: u64 = 10_000;

/// How much faster or slower than true time a clock may run. Both presets allow for this much.
const DRIFT: f64 = 0.02;

fn overlaps(terms: &[TermSpan]) -> impl Iterator<Item = (&TermSpan, &TermSpan)> {
    let pairs = terms
        .iter()
        .enumerate()
        .flat_map(|(n, first)| terms[n + 1..].iter().map(move |later| (first, later)));
    pairs.filter(|(first, later)| later.began < first.ended)
}

fn check(
    ElectionHistory { terms, tamperings, stable_from, ended, timings }: &ElectionHistory,
) -> Result<(), String> {
    // A leader cannot renew a lock that was tampered with, so its term ends within one lease of the tampering.
    let bound = timings.lease_duration();
    for (first, later) in overlaps(terms) {
        let until = first.ended.min(later.ended);
        if !tamperings.iter().any(|at| *at <= later.began && until <= *at + bound) {
            return Err(format!("{first:?} overlaps {later:?}"));
        }
    }
    if let Some(pair) =
        terms.windows(2).find(|pair| pair[0].ended <= pair[1].began && pair[0].token >= pair[1].token)
    {
        return Err(format!("the fencing token does not grow in {pair:?}"));
    }
    let settled = *stable_from + bound * 3;
    match terms.iter().filter(|term| term.ended > settled).collect::<Vec<_>>().as_slice() {
        [only] if only.began <= settled && only.ended >= *ended => Ok(()),
        others => Err(format!("nobody leads for good from {settled:?} on: {others:?}")),
    }
}

/// Returns how many terms there were, and how many pairs of them overlapped.
fn simulate(seeds: impl Iterator<Item = u64>, is_verbose: bool) -> (usize, usize) {
    let short = Timings::new(Duration::from_millis(3500), Duration::from_secs(2), Duration::from_millis(500))
        .unwrap();
    seeds.fold((0, 0), |(terms, overlapping), seed| {
        let history = SimulatedWorld::new(
            seed,
            [Timings::default(), Timings::OPENSHIFT, short][seed as usize % 3],
            is_verbose,
        )
        .run();
        check(&history).unwrap_or_else(|problem| panic!("ELECTION_SEED={seed}: {problem}"));
        (terms + history.terms.len(), overlapping + overlaps(&history.terms).count())
    })
}

#[test]
fn terms_overlap_only_briefly_after_tampering_and_someone_leads_once_the_faults_stop() {
    if let Ok(seed) = std::env::var("ELECTION_SEED") {
        simulate([seed.parse().unwrap()].into_iter(), true);
        return;
    }
    let halves =
        [0, 1].map(|first| std::thread::spawn(move || simulate((first..SCHEDULES).step_by(2), false)));
    for (terms, overlapping) in halves.map(|half| half.join().unwrap()) {
        // The schedules are harsh enough to change leaders often, and to reach the bound on overlaps.
        assert!(terms as u64 > SCHEDULES && overlapping > 50, "{terms} terms, {overlapping} overlaps");
    }
}
