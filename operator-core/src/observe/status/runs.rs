//! The runs that the page shows, for a key or for an object.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{merged, object_json, seconds, subject_json, time_of};
use crate::{
    env::Env,
    observe::ProcessView,
    telemetry::{ObjectName, RunRecord, RunResult, Subject, TraceLine, TraceLines},
    types::Cause,
};

const MAX_RUNS: usize = 20;

/// The runs of `subjects`, and the other runs that `object` has woken, that have written it, or that have read it and
/// failed. Newest first.
pub(super) fn concerning(
    view: &ProcessView,
    subjects: &[Subject],
    object: Option<&ObjectName>,
) -> Vec<Arc<RunRecord>> {
    let is_wanted = |run: &RunRecord| {
        subjects.contains(&run.subject)
            || object.is_some_and(|object| {
                let may_name_it = |line: &&TraceLine| line.key.as_ref() == Some(&object.key);
                let read =
                    run.steps.read.lines.iter().filter(|_| matches!(run.verdict, RunResult::Failed(_)));
                run.steps
                    .wrote
                    .lines
                    .iter()
                    .chain(read)
                    .filter(may_name_it)
                    .any(|line| object_of(run, line).as_ref() == Some(object))
                    || waker_of(run).as_ref() == Some(object)
            })
    };
    let running = view.telemetry.running().into_iter().map(|trace| Arc::new(trace.snapshot(view.env.now())));
    let mut runs = Vec::from_iter(running.filter(|run| is_wanted(run)));
    if let Some(history) = &view.telemetry.history {
        // The runs wait for this lock, so it is held only to compare hashes and to copy pointers.
        let recorded = match (object, subjects) {
            (None, [subject]) => history.lock().of(subject),
            _ => history.lock().all().cloned().collect(),
        };
        runs.extend(recorded.into_iter().filter(|run| is_wanted(run)));
    }
    runs.sort_by_key(|run| std::cmp::Reverse(run.number));
    runs.dedup_by_key(|run| run.number);
    runs.truncate(MAX_RUNS);
    runs
}

fn object_of(run: &RunRecord, TraceLine { kind, key, member, .. }: &TraceLine) -> Option<ObjectName> {
    Some(ObjectName {
        kind: kind.clone()?,
        key: key.clone()?,
        member: member.clone().or_else(|| run.subject.member.clone()),
    })
}

fn waker_of(run: &RunRecord) -> Option<ObjectName> {
    let Some(Cause::Change(changed)) = &run.cause else { return None };
    let member = changed.member.clone().or_else(|| run.subject.member.clone());
    Some(ObjectName { kind: changed.kind.clone(), key: changed.key.clone(), member })
}

pub(super) fn run_json(env: &Env, run: &RunRecord) -> Value {
    let RunRecord { number, subject, title, attempt, began, took, steps, verdict, .. } = run;
    let details = |line: &TraceLine| json!({"object": object_of(run, line).as_ref().map(object_json), "found": line.found, "fields": line.fields});
    let listed = |TraceLines { lines, more }: &TraceLines| {
        let (texts, details): (Vec<_>, Vec<_>) =
            lines.iter().map(|line| (line.to_string(), details(line))).unzip();
        json!({"lines": texts, "details": details, "more": more})
    };
    let about = json!({
        "key": subject_json(subject, title), "id": number, "cause": run.cause_text(), "attempt": attempt,
        "causeObject": waker_of(run).as_ref().map(object_json), "began": time_of(env, *began), "seconds": seconds(*took),
        "read": listed(&steps.read), "wrote": listed(&steps.wrote), "skipped": listed(&steps.skipped), "other": listed(&steps.other),
    });
    merged([about, json!(verdict)])
}
