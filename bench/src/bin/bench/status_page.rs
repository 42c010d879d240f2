//! How quickly the status page answers with 100,000 objects, and what it costs to have it on.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use operator_bench::work::{self, Orders, Work};
use serde_json::Value;

use crate::{
    Settings,
    report::{Column, Measure, Report, Target},
    stage,
    subject::Subject,
};

/// The requests that are timed, each with its name at rest and with every run failing.
const REQUESTS: [(&str, [&str; 2]); 6] = [
    ("/status.json", ["At rest: the overview", "All failing: the overview"]),
    ("/keys.json?search=Route", ["At rest: a search that all match", "All failing: a search that all match"]),
    (
        "/object.json?kind=Route&namespace=team-000&name=route-000001",
        ["At rest: one object", "All failing: one object"],
    ),
    (
        "/runs.json?controller=routing&queue=0&namespace=team-000&name=route-000001",
        ["At rest: one key", "All failing: one key"],
    ),
    (
        "/attention.json?state=failing&offset=99950",
        ["At rest: the last failing keys", "All failing: the last failing keys"],
    ),
    ("/metrics", ["At rest: the metrics", "All failing: the metrics"]),
];

const COSTS: [[&str; 2]; 2] = [
    ["At rest: RSS, against the page off", "At rest: CPU for a start, against the page off"],
    ["All failing: RSS, against the page off", "All failing: CPU for a start, against the page off"],
];

pub async fn measure(settings: &Settings, report: &mut Report) -> Result<()> {
    let measure = |name, unit, target| Measure { table: "The status page", name, unit, target };
    let keys = settings.objects(100_000);
    let cluster = stage::with_routes(settings, keys, |_| {}).await?;
    for round in 0..usize::from(settings.rounds) {
        for (case, work) in [Work::Routes, Work::FailingRoutes].into_iter().enumerate() {
            let orders = Orders { work, keys, serial: 0, namespace: None, elects: false, is_variant: false };
            for has_page in [round % 2 == 0, round % 2 != 0] {
                let (subject, column) = match has_page {
                    true => (Subject::with_status_page(&cluster, &orders)?, Column::Framework),
                    false => (
                        Subject::rival(&cluster, Column::Framework, &orders, cluster.kubeconfig())?,
                        Column::Baseline,
                    ),
                };
                subject.said(work::PASSED).await?;
                subject.rest().await?;
                let [memory, cpu] = COSTS[case];
                report.add(measure(memory, "MiB", Target::Ratio(1.1)), column, subject.rss()?);
                report.add(measure(cpu, "s", Target::Ratio(1.1)), column, subject.cpu()?.as_secs_f64());
                for (path, names) in REQUESTS.iter().filter(|_| has_page) {
                    let began = Instant::now();
                    let page = subject.page(path).with_context(|| format!("{path} is not served"))?;
                    report.add(
                        measure(names[case], "ms", Target::Value(100.0)),
                        column,
                        began.elapsed().as_secs_f64() * 1e3,
                    );
                    if path.starts_with("/attention") {
                        ensure!(
                            page.parse::<Value>()?["total"] == keys * case,
                            "the page miscounts the failing keys"
                        );
                    }
                }
            }
        }
    }
    Ok(())
}
