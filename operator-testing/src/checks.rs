//! The checks that `settle` makes, both on a cluster and in a harness, and their error messages.

use operator_core::inspection::Findings;

use crate::error::{Error, Result};

/// `settle` fails once an init hook has failed this many times. The backoffs in between add up to about six seconds.
const MOST_INIT_FAILURES: u32 = 7;

/// A message lists at most this many writes.
const MOST_LISTED: usize = 10;

pub(crate) fn no_loop(findings: &Findings) -> Result {
    let remedy = "Look for two hooks that undo each other's writes or keep waking each other, or a `rerun_after` with no delay";
    findings
        .looping
        .as_ref()
        .map_or(Ok(()), |looping| Err(Error(format!("the operator loops: {looping}. {remedy}"))))
}

pub(crate) fn second_pass(findings: &Findings) -> Result {
    if findings.rewrites.is_empty() {
        return Ok(());
    }
    Err(Error(format!(
        "a second pass wrote, though nothing had changed:{}\n{WHY_IT_WRITES}, or on something that it did not read \
         through a cache. If it is meant to write on every run, set `second_pass(false)`",
        listed(&findings.rewrites)
    )))
}

pub(crate) fn restart(writes: &[String]) -> Result {
    if writes.is_empty() {
        return Ok(());
    }
    Err(Error(format!(
        "a restart wrote, though nothing had changed:{}\n{WHY_IT_WRITES}, or on what only the last process knew. \
         If it is meant to, set `second_pass(false)`",
        listed(writes)
    )))
}

const WHY_IT_WRITES: &str = "Check that no value that the hook writes depends on the \
    time, on chance, on the order of a `HashMap`";

pub(crate) fn init_recovers(failures: u32) -> Result {
    match failures {
        ..MOST_INIT_FAILURES => Ok(()),
        _ => Err(Error(format!(
            "the operator does not settle: an init hook has failed {failures} times in a row"
        ))),
    }
}

pub(crate) fn keeps_failing(failures: u32) -> Error {
    Error(format!("the operator does not settle: a key has failed {failures} times in a row"))
}

fn listed(writes: &[String]) -> String {
    let mut text: String = writes.iter().take(MOST_LISTED).map(|write| format!("\n- {write}")).collect();
    if writes.len() > MOST_LISTED {
        text += &format!("\n- and {} more", writes.len() - MOST_LISTED);
    }
    text
}
