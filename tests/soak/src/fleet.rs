//! The three replicas of one example.

use std::{env, fmt};

use anyhow::Result;
use operator_testing::{Binary, Cluster, Replica};

/// The environment variable that makes this program run as one of the example operators.
pub const ROLE: &str = "SOAK_ROLE";

/// The election timings are short, so that a freeze or a network cut of a few seconds can outlast the lease.
const TIMINGS: [&str; 3] = [
    "--leader-elect-lease-duration=4s",
    "--leader-elect-renew-deadline=3s",
    "--leader-elect-retry-period=500ms",
];
/// Turns on the servers that a deployed operator runs.
const SERVERS: [&str; 2] = ["--metrics-bind-address=127.0.0.1:0", "--status-bind-address=127.0.0.1:0"];

pub struct Fleet {
    pub name: &'static str,
    /// The first replica is never killed or stopped, so that its memory can be tracked through many terms.
    pub replicas: [Replica; 3],
    terms_of_the_ended: usize,
}

impl Fleet {
    pub async fn start(cluster: &Cluster, name: &'static str) -> Result<Self> {
        let replicas = [run(cluster, name).await?, run(cluster, name).await?, run(cluster, name).await?];
        Ok(Self { name, replicas, terms_of_the_ended: 0 })
    }

    /// Returns the leader's index in `replicas`.
    pub async fn leader(&self) -> Option<usize> {
        for (place, replica) in self.replicas.iter().enumerate() {
            if replica.leads().await {
                return Some(place);
            }
        }
        None
    }

    /// Starts a new replica to replace the one at index `place`, which has ended.
    pub async fn replace(&mut self, cluster: &Cluster, place: usize) -> Result<()> {
        self.terms_of_the_ended += terms(&self.replicas[place]);
        self.replicas[place] = run(cluster, self.name).await?;
        Ok(())
    }
}

/// Starts a replica, and waits until it has connected to the API server. An operator exits if the API server is down
/// when it starts, so the next fault must not come before that.
async fn run(cluster: &Cluster, name: &str) -> Result<Replica> {
    let binary = Binary::new(env::current_exe()?)
        .env(ROLE, name)
        .env(crate::log::FOLDER, cluster.folder())
        .env("RUST_LOG", "info")
        .args(TIMINGS)
        .args(SERVERS)
        .args(crate::apps::FLAGS.into_iter().filter(|_| name == "webapp"));
    let replica = cluster.run(binary).await?;
    replica.logged("is connected to").await;
    Ok(replica)
}

fn terms(replica: &Replica) -> usize {
    replica.log().matches("a term begins").count()
}

impl fmt::Display for Fleet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all = self.terms_of_the_ended + self.replicas.iter().map(terms).sum::<usize>();
        write!(f, "{} had {all} terms, {} of them in its oldest replica", self.name, terms(&self.replicas[0]))
    }
}
