//! `dev`: builds an operator, and runs it on its samples in a cluster of its own.
//!
//! It never reads the user's kubeconfig.

mod activity;
mod overview;
mod project;
mod samples;

use std::{ffi::OsString, io::Write, path::PathBuf, process::Command, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use operator_testing::{ControlPlane, Process, Signal, programs::Program};
use tokio::signal::unix::{SignalKind, signal};

use self::{activity::Activity, project::Project};

#[derive(clap::Args)]
pub(crate) struct Settings {
    /// The operator's package [default: the one in this folder]
    #[arg(long, short, value_name = "NAME")]
    package: Option<String>,

    /// The operator's binary, if the package has several
    #[arg(long, value_name = "NAME")]
    bin: Option<String>,

    /// The folder of objects to apply [default: `samples` in the package]
    #[arg(long, value_name = "FOLDER")]
    samples: Option<PathBuf>,

    /// Exit when the samples have settled, with a failure if they do not
    #[arg(long)]
    once: bool,

    /// How long the samples get to settle
    #[arg(long, value_name = "DURATION", default_value = "1m")]
    timeout: humantime::Duration,

    /// Flags for the operator
    #[arg(last = true, value_name = "FLAGS")]
    flags: Vec<OsString>,
}

pub(crate) async fn run(settings: Settings) -> Result<()> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut stopped = async || tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} };
    let session = tokio::select! {
        session = Session::start(&settings) => session?,
        () = stopped() => bail!("interrupted"),
    };
    let result = tokio::select! {
        result = session.follow(&settings) => result,
        () = stopped() => if settings.once { Err(anyhow::anyhow!("interrupted")) } else { Ok(()) },
    };
    session.operator.signal(Signal::Terminate);
    tokio::select! { _ = session.exit() => {}, () = stopped() => {} }
    drop(session);
    say("removed the control plane");
    result
}

/// The operator comes first, so that it is dropped before its cluster.
struct Session {
    operator: Process,
    activity: Activity,
    cluster: ControlPlane,
}

impl Session {
    async fn start(settings: &Settings) -> Result<Self> {
        let project = Project::find(settings.package.as_deref(), settings.bin.as_deref())?;
        let samples = match &settings.samples {
            Some(folder) => samples::read(folder)?,
            None if project.samples.exists() => samples::read(&project.samples)?,
            None => Vec::new(),
        };
        let binary = project.build().await?;

        say("starting a local control plane");
        let collector = Program::KUBE_CONTROLLER_MANAGER.find().await;
        if let Err(error) = &collector {
            say(&format!("going on without garbage collection, so children outlive their owners: {error}"));
        }
        let cluster =
            ControlPlane::builder().crds_of(&binary).garbage_collection(collector.is_ok()).start().await?;
        // They go in first, so that the operator's first pass covers them all.
        for sample in &samples {
            cluster.apply(&sample.object).await.with_context(|| sample.file.display().to_string())?;
        }
        say(&format!("starting the operator (samples applied: {})", samples.len()));

        let activity = Activity::new(cluster.folder().join("activity.json"));
        let mut command = Command::new(binary);
        command.arg("--activity-file").arg(activity.file()).args(&settings.flags);
        Ok(Self { operator: cluster.spawn_uncaptured(command)?, activity, cluster })
    }

    /// Shows the cluster each time that the operator has come to rest.
    async fn follow(&self, settings: &Settings) -> Result<()> {
        let mut shown = None;
        loop {
            let report = tokio::select! {
                report = self.activity.next_rest(shown.as_ref(), *settings.timeout) => report,
                status = self.exit() => bail!("the operator stopped ({status}). Its log is above"),
            };
            let overview = overview::of(self.cluster.client(), &report.operator).await?;
            let _ = writeln!(std::io::stdout(), "\n{overview}");
            let verdict = report.verdict(*settings.timeout);
            if settings.once {
                ensure!(report.is_settled(), verdict);
                say(&verdict);
                return Ok(());
            }
            say(&verdict);
            if shown.replace(report).is_none() {
                let path = self.cluster.kubeconfig().to_string_lossy().replace('\'', r"'\''");
                say(&format!(
                    "press Ctrl-C to stop. For kubectl, run this in another shell:\n\n    export KUBECONFIG='{path}'\n"
                ));
            }
        }
    }

    async fn exit(&self) -> std::process::ExitStatus {
        loop {
            match self.operator.status() {
                Some(status) => return status,
                None => tokio::time::sleep(Duration::from_millis(20)).await,
            }
        }
    }
}

fn say(message: &str) {
    let _ = writeln!(std::io::stderr(), "dev: {message}");
}
