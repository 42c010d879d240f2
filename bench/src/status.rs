//! How long the status page and the metrics take to answer, with every key in the caches.

use std::time::{Duration, Instant};

use anyhow::Result;
use operator_testing::{Cluster, free_port};

use crate::{
    figures::table,
    subject::{PASS_IS_OVER, Route, Standby},
};

const TARGET: Duration = Duration::from_millis(100);

pub async fn measure(objects: usize, rounds: u16) -> Result<()> {
    let cluster = Cluster::builder().dedicated().crd::<Route>().start().await?;
    eprintln!("creating {objects} Routes");
    cluster.apply_all((0..objects).map(Route::numbered)).await?;
    let [status, metrics] = [free_port()?, free_port()?].map(|port| format!("127.0.0.1:{port}"));
    let flags = ["--status-bind-address", &status, "--metrics-bind-address", &metrics];
    let operator = cluster.run(Standby::Warm.binary()?.args(flags)).await?;
    // A list of that many can take longer than a wait does.
    while !operator.log().contains(PASS_IS_OVER) {
        anyhow::ensure!(operator.status().is_none(), "the operator stopped:\n{}", operator.log());
        tokio::time::sleep(Duration::from_secs(1)).await;
    }

    let mut cases = [
        (&status, "/status.json"),
        (&status, "/keys.json?search=route"),
        (&status, "/runs.json?controller=routing&queue=0&namespace=default&name=route-1"),
        (&metrics, "/metrics"),
    ]
    .map(|(address, path)| (address, path, Vec::new()));
    let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
    for _ in 0..rounds {
        for (address, path, times) in &mut cases {
            let began = Instant::now();
            agent.get(format!("http://{address}{path}")).call()?.body_mut().read_to_vec()?;
            times.push(began.elapsed());
        }
    }
    let title = format!("Time to answer, {objects} objects, {rounds} rounds");
    table(
        &title,
        TARGET,
        cases.map(|(_, path, times)| (path.split('?').next().unwrap_or(path).to_owned(), times)),
    );
    Ok(())
}
