//! What `plan` and `migrate` cost.

use std::{
    fs,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use operator_testing::{Cluster, manifests};
use serde_json::{Value, json};

use crate::{
    Settings,
    report::{Column, Measure, Report, Target},
    stage,
    subject::{program, sum},
};

const fn measure_of(name: &'static str, unit: &'static str, target: Target) -> Measure {
    Measure { table: "Upgrades", name, unit, target }
}

const PLAN_TIME: Measure =
    measure_of("`plan` over 5,000 unchanged Databases, against a start", "s", Target::Ratio(2.0));
const PLAN_DRY_RUNS: Measure = measure_of("The same", "dry runs", Target::Value(0.0));
const MIGRATION_TIME: Measure =
    measure_of("`migrate` over 1,000 or 10,000 objects", "s", Target::Ratio(10.0));
const MIGRATION_PEAK: Measure = measure_of("Its peak RSS", "MiB", Target::Ratio(10.0));

/// Plans beside an operator whose start took `start`, and whose `count` Databases each wait for their StatefulSet.
pub async fn measure_plan(
    cluster: &Cluster,
    start: Duration,
    count: usize,
    report: &mut Report,
) -> Result<()> {
    let dry_runs = async || {
        let metrics = cluster.client().request_text(http::Request::get("/metrics").body(Vec::new())?).await?;
        anyhow::Ok(sum(&metrics, &["apiserver_request_total", "dry_run=\"All\""]))
    };
    let (before, began) = (dry_runs().await?, Instant::now());
    let output = subcommand(cluster, "database", &["plan", "--format=json"])?.output()?;
    report.add(PLAN_TIME, Column::Framework, began.elapsed().as_secs_f64());
    report.add(PLAN_TIME, Column::Baseline, start.as_secs_f64());
    report.add(PLAN_DRY_RUNS, Column::Framework, (dry_runs().await? - before) as f64);

    let plan: Value = serde_json::from_slice(&output.stdout)?;
    let waits = plan["unplanned"].as_array().map(Vec::len);
    ensure!(
        plan["changes"] == json!([]) && waits == Some(count),
        "the plan is not that of unchanged Databases"
    );
    Ok(())
}

/// Migrates Databases that are stored and managed in an older version with the same schema.
pub async fn measure_migration(settings: &Settings, report: &mut Report) -> Result<()> {
    let printed = Command::new(program("database")?).arg("crds").output()?.stdout;
    let new = manifests::parse(&String::from_utf8(printed)?, "crds")?.remove(0);
    let (mut old, mut both) = (new.clone(), new.clone());
    old["spec"]["versions"][0]["name"] = json!("v1beta1");
    both["spec"]["versions"] = json!([new["spec"]["versions"][0], old["spec"]["versions"][0]]);
    both["spec"]["versions"][1]["storage"] = json!(false);

    for (column, count) in [(Column::Small, 1000), (Column::Large, 10_000)] {
        let cluster = stage::setup(settings).object(&old).start().await?;
        let (metadata, spec) = (json!({"name": "db"}), json!({"version": "16.4"}));
        let first = json!({"apiVersion": "database.example.com/v1beta1", "kind": "Database", "metadata": metadata, "spec": spec});
        let rename = |number, copy: &mut Value| copy["metadata"]["name"] = json!(format!("db-{number}"));
        stage::multiply(
            &cluster,
            "databases",
            &cluster.apply(&first).await?,
            1..settings.objects(count),
            rename,
        )
        .await?;
        cluster.apply(&both).await?;

        let began = Instant::now();
        let mut migration = subcommand(&cluster, "database", &["migrate", "--rate=100000"])?.spawn()?;
        let mut peak = 0.0;
        while migration.try_wait()?.is_none() {
            let status = fs::read_to_string(format!("/proc/{}/status", migration.id())).unwrap_or_default();
            let kibibytes = status.split("VmHWM:").nth(1).and_then(|rest| rest.split_whitespace().next());
            peak = kibibytes.and_then(|text| text.parse::<f64>().ok()).map_or(peak, |size| size / 1024.0);
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        ensure!(migration.wait()?.success(), "the migration has failed");
        // The command begins with a fixed wait of 3 s, which would flatter the ratio.
        report.add(MIGRATION_TIME, column, began.elapsed().as_secs_f64() - 3.0);
        report.add(MIGRATION_PEAK, column, peak);
    }
    Ok(())
}

fn subcommand(cluster: &Cluster, name: &str, arguments: &[&str]) -> Result<Command> {
    let mut command = Command::new(program(name)?);
    command.args(arguments).arg("--kubeconfig").arg(cluster.kubeconfig()).stdin(Stdio::null());
    Ok(command)
}
