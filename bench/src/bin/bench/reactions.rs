//! Measures how soon the framework reconciles once a CRD is installed.

use anyhow::Result;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{CustomResourceExt, ResourceExt};
use operator_bench::{
    kinds::{Route, Router},
    work::{self, Orders, Work},
};
use operator_testing::{Cluster, until};

use crate::{
    Settings, data,
    report::{Column, Measure, Report, Target},
    stage,
    subject::Subject,
};

const fn measure_of(name: &'static str, most: f64) -> Measure {
    Measure { table: "Reactions", name, unit: "ms", target: Target::Value(most) }
}

const INSTALLS: [Measure; 2] = [
    measure_of("From a CRD's install to the first reconcile", 2000.0),
    measure_of("The same, right after it was deleted", 2000.0),
];

pub async fn measure(settings: &Settings, report: &mut Report) -> Result<()> {
    let cluster = stage::setup(settings).crd::<Router>().start().await?;
    for _ in 0..settings.rounds {
        install(&cluster, report).await?;
    }
    Ok(())
}

/// Times the span from a CRD's installation to the first reconcile. One object is created as soon as the API server
/// accepts it.
async fn install(cluster: &Cluster, report: &mut Report) -> Result<()> {
    let subject = start(cluster, 1)?;
    subject.process.logged("waiting for routes").await;
    for (measure, serial) in INSTALLS.into_iter().zip(1..) {
        let mut route = data::route(0);
        route.metadata.namespace = None;
        route.annotations_mut().insert(work::SERIAL.into(), serial.to_string());
        let requested = work::now();
        cluster.apply(&Route::crd()).await?;
        until("a Route can be made", async || cluster.apply(&route).await.is_ok()).await;
        report.add(
            measure,
            Column::Framework,
            (subject.said(&work::seen(serial)).await? - requested).as_secs_f64() * 1e3,
        );
        cluster.delete::<CustomResourceDefinition>(Route::crd_name()).await?;
        cluster.wait_until_gone::<CustomResourceDefinition>(Route::crd_name()).await?;
    }
    Ok(())
}

fn start(cluster: &Cluster, keys: usize) -> Result<Subject> {
    let orders =
        Orders { work: Work::Routes, keys, serial: 0, namespace: None, elects: false, is_variant: false };
    Subject::with_status_page(cluster, &orders)
}
