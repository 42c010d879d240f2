//! How time and memory grow with ten times the objects.
//!
//! An example operator starts on a cluster in which all but one object in twenty are already reconciled. The
//! measurement lasts until the operator has reconciled the remaining objects too.

use std::net::Ipv4Addr;

use anyhow::Result;
use operator_bench::work::{self, Orders, Work};
use operator_testing::Cluster;
use serde_json::{Value, json};

use crate::{
    Settings, data,
    example::Example,
    report::{Column, Measure, Report, Target},
    stage,
    subject::{Subject, sum},
};

#[derive(Clone, Copy, PartialEq)]
enum Case {
    Routes,
    OneGroup,
    Ipam,
    FullPool,
    Router,
    OneRouter,
}

macro_rules! named {
    ($($case:ident: $name:literal),*) => {
        [$((Case::$case, [concat!($name, ": time"), concat!($name, ": CPU"), concat!($name, ": peak RSS")])),*]
    };
}

const CASES: [(Case, [&str; 3]); 6] = named! {
    Routes: "Each Route", OneGroup: "One group of all Routes", Ipam: "ipam", FullPool: "ipam with a full pool",
    Router: "router, in groups of 100", OneRouter: "router with one group"
};
/// The number of host addresses in a /21.
const HOSTS_OF_THE_SMALL_POOL: usize = 2046;

pub async fn measure(settings: &Settings, report: &mut Report) -> Result<()> {
    for (case, names) in (0..settings.rounds).flat_map(|_| CASES) {
        for (column, count) in
            [(Column::Small, settings.objects(5000)), (Column::Large, settings.objects(50_000))]
        {
            let (subject, _cluster) = match case {
                Case::Routes | Case::OneGroup => framework(settings, count, case == Case::OneGroup).await?,
                Case::Ipam | Case::FullPool => ipam(settings, count, case == Case::FullPool).await?,
                Case::Router | Case::OneRouter => {
                    router(settings, count, if case == Case::Router { data::IN_A_GROUP } else { count })
                        .await?
                }
            };
            let figures = [
                ((work::now() - subject.started).as_secs_f64(), "s"),
                (subject.cpu()?.as_secs_f64(), "s"),
                (subject.peak()?, "MiB"),
            ];
            for (name, (sample, unit)) in names.into_iter().zip(figures) {
                report.add(
                    Measure { table: "Scaling", name, unit, target: Target::Ratio(12.0) },
                    column,
                    sample,
                );
            }
        }
    }
    Ok(())
}

async fn framework(settings: &Settings, count: usize, is_one_group: bool) -> Result<(Subject, Cluster)> {
    let first = data::route(0);
    let cluster = stage::with_routes(settings, count, |route| {
        if is_one_group {
            (route.metadata.namespace, route.spec.router) =
                (first.metadata.namespace.clone(), first.spec.router.clone());
        }
    })
    .await?;
    let (work, keys) =
        if is_one_group { (Work::Groups, count.div_ceil(data::IN_A_GROUP)) } else { (Work::Routes, count) };
    let orders = Orders { work, keys, serial: 0, namespace: None, elects: true, is_variant: false };
    let subject = Subject::rival(&cluster, Column::Framework, &orders, cluster.kubeconfig())?;
    subject.said(work::PASSED).await?;
    Ok((subject, cluster))
}

/// Runs the ipam example. With a full Pool, one Claim in a hundred is then deleted, and each freed address goes to a
/// waiting Claim.
async fn ipam(settings: &Settings, count: usize, is_full: bool) -> Result<(Subject, Cluster)> {
    let example = Example::start(settings, "ipam").await?;
    let claim = |name: &str| example.object("Claim", name, json!({"pool": "main"}));
    let pool = |cidr: &str| example.object("Pool", "main", json!({"cidr": cidr}));
    let [_, holder, waiter] =
        example.settled([pool("10.0.0.1/32"), claim("holder"), claim("waiter")]).await?;
    let (fresh, settled) = (example.cluster.apply(&claim("fresh")).await?, count - count / 20);
    let (cidr, holders) =
        if is_full { ("10.0.0.0/21", HOSTS_OF_THE_SMALL_POOL.min(settled)) } else { ("10.0.0.0/8", settled) };
    example.cluster.apply(&pool(cidr)).await?;
    example.api("Claim").delete("waiter", &Default::default()).await?;

    let name =
        |number: usize, copy: &mut Value| copy["metadata"]["name"] = json!(format!("claim-{number:06}"));
    let hold = |number: usize, copy: &mut Value| {
        name(number, copy);
        copy["status"]["address"] = json!(Ipv4Addr::from(0x0a00_0001 + number as u32));
    };
    stage::multiply(&example.cluster, "claims", &holder, 1..holders, hold).await?;
    stage::multiply(&example.cluster, "claims", &waiter, holders..settled, name).await?;
    stage::multiply(&example.cluster, "claims", &fresh, settled..count, name).await?;

    let (subject, writes) = (example.spawn()?, count - settled);
    done(&subject, count, writes).await?;
    if is_full && holders < settled {
        for number in 1..=count / 100 {
            example.api("Claim").delete(&format!("claim-{number:06}"), &Default::default()).await?;
        }
        done(&subject, count, writes + count / 100).await?;
    }
    Ok((subject, example.cluster))
}

async fn router(settings: &Settings, count: usize, in_a_group: usize) -> Result<(Subject, Cluster)> {
    let example = Example::start(settings, "router").await?;
    let spec = |number| data::spec_for_router(number, in_a_group);
    let config =
        |group: usize| example.object("RouterConfig", &format!("edge-{group}"), json!({"listen": 8080}));
    let [_, accepted] = example.settled([config(0), example.object("Route", "first", spec(0))]).await?;
    let (fresh, groups) = (
        example.cluster.apply(&example.object("Route", "fresh", spec(count))).await?,
        count.div_ceil(in_a_group),
    );
    example.cluster.apply_all((1..groups).map(config)).await?;

    let (place, settled) = (
        |number: usize, copy: &mut Value| {
            (copy["metadata"]["name"], copy["spec"]) = (json!(format!("route-{number:06}")), spec(number))
        },
        count - count / 20,
    );
    stage::multiply(&example.cluster, "routes", &accepted, 1..settled, place).await?;
    stage::multiply(&example.cluster, "routes", &fresh, settled..count, place).await?;
    let subject = example.spawn()?;
    done(&subject, groups, count - settled).await?;
    Ok((subject, example.cluster))
}

/// Waits until `subject` has made at least this many runs and writes, and has nothing left to do.
async fn done(subject: &Subject, runs: usize, writes: usize) -> Result<()> {
    let is_done = |metrics: &String| {
        sum(metrics, &["controller_runtime_reconcile_total"]) >= runs
            && sum(metrics, &["operator_writes_total", "result=\"sent\""]) >= writes
            && ["workqueue_depth", "controller_runtime_active_workers", "operator_failing_keys"]
                .iter()
                .all(|name| sum(metrics, &[name]) == 0)
    };
    subject.until("rest", || subject.page("/metrics").filter(is_done)).await.map(drop)
}
