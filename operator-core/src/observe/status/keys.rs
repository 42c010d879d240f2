//! `/keys.json`, which finds keys, and `/runs.json`, which tells the story of one.

use std::{collections::BTreeSet, time::Instant};

use serde_json::{Value, json};

use super::{merged, run_json, subject_json, time_of};
use crate::{
    observe::{Scene, server::Question},
    queue::{
        Task,
        lane::Position,
        triggers::{Keys, Trigger},
    },
    telemetry::trace::{Subject, Verdict, cut_error},
    vocabulary::key::ObjectKey,
};

const MOST_FOUND: usize = 20;

/// The keys whose `namespace/name` has `text` in it. Those that are just that come first.
pub(super) fn search(scene: &Scene, text: &str) -> Value {
    let (text, mut found, mut total) = (text.trim(), Vec::new(), 0);
    for worker in scene.activity.active_workers() {
        for (queue, (_, plan)) in worker.lanes.iter().enumerate() {
            let keys = plan.trigger.stores().flat_map(|id| plan.trigger.keys_in(&scene.caches, id));
            let mut best = BTreeSet::new();
            for key in keys.filter(|key| key.as_str().contains(text)) {
                total += usize::from(best.insert((key.as_str() != text && key.name() != text, key)));
                if best.len() > MOST_FOUND {
                    best.pop_last();
                }
            }
            found.extend(best.into_iter().map(|(is_partial, key)| {
                let title = worker.title(plan, &key);
                (
                    is_partial,
                    subject_json(
                        &Subject { controller: worker.blueprint.name, queue: Some(queue), key },
                        &title,
                    ),
                )
            }));
        }
    }
    found.sort_by_key(|(is_partial, _)| *is_partial);
    json!({"keys": Vec::from_iter(found.into_iter().take(MOST_FOUND).map(|(_, key)| key)), "hasMore": total > MOST_FOUND})
}

pub(super) fn subject_in(question: &Question, scene: &Scene) -> Result<Subject, String> {
    let [controller, queue, namespace, name] =
        ["controller", "queue", "namespace", "name"].map(|name| question.parameters(name).next());
    let wrong = |parameter: &str| {
        format!(
            "`{parameter}` is missing or wrong. Pass `controller`, `queue`, `namespace` and `name` as /keys.json gives them, and leave out what is null"
        )
    };
    let blueprint = scene
        .blueprints
        .iter()
        .find(|blueprint| Some(blueprint.name) == controller.as_deref())
        .ok_or_else(|| wrong("controller"))?;
    let number = |queue: String| {
        queue.parse().ok().filter(|queue| *queue < blueprint.lanes.len()).ok_or_else(|| wrong("queue"))
    };
    let queue = queue.map(number).transpose()?;
    Ok(Subject {
        controller: blueprint.name,
        queue,
        key: ObjectKey::new(namespace.as_deref(), &name.ok_or_else(|| wrong("name"))?),
    })
}

/// Its runs, newest first. Where it stands and what would wake it are known even once its runs are forgotten.
pub(super) fn story_of(scene: &Scene, subject: &Subject) -> Value {
    let running = scene.telemetry.running().into_iter().filter(|trace| trace.subject == *subject);
    let mut runs =
        Vec::from_iter(running.map(|trace| run_json(&trace.record(Instant::now(), Verdict::Running))));
    let past = scene.telemetry.history.as_ref().map(|history| history.lock().of(subject));
    runs.extend(past.iter().flatten().map(|run| run_json(run)));

    let standing = scene.activity.active_workers().into_iter().find_map(|worker| {
        let (lane, plan) = worker.lanes.get(subject.queue?).filter(|_| worker.blueprint.name == subject.controller)?;
        let task = Task { lane: *lane, key: subject.key.clone() };
        let (position, error, reads) = worker.author.term.schedule(|scheduler| {
            let reads = Vec::from_iter(scheduler.dependencies().of(&task).cloned());
            Some((scheduler.queue(*lane)?.position_of(&task.key), scheduler.error_of(&task).map(cut_error), reads))
        })?;
        let reads = reads.iter().map(|read| {
            let kind = scene.caches.is_declared(read.store).then(|| &*scene.caches.store(read.store).kind.kind);
            format!("{} {}", kind.unwrap_or("(opened at run time)"), read.scope)
        });
        let about = json!({"title": worker.title(plan, &task.key), "error": error, "wokenBy": BTreeSet::from_iter(reads)});
        Some(merged([about, position_json(position), caveat(scene, &plan.trigger, &task.key, position)]))
    });
    let standing = standing.unwrap_or_else(|| match runs.is_empty() {
        true => json!({"note": "this replica has no such queue at work. Check `queue`, and ask the leader"}),
        false => json!({}),
    });
    merged([json!({"now": time_of(Instant::now()), "runs": runs}), standing])
}

/// Why a key that looks well may not be: it is not there, or its object does not decode.
fn caveat(scene: &Scene, trigger: &Trigger, key: &ObjectKey, position: (Position, u32)) -> Value {
    let is_in = |id| trigger.has_key(&scene.caches, id, key);
    let is_there = match trigger.keys {
        Keys::Groups { .. } => trigger.stores().any(is_in),
        _ => {
            let entry = scene.caches.store(trigger.store).read(|store| store.get(key).cloned());
            if let Some(error) = entry.as_ref().and_then(|entry| entry.error.as_ref()) {
                return json!({"note": error.about(key).to_string()});
            }
            entry.is_some()
        }
    };
    match position {
        (Position::AtRest, 0) if !is_there => {
            json!({"state": "absent", "note": "the cache has no such key. It is gone, or its namespace or name is wrong"})
        }
        _ => json!({}),
    }
}

pub(super) fn position_json((position, failures): (Position, u32)) -> Value {
    let (state, next) = match position {
        Position::AtRest => ("at rest", None),
        Position::WaitsUntil(due) => ("waiting", Some(time_of(due))),
        Position::Due => ("due", None),
        Position::Running => ("running", None),
    };
    json!({"state": state, "nextRun": next, "failures": failures})
}
