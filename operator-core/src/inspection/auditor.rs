//! The two checks that every test gets automatically: no key runs in a loop, and a second pass writes nothing.

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{
    telemetry::{RunEvent, RunObserver},
    types::{Cause, HashMap, HashSet},
};

/// A key loops if it runs this often while no other key runs for the first time.
const MAX_RUNS: u32 = 100;

/// Watches runs for loops and for writes in a second pass. It records nothing until the first [`reset`](Self::reset).
#[derive(Default)]
pub struct Auditor(Mutex<Option<Audit>>);

/// What an [`Auditor`] has found since it was reset.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Findings {
    /// Says which key loops, and why it last ran.
    pub looping: Option<String>,
    /// What the second pass wrote.
    pub rewrites: Vec<String>,
}

#[derive(Default)]
struct Audit {
    /// For each key, the number of distinct keys that had run when its count began, and its runs since then.
    counts: HashMap<String, (usize, u32)>,
    /// The runs of the second pass.
    repeats: HashSet<u64>,
    /// The key of each run that a timer started.
    timed: HashMap<u64, String>,
    findings: Findings,
}

impl Auditor {
    /// Forgets the runs so far.
    pub fn reset(&self) {
        *self.0.lock() = Some(Audit::default());
    }

    /// Returns the findings since the last reset.
    pub fn findings(&self) -> Findings {
        self.0.lock().as_ref().map(|audit| audit.findings.clone()).unwrap_or_default()
    }
}

impl RunObserver for Auditor {
    fn observe(&self, run: u64, step: RunEvent) {
        let Some(audit) = &mut *self.0.lock() else { return };
        match step {
            RunEvent::Began { controller, title, cause: Some(cause) } => {
                let key = format!("the controller `{controller}` ran {MAX_RUNS} times for {title}");
                match cause {
                    Cause::SecondPass => drop(audit.repeats.insert(run)),
                    Cause::Retry => {}
                    Cause::Timer => drop(audit.timed.insert(run, key)),
                    cause => audit.count(key, &cause),
                }
            }
            RunEvent::Wrote { line, fields, .. } if audit.repeats.contains(&run) => audit
                .findings
                .rewrites
                .push(if fields.is_empty() { line } else { format!("{line}, for {fields}") }),
            // A timer is a loop only if it has no delay.
            RunEvent::Ended { next } => {
                if let Some(key) =
                    audit.timed.remove(&run).filter(|_| next.is_some_and(|next| next.is_zero()))
                {
                    audit.count(key, &Cause::Timer);
                }
            }
            _ => {}
        }
    }
}

impl Audit {
    fn count(&mut self, key: String, cause: &Cause) {
        let keys = self.counts.len();
        let (keys_then, runs) = self.counts.entry(key.clone()).or_default();
        (*keys_then, *runs) = (keys, if *keys_then == keys { runs.saturating_add(1) } else { 1 });
        if *runs >= MAX_RUNS {
            self.findings.looping.get_or_insert_with(|| format!("{key}. The last cause: {cause}"));
        }
    }
}
