//! `/status.json`. Its size does not grow with the number of objects.

use std::{collections::BTreeSet, sync::atomic::Ordering, time::Instant};

use serde_json::{Value, json};

use super::{
    attention, keys::position_json, merged, object_json, objects::AllStores, runs::run_json, subject_json,
    time_of,
};
use crate::{
    cache::{Informer, NamespaceStanding, Origin, Presence},
    controller::QueueHooks,
    observe::{ProcessView, caches::CacheFigures, members::MemberState, problems},
    queue::HookQueue,
    runtime::{ControllerDriver, ControllerPhase},
    telemetry::{ObjectName, trace::cut_error},
    term::restarts::paced_kind,
};

const MAX_PROBLEMS: usize = 30;
const MAX_CACHES: usize = 100;
const MAX_MEMBERS: usize = 500;
/// The most failing keys that are listed per queue.
const MAX_FAILING: usize = 25;
const MAX_RUNS: usize = 20;

pub(super) fn of(view: &ProcessView) -> Value {
    let ProcessView { env, health, summary, caches, telemetry, .. } = view;
    let (stage, since) = health.stage();
    let lock = health.election.get().map(|election| {
        let loss = election.last_loss.lock().clone().map(|(at, why)| json!({"at": time_of(env, at), "reason": cut_error(&why)}));
        json!({"name": election.lock, "identity": election.identity, "holder": election.holder(), "lastLoss": loss})
    });
    let problems = view
        .stuck_hooks()
        .into_iter()
        .chain(view.missing_rights().unwrap_or_default())
        .chain(problems::of(view));
    let mut informers = Vec::from_iter(
        caches.held_informers().into_iter().filter(|informer| informer.origin != Origin::Internal),
    );
    informers.sort_by_cached_key(|informer| (informer.origin != Origin::Declared, informer.to_string()));
    let (queues, failing): (Vec<_>, Vec<_>) =
        over_all_shards(health.active_drivers().iter().flat_map(|driver| queues_of(driver)))
            .into_iter()
            .unzip();
    let shards = Some(health.shards.borrow().clone()).filter(|shards| shards.wanted > 0);
    let shards = shards.map(|shards| {
        let holders = Vec::from_iter(
            shards.holders.iter().map(|(replica, held)| json!({"replica": replica, "shards": held})),
        );
        json!({"count": shards.count, "held": shards.held, "lease": shards.member, "holders": holders})
    });
    let (attention, awaiting_turn) = attention::counts(view);
    let stores = AllStores::of(view);
    let rollout = view.restart_limit.as_ref().map(|limit| {
        let named = limit.known_claims().into_iter().filter_map(|claim| {
            Some(ObjectName { kind: paced_kind(&claim.kind)?, key: claim.key(), member: None })
        });
        let summary = |name| stores.find(&name).map_or_else(|| json!({"object": object_json(&name)}), |found| found.summary());
        json!({"limit": limit.limit, "restarting": Vec::from_iter(named.take(MAX_FAILING).map(summary)), "waiting": awaiting_turn})
    });
    let kinds = stores.0.iter().map(|placed| &placed.store.kind).filter(|kind| kind.namespaced);
    let kinds = BTreeSet::from_iter(kinds.map(|kind| &*kind.kind));
    let namespaces = caches.selected_namespaces().map(|selected| {
        let [served, retired] = [NamespaceStanding::Served, NamespaceStanding::Retired]
            .map(|standing| selected.with_standing(standing).len());
        json!({"selector": selected.selector.to_string(), "served": served, "retired": retired})
    });
    let mut members = view.members();
    members.sort_by_key(|member| member.state == MemberState::Ready);
    let more_members = members.drain(members.len().min(MAX_MEMBERS)..).len();
    let running =
        telemetry.running().into_iter().take(MAX_RUNS).map(|trace| run_json(env, &trace.snapshot(env.now())));
    let recent = telemetry
        .history
        .as_ref()
        .map(|history| Vec::from_iter(history.lock().eventful().take(MAX_RUNS).cloned()));
    json!({
        "now": time_of(env, env.now()),
        "operator": summary,
        "phase": stage.name(),
        "phaseSince": since.map(|since| time_of(env, since)),
        "terms": health.terms.load(Ordering::Relaxed),
        "lock": lock,
        "attention": attention,
        "rollout": rollout,
        "namespacedKinds": Vec::from_iter(kinds.into_iter().take(MAX_CACHES)),
        "shards": shards,
        "namespaces": namespaces,
        "members": members,
        "moreMembers": more_members,
        "problems": Vec::from_iter(problems.take(MAX_PROBLEMS).map(|problem| cut_error(&problem))),
        "caches": Vec::from_iter(informers.iter().take(MAX_CACHES).map(|informer| cache_json(informer, env.now()))),
        "moreCaches": informers.len().saturating_sub(MAX_CACHES),
        "queues": queues,
        "failing": failing.concat(),
        "running": Vec::from_iter(running),
        "recent": Vec::from_iter(recent.iter().flatten().map(|run| run_json(env, run))),
    })
}

fn cache_json(informer: &Informer, now: Instant) -> Value {
    let is_failing = informer.state.borrow().last_error.is_some();
    let state = match informer.presence() {
        _ if is_failing => "failing",
        Presence::Unknown => "listing",
        Presence::Absent => "absent",
        Presence::Denied => "failing",
        Presence::Present(_) => "watching",
    };
    merged([json!({"name": informer.to_string(), "state": state}), json!(CacheFigures::of(informer, now))])
}

/// Adds up the queues that one hook has in several shards or member clusters.
fn over_all_shards(queues: impl Iterator<Item = (Value, Vec<Value>)>) -> Vec<(Value, Vec<Value>)> {
    let mut sums = Vec::<(Value, Vec<Value>)>::new();
    for (figures, failing) in queues {
        let is_same = |sum: &Value| ["controller", "queue"].iter().all(|name| sum[name] == figures[name]);
        let Some((sum, all_failing)) = sums.iter_mut().find(|(sum, _)| is_same(sum)) else {
            sums.push((figures, failing));
            continue;
        };
        for name in ["running", "due", "waiting", "failing"] {
            sum[name] =
                json!([&sum[name], &figures[name]].into_iter().filter_map(Value::as_u64).sum::<u64>());
        }
        if figures["state"] != "serving" {
            sum["state"] = figures["state"].clone();
        }
        all_failing.extend(failing.into_iter().take(MAX_FAILING - all_failing.len()));
    }
    sums
}

/// Returns the statistics of each of the controller's queues, with the queue's first failing keys.
fn queues_of(driver: &ControllerDriver) -> Vec<(Value, Vec<Value>)> {
    let (controller, term, env) = (driver.spec.name, driver.term(), driver.term().env());
    let state = match *driver.phase.lock() {
        ControllerPhase::Changing => "starting",
        ControllerPhase::WaitingForKinds => "waiting for a kind",
        ControllerPhase::Serving => "serving",
    };
    let queues = driver.queues.iter().enumerate().filter_map(|(queue, (id, plan))| {
        let (load, failing, first) = term.queues().schedule(|scheduler| {
            let HookQueue { keys, errors, .. } = scheduler.queue(*id)?;
            let first = errors.iter().take(MAX_FAILING).map(|(key, error)| (key.clone(), cut_error(error), keys.state_of(key)));
            Some((keys.load(), errors.len(), Vec::from_iter(first)))
        })?;
        let first = first.into_iter().map(|(key, error, position)| {
            let title = driver.title(plan, &key);
            let key = subject_json(&driver.subject(Some(queue), key), &title);
            merged([json!({"key": key, "error": error}), position_json(env, position)])
        });
        let figures = json!({
            "controller": controller, "queue": queue, "state": state, "kind": *term.caches().store(plan.trigger.store).kind.kind,
            "isGroups": matches!(plan.hooks, QueueHooks::Groups(_)), "concurrency": plan.settings.concurrency,
            "running": load.running, "due": load.due, "waiting": load.waiting, "failing": failing,
        });
        Some((figures, first.collect()))
    });
    queues.collect()
}
