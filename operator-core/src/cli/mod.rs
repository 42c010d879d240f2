//! The command line of an operator's binary. [`Operator::main`] parses the [`flags`], and either runs one of the
//! [`subcommands`], such as [`manifests`], [`check`], [`plan`], [`migrate`] or [`uninstall`], or sets up [`logging`] and [`signals`]
//! and runs the operator. A program's own flag takes precedence over one of the [`later_flags`].

mod check;
mod check_crds;
mod check_members;
mod flags;
mod later_flags;
mod logging;
mod manifests;
mod migrate;
mod plan;
mod progress;
mod signals;
mod subcommands;
mod uninstall;

use std::{io::Write, process::ExitCode};

use clap::{Args, Command, FromArgMatches, Subcommand};
use rustix::process::{Resource::Nofile, Rlimit, getrlimit, setrlimit};

use self::{
    flags::StandardFlags,
    subcommands::{CliCommand, Invocation},
};
use crate::{
    client::{Connector, discovery::check_connection, kubeconfig},
    env::{Env, Runtime},
    inspection,
    operator::Operator,
    telemetry::log_queue::{self, log_writer},
};

/// The exit code for a wrong command line, as clap has it.
const USAGE: u8 = 2;

/// An error that is printed directly to standard error, and not logged, with the exit code to use.
pub(super) struct ExitError {
    message: String,
    code: u8,
}

impl ExitError {
    pub(super) fn of_flag(message: String) -> Self {
        Self { message, code: USAGE }
    }
}

impl From<String> for ExitError {
    fn from(message: String) -> Self {
        Self { message, code: 1 }
    }
}

/// Flushes the log queue when dropped, which also happens after a panic.
struct FlushLog;

impl Drop for FlushLog {
    fn drop(&mut self) {
        log_queue::flush();
    }
}

impl Operator {
    /// Runs the operator as a program: reads the flags, sets up logs and signals, and starts a runtime.
    ///
    /// Call it from a plain `fn main() -> ExitCode`. The code is 0 after a shutdown on SIGTERM or
    /// SIGINT, 2 for a wrong flag, and 1 for any other failure.
    #[must_use = "return this from `main`, so that a failure shows in the exit code"]
    pub fn main(self) -> ExitCode {
        let _flush = FlushLog;
        self.try_main().unwrap_or_else(|ExitError { message, code }| {
            let _ = log_writer().write_all(format!("error: {message}\n").as_bytes());
            ExitCode::from(code)
        })
    }

    fn try_main(mut self) -> Result<ExitCode, ExitError> {
        let standard = StandardFlags::augment_args(Command::new(self.name.clone()));
        let is_idle = |flag: &clap::Arg| {
            self.declarations.webhooks.is_empty() && flag.get_id().as_str().starts_with("webhook_")
        };
        // Manifests often set a variable to the empty string, to mean that it is not set.
        let is_blank = |flag: &clap::Arg| {
            flag.get_env().and_then(std::env::var_os).is_some_and(|value| value.is_empty())
        };
        let standard = standard.mut_args(|flag| match flag.global(true) {
            // Without webhooks, a `WEBHOOK_URL` is meant for something else.
            flag if is_idle(&flag) => flag.hide(true).env(None),
            flag if is_blank(&flag) => flag.env(None),
            flag => flag,
        });
        let command = CliCommand::augment_subcommands(standard)
            .about("A Kubernetes operator. With no subcommand, it runs.")
            .args_override_self(true)
            .subcommand_required(false)
            .arg_required_else_help(false)
            .subcommand_negates_reqs(true);
        let mut command = later_flags::add(self.declarations.values.augment(command)?, &self);
        let matches = command.get_matches_mut();
        let flags = StandardFlags::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
        flags.apply(&mut self).map_err(ExitError::of_flag)?;
        later_flags::apply(&matches, &mut self);
        self.check()?;
        if matches.subcommand().is_some() {
            let action = CliCommand::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
            return action.perform(self, &Invocation { command, matches, flags });
        }
        self.declarations.values.parse(&matches).unwrap_or_else(|error| error.exit());
        if let Some(namespace) = &flags.describe_for_tests {
            let description = serde_json::json!(inspection::describe(&self, namespace)?);
            return Ok(print(&description.to_string()).map(|()| ExitCode::SUCCESS)?);
        }
        if tokio::runtime::Handle::try_current().is_ok() {
            let message = "`Operator::main` starts a runtime of its own. Call it from a `main` that is not async, or use `Operator::run`";
            return Err(message.to_owned().into());
        }

        let env = Env::system();
        logging::start(&env, flags.log_format, &flags.log_level);
        match self.run_until_signal(env, &flags) {
            Ok(()) => Ok(ExitCode::SUCCESS),
            Err(error) if tracing::enabled!(tracing::Level::ERROR) => {
                tracing::error!("{error}");
                Ok(ExitCode::FAILURE)
            }
            Err(error) => Err(error.into()),
        }
    }

    fn run_until_signal(mut self, env: Env, flags: &StandardFlags) -> Result<(), String> {
        raise_the_limit_on_open_files();
        let shutdown = signals::listen(&env)?;
        // The reflectors and the supervisor run on this thread, so that a hook which blocks stops neither.
        let (runtime, hooks) = (Runtime::single_threaded("main")?, Runtime::multi_threaded("hooks")?);
        let config = kubeconfig::load(flags.kubeconfig.as_deref(), flags.context.as_deref())?;
        if flags.answer_on_stdin {
            env.spawn_on(&runtime, inspection::link::Answerer::new(&mut self).serve_stdin());
        }
        let connector = Connector::new(env, config, &self.name);
        let run = async {
            let _warnings = self.warn_of_older_crds(&connector);
            self.run_hooks_on(hooks.clone(), connector, shutdown.cancelled()).await
        };
        runtime.block_on(run).map_err(|error| error.to_string())
    }
}

/// Connects to the cluster, for a subcommand that needs it.
async fn connect(operator: &Operator, flags: &StandardFlags) -> Result<Connector, String> {
    let config = kubeconfig::load(flags.kubeconfig.as_deref(), flags.context.as_deref())?;
    let connector = Connector::new(Env::system(), config, &operator.name);
    check_connection(&connector).await.map(|_| connector)
}

/// Rewords an error for someone who runs a subcommand with their own credentials.
fn for_the_caller(error: &str) -> String {
    error.replace(crate::client::api::GRANT_TO_OPERATOR, ". Use credentials that have that right")
}

/// Each watch has a connection of its own, and the soft limit is often 1,024.
fn raise_the_limit_on_open_files() {
    let maximum = getrlimit(Nofile).maximum;
    if let Err(error) = setrlimit(Nofile, Rlimit { current: maximum, maximum }) {
        tracing::debug!("cannot raise the limit on open files: {error}");
    }
}

/// Prints to standard output. A broken pipe, as when the output goes to `head`, is not an error.
pub(super) fn print(text: &str) -> Result<(), String> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(format!("cannot print: {error}")),
        _ => Ok(()),
    }
}
