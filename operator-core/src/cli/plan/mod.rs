//! `plan`: runs the hooks against a live cluster until they have no more work, and prints a [`report`] of their writes.
//!
//! The operator runs as usual, but with no lock, no servers and no tasks. Its clients have an [`Overlay`], so nothing
//! that it writes is stored.

mod report;

use std::{collections::BTreeSet, io::Write, process::ExitCode, sync::Arc, time::Duration};

use self::report::PlanReport;
use super::{connect, flags::StandardFlags, print, progress::ProgressLine};
use crate::{
    client::{Connector, overlay::Overlay},
    controller::ControllerSpec,
    env::{Env, Runtime},
    inspection::Inspector,
    operator::{Operator, lack_of_installed},
};

const POLLING: Duration = Duration::from_millis(20);

/// The plan ends if for this long no key has work, and a watch, an init hook or a member keeps it from going on.
const STUCK_AFTER: Duration = Duration::from_secs(10);

/// How often the keys that have lost a race, or postponed a write, are run again.
const MAX_RERUNS: u32 = 10;

#[derive(clap::Args)]
#[command(
    after_help = "The exit code is 0 for no change, 3 for some, and 4 if something could not be planned.\n\
                        Put any flag that is not listed here before `plan`."
)]
pub(super) struct PlanFlags {
    /// What to print
    #[arg(long, default_value = "text")]
    format: PlanFormat,

    /// How long the hooks may keep working
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = super::flags::duration)]
    timeout: Duration,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum PlanFormat {
    Text,
    Json,
}

pub(super) async fn run(
    mut operator: Operator,
    flags: &StandardFlags,
    settings: PlanFlags,
) -> Result<ExitCode, String> {
    let (mut connector, overlay) = (connect(&operator, flags).await?, Arc::<Overlay>::default());
    connector.overlay = Some(overlay.clone());
    let namespace = operator.namespace_or(connector.default_namespace());
    let _ = writeln!(
        std::io::stderr(),
        "planning {}, with {namespace} as the operator's namespace",
        connector.server()
    );

    let (api, mut unplanned) = (connector.client()?, BTreeSet::new());
    for crd in operator.watched_crds() {
        unplanned.extend(lack_of_installed(&api, &crd).await.unwrap_or_else(Some));
    }
    let specs = std::mem::take(&mut operator.specs);
    operator.specs = specs.iter().filter_map(|spec| plannable_part(spec, &mut unplanned)).collect();
    if !operator.specs.is_empty() {
        unplanned.extend(run_hooks(operator, connector, &overlay, settings.timeout).await?);
    }

    let report = PlanReport::new(&overlay, unplanned);
    print(&match settings.format {
        PlanFormat::Text => report.to_string(),
        PlanFormat::Json => format!("{:#}\n", serde_json::json!(report)),
    })?;
    Ok(report.exit_code())
}

/// Returns the controller without its tasks, if it is plannable. What is left out is added to `unplanned`.
fn plannable_part(spec: &ControllerSpec, unplanned: &mut BTreeSet<String>) -> Option<Arc<ControllerSpec>> {
    let name = spec.name;
    if !spec.plannable {
        unplanned.insert(format!(
            "the controller `{name}` is not plannable. If its hooks change nothing except through their handles and \
             `cx.outside`, add `#[controller(plannable)]`"
        ));
        return None;
    }
    unplanned.extend(
        spec.tasks.iter().map(|task| format!("{name}: a plan does not run the task `{}`", task.name)),
    );
    let in_each_member = spec.in_each_member.as_ref().and_then(|spec| plannable_part(spec, unplanned));
    Some(Arc::new(ControllerSpec { tasks: Vec::new(), in_each_member, ..spec.clone() }))
}

/// Returns what the hooks could not finish.
async fn run_hooks(
    mut operator: Operator,
    connector: Connector,
    overlay: &Overlay,
    timeout: Duration,
) -> Result<Vec<String>, String> {
    (operator.leader_elect, operator.candidacy.shards) = (false, 1);
    (operator.observing, operator.declarations.webhooks) = Default::default();
    // A hook that is still running at the end has only planned writes to lose.
    operator.timeouts.grace_period = Duration::from_secs(1);
    let (inspector, env, hooks) =
        (Inspector::of(&operator), connector.env.clone(), Runtime::multi_threaded("hooks")?);

    let mut unfinished = None;
    let until_done = async {
        let late = match tokio::time::timeout(timeout, until_idle(&inspector, overlay, &env)).await {
            Ok(true) => None,
            Ok(false) => {
                Some("some hooks could not run, since a watch, an init hook or a member keeps failing".into())
            }
            Err(_) => Some(format!(
                "the hooks still had work after {}. Pass a longer --timeout",
                humantime::format_duration(timeout)
            )),
        };
        unfinished = Some(Vec::from_iter(inspector.unfinished().into_iter().chain(late)));
    };
    let result = operator.run_hooks_on(hooks.clone(), connector, until_done).await;
    Ok(unfinished
        .unwrap_or_else(|| Vec::from_iter(result.err().map(|error| format!("the operator stops: {error}")))))
}

/// Returns false if the operator is stuck before it is idle.
async fn until_idle(inspector: &Inspector, overlay: &Overlay, env: &Env) -> bool {
    let (mut progress, mut last_work, mut reruns) = (ProgressLine::new(env), env.now(), 0);
    // A run in a member can wake a key at home and the other way round, so one look is not enough.
    let mut idle_at_writes = None;
    loop {
        tokio::time::sleep(POLLING).await;
        let (backlog, writes) = (inspector.backlog(), overlay.writes());
        progress.show(|| match backlog {
            0 => "planning: waiting for the caches and for init".into(),
            _ => format!("planning: {backlog} keys to go, and {writes} writes so far"),
        });
        let status = (backlog == 0).then(|| inspector.status(&[]));
        let Some(status) = status else {
            (last_work, idle_at_writes) = (env.now(), None);
            continue;
        };
        let is_working = |state: &str| matches!(state, "connecting" | "ready" | "slow");
        if !status.is_idle || status.members.iter().any(|member| !member.is_idle && is_working(&member.state))
        {
            idle_at_writes = None;
            if env.now() - last_work >= STUCK_AFTER && inspector.is_hindered() {
                return false;
            }
        } else if status.key_failures > 0 && reruns < MAX_RERUNS {
            (reruns, idle_at_writes) = (reruns + 1, None);
            inspector.hurry();
        } else if idle_at_writes.replace(writes) == Some(writes) {
            return true;
        }
    }
}
