//! The benchmark. It runs itself again as each operator that it measures.

mod figures;
mod handover;
mod install;
mod status;
mod subject;

use std::process::ExitCode;

use clap::Parser;

/// Measures how soon an operator works after a hand-over of the lock, and after its CRD is installed,
/// and how soon its pages answer
#[derive(Parser)]
struct Settings {
    /// How many objects each replica caches
    #[arg(long, default_value_t = 20_000)]
    objects: usize,

    /// How many the status page is measured with
    #[arg(long, default_value_t = 100_000)]
    objects_for_status: usize,

    /// How many times each case is measured
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
}

fn main() -> anyhow::Result<ExitCode> {
    if let Some(standby) = subject::Standby::of_this_process() {
        return Ok(subject::main(standby));
    }
    let Settings { objects, objects_for_status, rounds } = Settings::parse();
    let runtime = tokio::runtime::Runtime::new()?;
    runtime.block_on(install::measure(rounds))?;
    runtime.block_on(handover::measure(objects, rounds))?;
    runtime.block_on(status::measure(objects_for_status, rounds))?;
    Ok(ExitCode::SUCCESS)
}
