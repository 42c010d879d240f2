//! The election's state machine, in seeded schedules of everything that can go wrong around it.
//!
//! `ELECTION_SEED=N` runs one schedule alone, and prints what happened in it.

mod candidate;
mod server;
mod world;

use std::time::Duration;

use self::world::{History, Term, World};
use super::settings::Timings;

const SCHEDULES: u64 = 10_000;

/// How much faster or slower than true time a clock may run. Both presets allow for this much.
const DRIFT: f64 = 0.02;

fn overlaps(terms: &[Term]) -> impl Iterator<Item = (&Term, &Term)> {
    let pairs = terms
        .iter()
        .enumerate()
        .flat_map(|(n, first)| terms[n + 1..].iter().map(move |later| (first, later)));
    pairs.filter(|(first, later)| later.began < first.ended)
}

fn check(History { terms, tamperings, calm_from, ended, timings }: &History) -> Result<(), String> {
    // A leader cannot renew a lock that was tampered with, so its term ends within one lease of that.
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
    let settled = *calm_from + bound * 3;
    match terms.iter().filter(|term| term.ended > settled).collect::<Vec<_>>().as_slice() {
        [only] if only.began <= settled && only.ended >= *ended => Ok(()),
        others => Err(format!("nobody leads for good from {settled:?} on: {others:?}")),
    }
}

#[test]
fn terms_overlap_only_briefly_after_tampering_and_someone_leads_once_the_faults_stop() {
    let chosen = std::env::var("ELECTION_SEED").ok().map(|seed| seed.parse::<u64>().unwrap());
    let (mut terms, mut overlapping) = (0, 0);
    for seed in chosen.map_or(0..SCHEDULES, |seed| seed..seed + 1) {
        let short =
            Timings::new(Duration::from_millis(3500), Duration::from_secs(2), Duration::from_millis(500));
        let timings = [Timings::default(), Timings::OPENSHIFT, short.unwrap()][seed as usize % 3];
        let history = World::new(seed, timings, chosen.is_some()).run();
        check(&history).unwrap_or_else(|problem| panic!("ELECTION_SEED={seed}: {problem}"));
        terms += history.terms.len() as u64;
        overlapping += overlaps(&history.terms).count();
    }
    // The schedules are harsh enough to change leaders often, and to reach the bound on overlaps.
    assert!(
        chosen.is_some() || (terms > SCHEDULES * 2 && overlapping > 100),
        "{terms} terms, {overlapping} overlaps"
    );
}
