//! From SIGTERM to the successor's first reconcile, at the default timings.

use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use operator_testing::{Cluster, Process, Requests, Signal, until};

use crate::{
    figures::{table, time_to_reconcile},
    subject::{PASS_IS_OVER, Route, Standby},
};

const TARGET: Duration = Duration::from_millis(250);

pub async fn measure(objects: usize, rounds: u16) -> Result<()> {
    let cluster = Cluster::builder().dedicated().crd::<Route>().start().await?;
    eprintln!("creating {objects} Routes");
    cluster.apply_all((0..objects).map(Route::numbered)).await?;
    let mut leader = cluster.run(Standby::Warm.binary()?).await?;
    leader.logged(PASS_IS_OVER).await;

    let mut cases = [(Standby::Warm, Vec::new()), (Standby::Cold, Vec::new())];
    for round in 1..=rounds {
        eprintln!("round {round} of {rounds}");
        for (standby, times) in &mut cases {
            let successor = cluster.run(standby.binary()?).await?;
            successor.logged("standing by").await;
            // It has finished its list once it watches from there.
            let watches =
                || cluster.count(Requests::watches().of::<Route>().with("resourceVersion").by(&successor));
            until("the standby is warm", async || *standby == Standby::Cold || watches() > 0).await;
            times.push(hand_over(&leader, &successor).await?);
            leader = successor;
        }
    }

    let title = format!("SIGTERM to the successor's first reconcile, {objects} objects, {rounds} rounds");
    let [warm, cold] =
        table(&title, TARGET, cases.map(|(standby, times)| (format!("{standby:?} standby"), times)));
    println!("\nWarm is {:.3} of cold.", warm / cold);
    Ok(())
}

async fn hand_over(leader: &Process, successor: &Process) -> Result<Duration> {
    let signalled = UNIX_EPOCH.elapsed()?;
    leader.signal(Signal::Terminate);
    successor.logged(PASS_IS_OVER).await;
    leader.exited().await;
    time_to_reconcile(successor, signalled)
}
