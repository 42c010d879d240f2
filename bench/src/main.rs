//! The benchmark. It runs itself again as each operator that it measures.

mod handover;
mod subject;

use std::process::ExitCode;

use clap::Parser;

/// Measures how long a hand-over of the lock takes
#[derive(Parser)]
struct Settings {
    /// How many objects each replica caches
    #[arg(long, default_value_t = 20_000)]
    objects: usize,

    /// How many times each case is measured
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
}

fn main() -> anyhow::Result<ExitCode> {
    if let Some(standby) = subject::Standby::of_this_process() {
        return Ok(subject::main(standby));
    }
    let Settings { objects, rounds } = Settings::parse();
    tokio::runtime::Runtime::new()?.block_on(handover::measure(objects, rounds))?;
    Ok(ExitCode::SUCCESS)
}
