//! Progress reports of a subcommand that can take long. They go to standard error, so that its result can be piped.

use std::{
    io::Write,
    time::{Duration, Instant},
};

use crate::env::Env;

const INTERVAL: Duration = Duration::from_secs(2);

pub(super) struct ProgressLine<'a> {
    env: &'a Env,
    last_shown: Instant,
}

impl<'a> ProgressLine<'a> {
    pub(super) fn new(env: &'a Env) -> Self {
        Self { env, last_shown: env.now() }
    }

    /// Prints the line, unless the last one is recent.
    pub(super) fn show(&mut self, line: impl FnOnce() -> String) {
        if self.env.now() - self.last_shown >= INTERVAL {
            self.last_shown = self.env.now();
            let _ = writeln!(std::io::stderr(), "{}", line());
        }
    }
}
