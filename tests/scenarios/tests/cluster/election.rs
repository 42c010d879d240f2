//! The election by itself, with no operator around it.

use std::time::{Duration, Instant};

use operator_core::election::{Elector, Lock, Timings};

use crate::support::*;

const LEASE: Duration = Duration::from_secs(6);

fn elector(config: kube::Config) -> Elector {
    let timings = Timings::new(LEASE, Duration::from_secs(4), Duration::from_millis(500)).unwrap();
    Elector::start(config, Lock::new("lock").timings(timings)).unwrap()
}

fn lease(spec: serde_json::Value) -> serde_json::Value {
    json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": "lock"}, "spec": spec})
}

#[tokio::test]
async fn the_record_is_kept_as_client_go_keeps_it() {
    let site = Site::new().await;
    let (mut a, mut b) = (elector(site.proxied_config().await.unwrap()), elector(site.config()));
    let (name_of_a, name_of_b) = (a.identity().to_owned(), b.identity().to_owned());
    let record = async || {
        let spec = site.leases.get("lock").await.unwrap().spec.unwrap();
        (spec.holder_identity.unwrap(), spec.lease_duration_seconds.unwrap(), spec.lease_transitions.unwrap())
    };
    let first = a.campaign().await.unwrap();
    assert_eq!(record().await, (name_of_a, 6, 0));
    site.more(renewals(), 4).await;
    let second_of = |body: &str| body.split_once(r#""renewTime":""#).unwrap().1[..19].to_owned();
    let seconds: Vec<_> = site.requests(renewals()).iter().map(|renewal| second_of(renewal.body())).collect();
    assert!(seconds.is_sorted_by(|earlier, later| earlier < later), "{seconds:?}");

    first.release().await;
    assert_eq!(record().await, (String::new(), 1, 0));
    let _second = b.campaign().await.unwrap();
    assert_eq!(record().await, (name_of_b, 6, 1));
}

#[tokio::test]
async fn a_lock_expires_by_the_duration_that_it_states_whatever_its_holders_clock_says() {
    let site = Site::new().await;
    let record = |renewed: String| {
        lease(json!({"holderIdentity": "other", "leaseDurationSeconds": 9, "renewTime": renewed}))
    };
    site.put(record("1999-01-01T00:00:00.000000Z".into())).await;
    let mut a = elector(site.proxied_config().await.unwrap());
    let last_renewal = async {
        site.more(Requests::verb(Verb::Get).to("leases"), 3).await;
        let before = Instant::now();
        site.put(record("2099-01-01T00:00:00.000000Z".into())).await;
        before
    };
    let (_leadership, renewed) = tokio::join!(a.campaign(), last_renewal);
    assert!(site.requests(renewals())[0].sent_at() >= renewed + Duration::from_secs(9));
}

#[tokio::test]
async fn a_deleted_lock_is_waited_out_and_the_fencing_token_still_grows() {
    let site = Site::new().await;
    let (mut a, mut b) = (elector(site.config()), elector(site.proxied_config().await.unwrap()));
    let first = a.campaign().await.unwrap();
    let deletion = async {
        site.more(Requests::verb(Verb::Get).to("leases"), 2).await;
        let before = Instant::now();
        site.leases.delete("lock", &Default::default()).await.unwrap();
        first.lost().await;
        before
    };
    let (second, deleted) = tokio::join!(b.campaign(), deletion);
    assert!(deleted.elapsed() >= LEASE && !first.is_held());
    assert!(second.unwrap().fencing_token().unwrap() > first.fencing_token().unwrap());
}

#[tokio::test]
async fn a_release_that_comes_late_does_not_clear_the_successors_lock() {
    let site = Site::new().await;
    let mut a = elector(site.proxied_config().await.unwrap());
    let _deaf = site.inject(Requests::verb(Verb::Watch), Fault::Stall);
    let leadership = a.campaign().await.unwrap();
    site.usurp("lock", "successor").await;
    leadership.release().await;
    assert_eq!(site.holder("lock").await, "successor");
}

#[tokio::test]
async fn a_lease_of_coordinated_election_is_refused() {
    let cluster = recent()
        .apiserver_flag("--feature-gates=CoordinatedLeaderElection=true")
        .apiserver_flag("--runtime-config=coordination.k8s.io/v1beta1=true")
        .start()
        .await
        .unwrap();
    cluster.apply(&lease(json!({"strategy": "OldestEmulationVersion"}))).await.unwrap();
    let error = elector(cluster.config()).campaign().await.unwrap_err().to_string();
    assert!(error.contains("coordinated leader election. Choose another name"), "{error}");
}
