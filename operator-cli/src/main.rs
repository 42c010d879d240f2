//! `cargo operator`: the tools for working on an operator.

mod dev;

use std::process::ExitCode;

use clap::Parser;

/// Tools for working on a Kubernetes operator
#[derive(Parser)]
#[command(name = "cargo-operator", bin_name = "cargo operator", version)]
enum Command {
    /// Run an operator on its samples, against a local control plane that is removed afterwards
    Dev(dev::Settings),
}

fn main() -> ExitCode {
    // cargo passes the name of its subcommand on. `cargo run` does not.
    let arguments = std::env::args_os().enumerate();
    let arguments = arguments.filter(|(position, argument)| *position != 1 || argument != "operator");
    let Command::Dev(settings) = Command::parse_from(arguments.map(|(_, argument)| argument));
    let result = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let result = runtime.block_on(dev::run(settings));
        // Dropping the runtime would wait for an install that was interrupted.
        runtime.shutdown_background();
        result
    });
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
