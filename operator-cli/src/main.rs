//! `cargo operator`: the tools for working on an operator.

// The modules, in reading order.
mod changes;
mod project;
mod samples;
mod template;

mod scaffold;

mod external;

mod add;
mod dev;
mod generate;
mod new;

use std::{io::Write, process::ExitCode};

use anyhow::Result;
use clap::{CommandFactory, Parser};

/// Tools for working on a Kubernetes operator
#[derive(Parser)]
#[command(name = "cargo-operator", bin_name = "cargo operator", version)]
enum Command {
    /// Make a project with a CRD, a controller, tests and a Dockerfile
    New(new::Settings),
    /// Add to a project that `new` made
    #[command(subcommand)]
    Add(add::Addition),
    /// Bring what was generated from other projects' CRDs up to date
    #[command(subcommand)]
    Update(external::update::Update),
    /// Run an operator on its samples, on a local control plane, and restart it when its source changes
    Dev(dev::Settings),
    /// Write `config/` for kustomize, a Helm chart, alert rules and a dashboard
    Generate(generate::Settings),
    /// Print a script that completes these commands in a shell
    Completions {
        /// The shell to complete in
        shell: clap_complete::Shell,
    },
}

fn main() -> ExitCode {
    // As `cargo operator`, the program gets `operator` as its first argument. Under `cargo run` it does not.
    let arguments = std::env::args_os().enumerate();
    let arguments = arguments.filter(|(position, argument)| *position != 1 || argument != "operator");
    let result = match Command::parse_from(arguments.map(|(_, argument)| argument)) {
        Command::New(settings) => new::run(settings),
        Command::Add(addition) => add::run(addition),
        Command::Update(update) => external::update::run(&update),
        Command::Dev(settings) => block_on(dev::run(settings)),
        Command::Generate(settings) => block_on(generate::run(&settings)),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "cargo-operator", &mut script);
            // clap's bash script spells a command name that has a dash in two different ways, and so completes no flags
            // of subcommands. Make the two spellings agree.
            print(&String::from_utf8_lossy(&script).replace("cargo__subcmd__operator", "cargo__operator"));
            Ok(())
        }
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(work);
    // Dropping the runtime would wait for an install that was interrupted.
    runtime.shutdown_background();
    result
}

/// Prints a line and ignores errors. `println!` would panic when a reader such as `head` closes the pipe.
fn print(text: &str) {
    let _ = writeln!(std::io::stdout(), "{}", text.trim_end());
}

/// Quotes `text` if necessary, so that a shell reads it as one word.
fn shell_word(text: &str) -> String {
    match text.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_./".contains(letter)) {
        true => text.to_owned(),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}
