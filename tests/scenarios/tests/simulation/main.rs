//! Turns the simulation on the framework's own guarantees.
//!
//! Each script is a seeded series of edits, and gets a simulation of its own. `SIMULATION_SCRIPTS`, such as `0..100`,
//! chooses the scripts, and `OPERATOR_SIMULATION_SAMPLE` sets the number of cases for each.

mod each_member;
mod hub;
mod late_writes;
mod lost_lock;
mod members;
mod namespaces;
mod operator;
mod restarts;
mod scaling;
mod shards;

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{ConfigMap, Secret, ServiceAccount};
use kube::ResourceExt;
use operator_scenarios::{Shelf, Widget};
use operator_testing::{Cluster, Result, Simulation, State};
use serde_json::json;

use self::operator::{ELSEWHERE, Shared, operator};

/// The bits of the controllers that a script can have.
const PARENT: u8 = 1;
const DIRECTORY: u8 = 2;
const REGISTRAR: u8 = 4;

/// The scripts that `SIMULATION_SCRIPTS` chooses, or else the `usual` ones.
fn scripts(usual: &str) -> std::ops::Range<u64> {
    let scripts = std::env::var("SIMULATION_SCRIPTS").unwrap_or(usual.into());
    let (first, end) = scripts.split_once("..").expect("write a range, as in 0..100");
    first.parse().unwrap()..end.parse().unwrap()
}

/// The fencing token, the UID and the value in a Widget's status.
fn stamp(widget: &Widget) -> Option<(u64, &str, &str)> {
    let mut words = widget.status.as_ref()?.other.as_ref()?.split(' ');
    Some((words.next()?.parse().ok()?, words.next()?, words.next()?))
}

fn the_guarantees_hold(state: &State) {
    check_guarantees(state, false);
}

/// With shards, the fencing tokens are in order only for each Widget.
fn check_guarantees(state: &State, is_sharded: bool) {
    let (widgets, before, mut numbers) =
        (state.list::<Widget>(), state.before().list::<Widget>(), BTreeSet::new());
    let newest_token = before.iter().filter_map(stamp).map(|(token, ..)| token).max();
    for widget in &widgets {
        let old = before.iter().find(|old| old.uid() == widget.uid());
        assert!(widget.seen().is_none_or(|number| numbers.insert(number)), "G2: a number is given twice");
        assert!(
            old.and_then(Widget::seen).is_none_or(|number| widget.seen() == Some(number)),
            "G2: a number has moved"
        );
        if let Some((token, uid, _)) = stamp(widget).filter(|new| old.and_then(stamp) != Some(*new)) {
            let newest_token =
                if is_sharded { old.and_then(stamp).map(|(token, ..)| token) } else { newest_token };
            assert!(Some(token) >= newest_token, "G5: a term has written after a later term did");
            assert!(widget.uid().is_some_and(|own| own == uid), "G14: a status has landed on a namesake");
        }
        if widget.metadata.deletion_timestamp.is_none() {
            let secret = |state: &State| {
                state.get::<Secret>(&format!("{}-{}", widget.name_any(), widget.uid().unwrap()))
            };
            let password = secret(&state.before()).map(|secret| secret.data);
            assert!(
                password.is_none() || password == secret(state).map(|secret| secret.data),
                "G25: a password has changed"
            );
            let kept = |state: &State| {
                let page = state.get::<ConfigMap>(&format!("{}-kept", widget.name_any()));
                page.is_some_and(|page| {
                    page.owner_references()
                        .iter()
                        .any(|owner| Some(&owner.uid) == widget.metadata.uid.as_ref())
                })
            };
            assert!(kept(state) || !kept(&state.before()), "G18: a child that is always wanted has gone");
        }
    }
}

/// Checks that the cluster and the outside system are as the Widgets ask.
async fn check_converged(cluster: &Cluster, outside: &Shared, controllers: u8) -> Result {
    let (widgets, mut wanted) =
        (cluster.list::<Widget>().await?, BTreeMap::<String, BTreeSet<String>>::new());
    for widget in &widgets {
        assert!(widget.metadata.deletion_timestamp.is_none(), "a deletion has not finished");
        assert_eq!(
            stamp(widget).map(|(.., value)| value),
            Some(&*widget.spec.value),
            "a status is out of date"
        );
        if controllers & PARENT > 0 {
            assert!(widget.status.as_ref().unwrap().conditions.is_true("Ready"), "a Widget is not ready");
            wanted.extend(
                widget
                    .spec
                    .shelves
                    .iter()
                    .map(|shelf| (format!("{}-{shelf}", widget.name_any()), BTreeSet::new())),
            );
        }
        if controllers & DIRECTORY > 0 {
            wanted.entry(format!("group-{}", widget.spec.value)).or_default().insert(widget.name_any());
        }
    }
    let pages = cluster.list::<ConfigMap>().await?.into_iter();
    let pages = BTreeMap::from_iter(
        pages.map(|page| (page.name_any(), page.data.unwrap_or_default().into_keys().collect())),
    );
    assert_eq!(pages, wanted, "G4 or G26: the ConfigMaps are not the wanted ones");
    let of_each = |bit, text: fn(&Widget) -> String| {
        BTreeSet::from_iter(widgets.iter().filter(|_| controllers & bit > 0).map(text))
    };
    let accounts =
        BTreeSet::from_iter(cluster.list::<ServiceAccount>().await?.iter().map(ResourceExt::name_any));
    assert_eq!(
        accounts,
        of_each(PARENT, Widget::name_any),
        "G26: the children in {ELSEWHERE} are not the wanted ones"
    );
    assert_eq!(
        outside.lock().registered,
        of_each(REGISTRAR, |widget| widget.uid().unwrap()),
        "the outside system is out of date"
    );
    assert_eq!(outside.lock().violations, [""; 0]);
    Ok(())
}

async fn play(cluster: &Cluster, script: u64) -> Result {
    let (outside, mut random, controllers) =
        (Shared::default(), fastrand::Rng::with_seed(script), (script % 8) as u8);
    let shared = outside.clone();
    cluster.run(move || operator(&shared, controllers)).await?;
    let mut live = BTreeSet::new();
    for step in 0..6 {
        let name = random.choice(["a", "b", "c"]).unwrap();
        if random.u8(..3) == 0 && live.remove(name) {
            cluster.delete::<Widget>(name).await?;
        } else {
            if live.insert(name) {
                cluster.wait_until_gone::<Widget>(name).await?;
            }
            let shelves = Vec::from_iter(
                ["kept", "x", "y"].into_iter().filter(|shelf| *shelf == "kept" || random.bool()),
            );
            cluster.apply(&Widget::with(name, random.choice(["red", "blue"]).unwrap()).on(&shelves)).await?;
        }
        match random.u8(..3) {
            _ if step == 5 => {}
            0 => {}
            1 => tokio::time::sleep(std::time::Duration::from_millis(random.u64(..30))).await,
            _ => {
                cluster.settle().await?;
                check_converged(cluster, &outside, controllers).await?;
            }
        }
    }
    cluster.settle().await?;
    check_converged(cluster, &outside, controllers).await?;
    cluster.end_faults().await?;
    check_converged(cluster, &outside, controllers).await
}

/// Runs one simulation for each script. `usual` are the scripts that run by default, with `cases` each.
async fn simulate(
    (usual, cases): (&str, usize),
    invariant: fn(&State),
    play: impl AsyncFn(&Cluster, u64) -> Result + Sync,
) -> Result {
    let (mut run, mut faults, mut states) = (0, 0, 0);
    for script in scripts(usual) {
        let elsewhere = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": ELSEWHERE}});
        let setup = Cluster::builder().crd::<Widget>().object(&elsewhere).garbage_collection(true);
        let simulation =
            Simulation::on(setup).replicas(2 + usize::from(script % 3 == 2)).sample(cases, script << 20);
        let coverage = simulation.run(invariant, async |cluster: &Cluster| play(cluster, script).await).await;
        let coverage = coverage.inspect_err(|_| {
            eprintln!("To replay it, also set SIMULATION_SCRIPTS={script}..{}", script + 1)
        })?;
        (run, faults, states) =
            (run + coverage.cases().len(), faults + coverage.faults(), states + coverage.states());
    }
    println!("{run} cases, {faults} faults, {states} states");
    Ok(())
}

#[tokio::test]
async fn no_simulation_breaks_a_guarantee() -> Result {
    simulate(("0..8", 10), the_guarantees_hold, play).await
}

/// Runs `scenario` once, with virtual time and no fault.
async fn calmly(replicas: usize, scenario: impl AsyncFn(&Cluster) -> Result + Sync) -> Result {
    let setup = Cluster::builder().crd::<Widget>().crd::<Shelf>().garbage_collection(true).second_pass(false);
    Simulation::on(setup).replicas(replicas).only("0").run(|_| {}, scenario).await.map(drop)
}

/// Gives a namespace the label `served` with this value, and creates the namespace if it is missing.
async fn label(cluster: &Cluster, namespace: &str, is_served: bool) -> Result {
    let metadata = json!({"name": namespace, "labels": {"served": is_served.to_string()}});
    cluster.apply(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})).await.map(drop)
}
