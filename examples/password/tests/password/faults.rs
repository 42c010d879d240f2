//! Repeats the life of a Password under faults, in a simulation.

use std::time::Duration;

use k8s_openapi::{api::core::v1::Secret, jiff::Timestamp};
use kube::ResourceExt;
use operator_testing::{Cluster, Result, Simulation, State};
use password::api::v1alpha1;

use crate::password;

const LIFETIME: u32 = 120;

fn a_password_is_never_replaced_early(state: &State) {
    let made_at =
        |secret: &Secret| secret.annotations()["password.example.com/made-at"].parse::<Timestamp>().unwrap();
    if let (Some(old), Some(new)) = (state.before().get::<Secret>("db"), state.get::<Secret>("db")) {
        let age = made_at(&new).duration_since(made_at(&old)).as_secs();
        assert!(old.data == new.data || age >= LIFETIME.into(), "it was replaced after {age} s");
    }
}

#[tokio::test]
async fn no_simulation_replaces_a_password_early_or_never() -> Result {
    let scenario = async |cluster: &Cluster| {
        cluster.apply(&password("db", None, LIFETIME)).await?;
        assert_eq!(cluster.get::<v1alpha1::Password>("db").await?.spec.secret.as_deref(), Some("db"));
        let first = cluster.wait_for::<Secret>("db", |_| true).await?;
        tokio::time::sleep(Duration::from_secs(LIFETIME.into())).await;
        cluster.wait_for("db", |secret: &Secret| secret.data != first.data).await.map(drop)
    };
    // The operator writes whenever a password has become due, so a second pass may write too.
    let setup = Cluster::builder().operator(password::operator).second_pass(false);
    Simulation::on(setup).sample(20, 0).run(a_password_is_never_replaced_early, scenario).await.map(drop)
}
