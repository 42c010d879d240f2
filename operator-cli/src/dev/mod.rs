//! The command `dev`, which builds an operator, runs it on its samples, and repeats that when the source or the samples
//! change.
//!
//! The command reads a kubeconfig only if `--kubeconfig` names one.

mod overview;
mod session;
mod sources;

use std::{ffi::OsString, io::Write, path::PathBuf};

use anyhow::{Result, anyhow, bail};
use tokio::signal::unix::{SignalKind, signal};

use self::{session::Session, sources::Watched};
use crate::{
    project::{self, Project},
    samples::{self, Sample},
};

#[derive(clap::Args)]
pub(crate) struct Settings {
    #[command(flatten)]
    project: project::Choice,

    /// The folder of objects to apply [default: `samples` in the package]
    #[arg(long, value_name = "FOLDER")]
    samples: Option<PathBuf>,

    /// Exit when the samples have settled, with a failure if they do not
    #[arg(long)]
    once: bool,

    /// How long the samples get to settle
    #[arg(long, value_name = "DURATION", default_value = "1m")]
    timeout: humantime::Duration,

    /// Use this cluster, with your own rights. The CRDs and samples are applied there, and stay
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,

    /// The context of that kubeconfig [default: its current one]
    #[arg(long, value_name = "NAME", requires = "kubeconfig")]
    context: Option<String>,

    /// Also start a member cluster of this name. Repeat it, or use commas, for several
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = member_name, conflicts_with = "kubeconfig")]
    member: Vec<String>,

    /// Flags for the operator
    #[arg(last = true, value_name = "FLAGS")]
    flags: Vec<OsString>,
}

fn member_name(text: &str) -> Result<String, &'static str> {
    let is_allowed = |letter: char| letter.is_ascii_lowercase() || letter.is_ascii_digit() || letter == '-';
    let is_label =
        (1..=63).contains(&text.len()) && text.chars().all(is_allowed) && text.trim_matches('-') == text;
    is_label.then(|| text.into()).ok_or("Use up to 63 lower-case letters, digits and `-`, as in `east`")
}

pub(crate) async fn run(settings: Settings) -> Result<()> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut hangup = signal(SignalKind::hangup())?;
    let mut stopped = async || tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {}, _ = hangup.recv() => {} };
    let mut inputs = Inputs::new(&settings)?;
    let start = async {
        let (samples, executable) = (inputs.read_samples()?, inputs.project.build().await?);
        anyhow::Ok((
            Session::start(&settings, inputs.project.folder(), &executable).await?,
            executable,
            samples,
        ))
    };
    let (mut session, executable, samples) = tokio::select! {
        started = start => started?,
        () = stopped() => bail!("interrupted"),
    };
    // From here on the cluster may have webhooks to remove, so every path must reach `session.end()`.
    let mut has_started = false;
    let work = async {
        session.start_operator(&executable, samples).await?;
        has_started = true;
        if settings.once { session.report().await } else { inputs.follow(&mut session).await }
    };
    let result = tokio::select! { result = work => Some(result), () = stopped() => None };
    let result = result
        .unwrap_or_else(|| if has_started && !settings.once { Ok(()) } else { Err(anyhow!("interrupted")) });
    tokio::select! { () = session.stop_operator() => {}, () = stopped() => {} }
    session.end().await;
    result
}

/// The files that the user edits: the project's source and its samples.
struct Inputs<'a> {
    settings: &'a Settings,
    project: Project,
    source: Watched,
    samples: Watched,
}

impl<'a> Inputs<'a> {
    /// Starts watching the files. Call this before the first build, so that an edit during the build is not missed.
    fn new(settings: &'a Settings) -> Result<Self> {
        let project = Project::find(&settings.project)?;
        let samples = Watched::folder(&settings.samples.clone().unwrap_or_else(|| project.samples()));
        Ok(Self { settings, source: Watched::source_of(&project), samples, project })
    }

    fn read_samples(&self) -> Result<Vec<Sample>> {
        match &self.settings.samples {
            Some(folder) => samples::read(folder),
            None => samples::read_if_any(&self.project.samples()),
        }
    }

    /// Rebuilds the operator or reapplies the samples after each edit. If an edit has a mistake, this reports the error
    /// and keeps running.
    async fn follow(&mut self, session: &mut Session<'_>) -> Result<()> {
        loop {
            let is_source = tokio::select! {
                never = session.follow() => match never {},
                () = self.source.changed() => true,
                () = self.samples.changed() => false,
            };
            let update = async {
                if is_source {
                    say("the source has changed");
                    self.project = Project::find(&self.settings.project)?;
                    self.source.include(Watched::source_of(&self.project));
                    session.replace_operator(&self.project.build().await?).await?;
                }
                // Apply the samples after a source change too, because a sample that was refused may fit the new CRD.
                session.apply_samples(self.read_samples()?).await?;
                if !is_source && !session.is_running() {
                    session.replace_operator(&self.project.build().await?).await?;
                }
                anyhow::Ok(())
            };
            if let Err(error) = update.await {
                say(&format!("{error:#}"));
                session.hold_report().await;
            }
        }
    }
}

fn say(message: &str) {
    let _ = writeln!(std::io::stderr(), "dev: {message}");
}
