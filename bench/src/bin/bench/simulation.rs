//! How many cases a simulation runs in the time that a sweep takes for one. Both run the life cycle of a Pool of the
//! ipam example.

use std::{collections::HashSet, time::Instant};

use anyhow::Result;
use ipam::api::{Claim, ClaimSpec, Pool, PoolSpec};
use operator_testing::{Cluster, ClusterBuilder, Simulation, State, Sweep};

use crate::{
    Settings,
    report::{Column, Measure, Report, Target},
};

const fn measure_of(name: &'static str, unit: &'static str, target: Target) -> Measure {
    Measure { table: "Simulation", name, unit, target }
}

const SWEPT: Measure = measure_of("One case of a sweep", "ms", Target::None);
const SIMULATED: Measure = measure_of("One case of a simulation", "ms", Target::None);
const FAULTS: Measure = measure_of("Faults in a case of a simulation, on average", "faults", Target::None);
const ON_ONE_THREAD: Measure =
    measure_of("100 cases of a simulation on one thread", "cases of a sweep", Target::None);
const ON_TWO_THREADS: Measure = measure_of("The same on two threads", "cases of a sweep", Target::Value(1.0));

const CASES: usize = 1000;

fn no_address_shows_twice(state: &State) {
    let mut shown = HashSet::new();
    assert!(state.list::<Claim>().iter().filter_map(Claim::address).all(|address| shown.insert(address)));
}

async fn scenario(cluster: &Cluster) -> operator_testing::Result {
    cluster.apply(&Pool::new("office", PoolSpec { cidr: "192.0.2.0/30".into() })).await?;
    for name in ["c", "b", "a"] {
        cluster.settle().await?;
        cluster.apply(&Claim::new(name, ClaimSpec { pool: "office".into() })).await?;
    }
    cluster.settle().await?;
    cluster.delete::<Claim>("c").await?;
    cluster.settle().await?;
    assert!(cluster.get::<Claim>("a").await?.address().is_some());
    cluster.delete::<Pool>("office").await?;
    for name in ["a", "b"] {
        cluster.settle().await?;
        cluster.delete::<Claim>(name).await?;
    }
    cluster.wait_until_gone::<Pool>("office").await
}

pub async fn measure(settings: &Settings, report: &mut Report) -> Result<()> {
    let setup =
        settings.etcd.iter().fold(Cluster::builder().local(), ClusterBuilder::etcd).operator(ipam::operator);
    // The sweep's control plane is started before the clock, and every case reuses it.
    Sweep::on(setup.clone()).only("no-fault").run(no_address_shows_twice, scenario).await?;
    for round in 0..u64::from(settings.rounds) {
        let began = Instant::now();
        let sweep = Sweep::on(setup.clone()).sample(settings.objects(20), round);
        let cases = sweep.run(no_address_shows_twice, scenario).await?.cases().len();
        // The run with no fault counts as a case of the sweep, and not as one of the simulation.
        let swept = began.elapsed().as_secs_f64() * 1e3 / (cases + 1) as f64;

        let simulate = async |threads| {
            let (began, cases) = (Instant::now(), settings.objects(CASES));
            let simulation = Simulation::on(setup.clone()).sample(cases, round << 32).threads(threads);
            let faults = simulation.run(no_address_shows_twice, scenario).await?.faults();
            anyhow::Ok([began.elapsed().as_secs_f64() * 1e3, faults as f64].map(|sum| sum / cases as f64))
        };
        let ([alone, faults], [paired, _]) = (simulate(1).await?, simulate(2).await?);
        for (measure, sample) in [
            (SWEPT, swept),
            (SIMULATED, alone),
            (FAULTS, faults),
            (ON_ONE_THREAD, 100.0 * alone / swept),
            (ON_TWO_THREADS, 100.0 * paired / swept),
        ] {
            report.add(measure, Column::Framework, sample);
        }
    }
    Ok(())
}
