//! `dev`: builds an operator, and runs it on its samples in a cluster of its own.
//!
//! It never reads the user's kubeconfig.

mod overview;
mod project;
mod samples;

use std::{ffi::OsString, io::Write, path::PathBuf, time::Duration};

use anyhow::{Context, Result, bail};
use operator_testing::{Binary, Cluster, Replica, Requests, Signal, programs::Program};
use tokio::signal::unix::{SignalKind, signal};

use self::project::Project;

/// How often a session that is at rest looks for news.
const GLANCE: Duration = Duration::from_millis(100);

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

struct Session {
    operator: Replica,
    cluster: Cluster,
}

impl Session {
    async fn start(settings: &Settings) -> Result<Self> {
        let project = Project::find(settings.package.as_deref(), settings.bin.as_deref())?;
        let samples = match &settings.samples {
            Some(folder) => samples::read(folder)?,
            None if project.samples.exists() => samples::read(&project.samples)?,
            None => Vec::new(),
        };
        let binary = Binary::new(project.build().await?).args(&settings.flags).inherit_output();

        say("starting a local control plane");
        let collector = Program::KUBE_CONTROLLER_MANAGER.find().await;
        if let Err(error) = &collector {
            say(&format!("going on without garbage collection, so children outlive their owners: {error}"));
        }
        let setup =
            Cluster::builder().dedicated().crds_of(binary.clone()).garbage_collection(collector.is_ok());
        let cluster = setup.all_rights().second_pass(false).patience(*settings.timeout).start().await?;
        // They go in first, so that the operator's first pass covers them all.
        for sample in &samples {
            cluster.apply(&sample.object).await.with_context(|| sample.file.display().to_string())?;
        }
        say(&format!("starting the operator (samples applied: {})", samples.len()));
        Ok(Self { operator: cluster.run(binary).await?, cluster })
    }

    /// Shows the cluster each time that the operator has come to rest.
    async fn follow(&self, settings: &Settings) -> Result<()> {
        let mut is_first = true;
        loop {
            let settled = self.cluster.settle().await;
            self.check_running()?;
            let shown = self.news().await;
            let (writes, problems) = &shown;
            let overview = overview::of(self.cluster.client(), self.operator.operator_name()).await?;
            let _ = writeln!(std::io::stdout(), "\n{overview}");
            let verdict = match settled {
                Ok(()) if problems.is_empty() => Ok(format!("settled (writes so far: {writes})")),
                Ok(()) => Err(format!("not settled:\n- {}", problems.join("\n- "))),
                Err(error) => Err(error.to_string()),
            };
            match verdict {
                Err(complaint) if settings.once => bail!(complaint),
                Ok(verdict) | Err(verdict) => say(&verdict),
            }
            if settings.once {
                return Ok(());
            }
            if std::mem::take(&mut is_first) {
                let path = self.cluster.kubeconfig().to_string_lossy().replace('\'', r"'\''");
                say(&format!(
                    "press Ctrl-C to stop. For kubectl, run this in another shell:\n\n    export KUBECONFIG='{path}'\n"
                ));
            }
            while self.news().await == shown {
                tokio::time::sleep(GLANCE).await;
                self.check_running()?;
            }
        }
    }

    /// How much the operator has written, and what stands in its way.
    async fn news(&self) -> (usize, Vec<String>) {
        (self.cluster.count(Requests::writes()), self.cluster.problems().await)
    }

    fn check_running(&self) -> Result<()> {
        self.operator
            .status()
            .map_or(Ok(()), |status| bail!("the operator stopped ({status}). Its log is above"))
    }

    /// However long the operator's own grace period is.
    async fn exit(&self) {
        while self.operator.status().is_none() {
            tokio::time::sleep(GLANCE).await;
        }
    }
}

fn say(message: &str) {
    let _ = writeln!(std::io::stderr(), "dev: {message}");
}
