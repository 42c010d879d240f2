//! Prints the progress of a long sweep or simulation. It writes directly to standard error, because the test runner
//! would capture `eprintln!`.

use std::{
    io::Write,
    time::{Duration, Instant},
};

/// A line is shown at most this often, so a short sweep shows none.
const PERIOD: Duration = Duration::from_secs(10);

pub(crate) struct Progress {
    name: String,
    total: usize,
    began: Instant,
    shown_at: Instant,
}

impl Progress {
    pub(crate) fn new(name: &str, total: usize) -> Self {
        Self { name: name.into(), total, began: Instant::now(), shown_at: Instant::now() }
    }

    pub(crate) fn reached(&mut self, done: usize) {
        if self.shown_at.elapsed() >= PERIOD && done < self.total {
            self.shown_at = Instant::now();
            self.say(&line(done, self.total, self.began.elapsed()));
        }
    }

    pub(crate) fn say(&self, news: &str) {
        let _ = writeln!(std::io::stderr(), "{}: {news}", self.name);
    }
}

fn line(done: usize, total: usize, elapsed: Duration) -> String {
    let left = elapsed.mul_f64((total - done) as f64 / done.max(1) as f64);
    format!("{done} of {total} cases, about {} s left", left.as_secs())
}
