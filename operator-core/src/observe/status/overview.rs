//! `/status.json`. Its size does not grow with the number of objects.

use std::{sync::atomic::Ordering, time::Instant};

use serde_json::{Value, json};

use super::{keys::position_json, merged, run_json, subject_json, time_of};
use crate::{
    cache::feed::{Feed, Origin, Presence},
    controller::blueprint::LaneHooks,
    observe::{Scene, caches::CacheFigures, obstacles},
    runtime::worker::{Phase, Worker},
    telemetry::trace::{Subject, Verdict, cut_error},
};

const MOST_PROBLEMS: usize = 30;
const MOST_CACHES: usize = 100;
/// Of each queue.
const MOST_FAILING: usize = 25;
const MOST_RUNS: usize = 20;

pub(super) fn of(scene: &Scene) -> Value {
    let Scene { activity, outline, caches, telemetry, .. } = scene;
    let (stage, since) = activity.stage();
    let lock = activity.standing.get().map(
        |standing| json!({"name": standing.lock, "identity": standing.identity, "holder": standing.holder()}),
    );
    let problems = scene
        .stuck_hooks()
        .into_iter()
        .chain(scene.missing_rights().unwrap_or_default())
        .chain(obstacles::of(activity));
    let mut feeds =
        Vec::from_iter(caches.held_feeds().into_iter().filter(|feed| feed.origin != Origin::Internal));
    feeds.sort_by_cached_key(|feed| (feed.origin != Origin::Declared, feed.to_string()));
    let (queues, failing): (Vec<_>, Vec<_>) =
        activity.active_workers().iter().flat_map(|worker| queues_of(worker)).unzip();
    let running = telemetry
        .running()
        .into_iter()
        .take(MOST_RUNS)
        .map(|trace| run_json(&trace.record(Instant::now(), Verdict::Running)));
    let recent = telemetry
        .history
        .as_ref()
        .map(|history| Vec::from_iter(history.lock().eventful().take(MOST_RUNS).cloned()));
    json!({
        "now": time_of(Instant::now()),
        "operator": outline,
        "phase": stage.name(),
        "phaseSince": since.map(time_of),
        "terms": activity.terms.load(Ordering::Relaxed),
        "lock": lock,
        "problems": Vec::from_iter(problems.take(MOST_PROBLEMS).map(|problem| cut_error(&problem))),
        "caches": Vec::from_iter(feeds.iter().take(MOST_CACHES).map(|feed| cache_json(feed))),
        "moreCaches": feeds.len().saturating_sub(MOST_CACHES),
        "queues": queues,
        "failing": failing.concat(),
        "running": Vec::from_iter(running),
        "recent": Vec::from_iter(recent.iter().flatten().map(|run| run_json(run))),
    })
}

fn cache_json(feed: &Feed) -> Value {
    let is_failing = feed.state.borrow().trouble.is_some();
    let state = match feed.presence() {
        _ if is_failing => "failing",
        Presence::Unknown => "listing",
        Presence::Absent => "absent",
        Presence::Denied => "failing",
        Presence::Present(_) => "watching",
    };
    merged([json!({"name": feed.to_string(), "state": state}), json!(CacheFigures::of(feed))])
}

/// Each queue, and its first failing keys.
fn queues_of(worker: &Worker) -> Vec<(Value, Vec<Value>)> {
    let (controller, term) = (worker.blueprint.name, &worker.author.term);
    let state = match *worker.phase.lock() {
        Phase::Changing => "starting",
        Phase::WaitingForKinds => "waiting for a kind",
        Phase::Serving => "serving",
    };
    let queues = worker.lanes.iter().enumerate().filter_map(|(queue, (lane, plan))| {
        let (load, failing, first) = term.schedule(|scheduler| {
            let keys = scheduler.queue(*lane)?;
            let first = scheduler.errors_in(*lane).take(MOST_FAILING).map(|(key, error)| (key.clone(), cut_error(error), keys.position_of(key)));
            Some((keys.load(), scheduler.errors_in(*lane).count(), Vec::from_iter(first)))
        })?;
        let first = first.into_iter().map(|(key, error, position)| {
            let title = worker.title(plan, &key);
            let key = subject_json(&Subject { controller, queue: Some(queue), key }, &title);
            merged([json!({"key": key, "error": error}), position_json(position)])
        });
        let figures = json!({
            "controller": controller, "queue": queue, "state": state, "kind": *term.caches.store(plan.trigger.store).kind.kind,
            "isGroups": matches!(plan.hooks, LaneHooks::Groups(_)), "concurrency": plan.pacing.concurrency,
            "running": load.running, "due": load.due, "waiting": load.waiting, "failing": failing,
        });
        Some((figures, first.collect()))
    });
    queues.collect()
}
