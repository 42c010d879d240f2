//! `/keys.json`, which searches for keys, and `/runs.json`, which shows the state and the runs of one key.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{merged, run_json, subject_json, time_of};
use crate::{
    cache::StoreId,
    env::Env,
    observe::{ProcessView, server::PageRequest},
    queue::{Dependency, HookQueue, KeyState, Keys, QueueKey, ReadScope, Trigger},
    telemetry::{RunResult, Subject, trace::cut_error},
    term::{MemberTable, Term},
    types::ObjectKey,
};

const MAX_FOUND: usize = 20;

/// Returns the keys whose `namespace/name` contains `text`. Exact matches come first.
pub(super) fn search(view: &ProcessView, text: &str) -> Value {
    let (text, mut found, mut total) = (text.trim(), Vec::new(), 0);
    for driver in view.health.active_drivers() {
        for (queue, (_, plan)) in driver.queues.iter().enumerate() {
            let keys = driver.term().keys_of(&plan.trigger).into_iter();
            let mut best = BTreeSet::new();
            for key in keys.filter(|key| key.as_str().contains(text)) {
                total += usize::from(best.insert((key.as_str() != text && key.name() != text, key)));
                if best.len() > MAX_FOUND {
                    best.pop_last();
                }
            }
            found.extend(best.into_iter().map(|(is_partial, key)| {
                let title = driver.title(plan, &key);
                (is_partial, subject_json(&driver.subject(Some(queue), key), &title))
            }));
        }
    }
    found.sort_by_key(|(is_partial, _)| *is_partial);
    json!({"keys": Vec::from_iter(found.into_iter().take(MAX_FOUND).map(|(_, key)| key)), "hasMore": total > MAX_FOUND})
}

pub(super) fn subject_in(request: &PageRequest, view: &ProcessView) -> Result<Subject, String> {
    let [controller, queue, namespace, name] =
        ["controller", "queue", "namespace", "name"].map(|name| request.parameters(name).next());
    let wrong = |parameter: &str| {
        format!(
            "`{parameter}` is missing or wrong. Pass `controller`, `queue`, `namespace` and `name` as /keys.json gives them, and leave out what is null"
        )
    };
    let spec = view
        .specs
        .iter()
        .find(|spec| Some(spec.name) == controller.as_deref())
        .ok_or_else(|| wrong("controller"))?;
    let spec = spec.in_each_member.as_ref().unwrap_or(spec);
    let number = |queue: String| {
        queue.parse().ok().filter(|queue| *queue < spec.queues.len()).ok_or_else(|| wrong("queue"))
    };
    let queue = queue.map(number).transpose()?;
    Ok(Subject {
        controller: spec.name,
        member: request.parameters("cluster").next().map(Into::into),
        queue,
        key: ObjectKey::new(namespace.as_deref(), &name.ok_or_else(|| wrong("name"))?),
    })
}

/// Returns a key's runs, newest first, with its queue state and its dependencies. The state and the dependencies are
/// available even after the runs have left the history.
pub(super) fn runs_of(view: &ProcessView, subject: &Subject) -> Value {
    let env = &view.env;
    let running = view.telemetry.running().into_iter().filter(|trace| trace.subject == *subject);
    let mut runs =
        Vec::from_iter(running.map(|trace| run_json(env, &trace.record(env.now(), RunResult::Running))));
    let past = view.telemetry.history.as_ref().map(|history| history.lock().of(subject));
    runs.extend(past.iter().flatten().map(|run| run_json(env, run)));

    let state = view.health.active_drivers().into_iter().find_map(|driver| {
        let (queue, plan) = driver.queues.get(subject.queue?).filter(|_| driver.spec.name == subject.controller && driver.term().role().shard().has(&subject.key) && driver.term().member_name() == subject.member)?;
        let queue_key = QueueKey { queue: *queue, key: subject.key.clone() };
        let (position, [error, wait], reads) = driver.term().queues().schedule(|scheduler| {
            let reads = Vec::from_iter(scheduler.dependencies().of(&queue_key).cloned());
            let HookQueue { keys, errors, waits, .. } = scheduler.queue(*queue)?;
            let texts = [errors, waits].map(|texts| texts.get(&queue_key.key).map(|text| cut_error(text)));
            Some((keys.state_of(&queue_key.key), texts, reads))
        })?;
        let reads = reads.iter().map(|read| describe(driver.term(), read));
        let about = json!({"title": driver.title(plan, &queue_key.key), "error": error, "wokenBy": BTreeSet::from_iter(reads)});
        let wait = wait.map_or_else(|| json!({}), |wait| json!({"note": wait}));
        Some(merged([about, position_json(env, position), wait, caveat(driver.term(), &plan.trigger, &queue_key.key, position)]))
    });
    let state = state.unwrap_or_else(|| match runs.is_empty() {
        true => json!({"note": "this replica has no such queue at work. Check `queue`, and ask the leader, or the replica that holds the key's shard"}),
        false => json!({}),
    });
    merged([json!({"now": time_of(env, env.now()), "runs": runs}), state])
}

fn describe(term: &Term, Dependency { store, scope }: &Dependency) -> String {
    if *store == StoreId::MEMBERS {
        return if let ReadScope::Name(name) = scope {
            format!("the member cluster {name}")
        } else {
            "the member clusters".into()
        };
    }
    let ((store, number), listed) = (store.split(), term.members().and_then(MemberTable::listed));
    let mut remote =
        listed.iter().flat_map(|listed| listed.by_name.values()).filter_map(|listed| listed.term.as_deref());
    let remote =
        remote.find(|remote| remote.member_cluster().is_some_and(|cluster| cluster.number == number));
    let caches = if number == 0 { Some(term.caches()) } else { remote.map(Term::caches) };
    let kind =
        caches.filter(|caches| caches.is_declared(store)).map(|caches| &*caches.store(store).kind.kind);
    let place =
        String::from_iter(remote.and_then(Term::member_name).map(|name| format!(" in the cluster {name}")));
    format!("{} {scope}{place}", kind.unwrap_or("(opened at run time)"))
}

/// Returns a note if the key is not in the cache, or its object does not decode. Such a key would otherwise look
/// healthy.
fn caveat(term: &Term, trigger: &Trigger, key: &ObjectKey, position: (KeyState, u32)) -> Value {
    let store = term.caches().store(trigger.store);
    let is_there = match trigger.keys {
        Keys::Groups { grouping, .. } => {
            term.is_permanent_group(trigger, key)
                || store.read(|store| store.members(grouping, key).next().is_some())
        }
        _ => {
            let entry = store.read(|store| store.get(key));
            if let Some(error) = entry.as_ref().and_then(|entry| entry.error.as_ref()) {
                return json!({"note": error.about(key).to_string()});
            }
            entry.is_some()
        }
    };
    match position {
        (KeyState::AtRest, 0) if !is_there => {
            json!({"state": "absent", "note": "the cache has no such key. It is gone, or its namespace or name is wrong"})
        }
        _ => json!({}),
    }
}

pub(super) fn position_json(env: &Env, (position, failures): (KeyState, u32)) -> Value {
    let (state, next) = match position {
        KeyState::AtRest => ("at rest", None),
        KeyState::WaitsUntil(due) => ("waiting", Some(time_of(env, due))),
        KeyState::Due => ("due", None),
        KeyState::Running => ("running", None),
    };
    json!({"state": state, "nextRun": next, "failures": failures})
}
