//! `/object.json`, which says in one sentence why an object is as it is, and then lists the evidence.

use serde_json::{Value, json};

use super::{
    keys::{self, KeyStanding, RelatedKey},
    object_json,
    objects::{AllStores, CachedObject, explained},
    runs::{self, run_json},
    time_of,
};
use crate::{
    cache::is_about_readiness,
    observe::ProcessView,
    queue::{KeyState, hook_queue::paused_note},
    readiness::Readiness,
    telemetry::{
        ObjectName,
        incidents::{Deletion, Fight},
    },
    types::marks,
};

const MAX_CONDITIONS: usize = 100;

/// A word for how an object stands, and the rest of a sentence that begins with the object's name.
type Finding = (&'static str, String);

/// What this replica knows about one object.
struct Evidence<'a> {
    view: &'a ProcessView,
    name: &'a ObjectName,
    stores: &'a AllStores,
    cached: Option<CachedObject>,
    keys: Vec<RelatedKey>,
    owner: Option<ObjectName>,
    owners_keys: Vec<RelatedKey>,
    children: Vec<CachedObject>,
    fight: Option<Fight>,
    deletion: Option<Deletion>,
}

pub(super) fn about(view: &ProcessView, name: &ObjectName) -> Value {
    let (env, stores) = (&view.env, &AllStores::of(view));
    let cached = stores.find(name);
    let owner = cached.as_ref().and_then(|cached| stores.owner_of(cached));
    let keys = keys::related_to(view, name);
    let read = keys.iter().filter_map(|key| key.standing.as_ref()).flat_map(KeyStanding::named_reads);
    let (children, has_more_children) =
        cached.as_ref().map(|cached| stores.children_of(cached, read)).unwrap_or_default();
    let (fight, deletion) = view.telemetry.history.as_ref().map_or((None, None), |history| {
        let incidents = &history.lock().incidents;
        let fight = incidents
            .fights(env.now())
            .find(|fight| fight.object == *name || fight.owner.as_ref() == Some(name));
        (fight.cloned(), incidents.deletions().find(|deletion| deletion.object == *name).cloned())
    });
    let mut owners_keys = owner.as_ref().map(|owner| keys::related_to(view, owner)).unwrap_or_default();
    owners_keys.retain(|key| !key.is_membership);
    let evidence =
        Evidence { view, name, stores, cached, keys, owner, owners_keys, children, fight, deletion };

    let ((state, predicate), Evidence { cached, keys, owner, children, deletion, .. }) =
        (evidence.finding(), &evidence);
    let subjects = Vec::from_iter(keys.iter().map(|key| key.subject.clone()));
    let mut conditions = cached.as_ref().map(|cached| cached.entry.record.conditions()).unwrap_or_default();
    conditions.truncate(MAX_CONDITIONS);
    let summary_of = |name: &ObjectName| {
        let is_watched = stores.0.iter().any(|it| it.member == name.member && name.is_of(&it.store.kind));
        let missing = || json!({"object": object_json(name), "state": is_watched.then_some("absent")});
        stores.find(name).map_or_else(missing, |found| found.summary())
    };
    json!({
        "now": time_of(env, env.now()),
        "object": object_json(name),
        "state": state,
        "answer": format!("{name} {}.{}", predicate.trim_end_matches('.'), evidence.futile_pause().unwrap_or_default()),
        "deletedAt": deletion.as_ref().filter(|_| cached.is_none()).map(|deletion| time_of(env, deletion.at)),
        "conditions": conditions,
        "owner": owner.as_ref().map(summary_of),
        "children": Vec::from_iter(children.iter().map(CachedObject::summary)),
        "hasMoreChildren": has_more_children,
        "keys": Vec::from_iter(keys.iter().map(|key| key.to_json(view))),
        "runs": Vec::from_iter(runs::concerning(view, &subjects, Some(name)).iter().map(|run| run_json(env, run))),
    })
}

impl Evidence<'_> {
    /// The most telling thing that is known.
    fn finding(&self) -> Finding {
        let Some(cached) = &self.cached else {
            // A fight outlasts a deletion only if it is the other writer that deletes the object.
            let goes_on = self.fight.as_ref().is_some_and(|fight| {
                fight.object == *self.name && self.deletion.as_ref().is_none_or(|it| it.at <= fight.at)
            });
            return self
                .failure()
                .or_else(|| self.contest().filter(|_| goes_on))
                .unwrap_or_else(|| self.absence());
        };
        let undecodable =
            cached.entry.error.as_ref().map(|error| ("undecodable", format!("does not decode: {error}")));
        undecodable
            .or_else(|| self.outside_the_selector(cached))
            .or_else(|| self.failure())
            .or_else(|| self.contest())
            .or_else(|| self.wait())
            .or_else(|| self.rejection())
            .or_else(|| self.refusal(cached))
            .or_else(|| self.on_another_replica(cached))
            .or_else(|| self.work_ahead())
            .or_else(|| self.unreadiness(cached))
            .unwrap_or_else(|| match (self.keys.is_empty(), &self.owner) {
                (false, _) => ("fine", "is fine. It has been reconciled, and nothing is left to do".into()),
                (true, Some(owner)) if !self.owners_keys.is_empty() => {
                    ("fine", format!("is fine. It is a child of {owner}"))
                }
                (true, _) => (
                    "fine",
                    "is in the operator's cache. No hook runs for it, and nothing is known to be wrong"
                        .into(),
                ),
            })
    }

    /// A further sentence, if someone has tried to pause an object whose hook does not allow that.
    fn futile_pause(&self) -> Option<String> {
        self.cached.as_ref().filter(|cached| cached.entry.record.is_marked_paused())?;
        let runs_on = self.keys.iter().filter_map(|key| key.standing.as_ref()).any(|it| !it.is_pausable());
        runs_on.then(|| {
            format!(" The annotation {} does not stop a hook that is not `pausable`.", marks::PAUSED)
        })
    }

    fn absence(&self) -> Finding {
        let mut stores = self
            .stores
            .0
            .iter()
            .filter(|it| it.member == self.name.member && self.name.is_of(&it.store.kind))
            .peekable();
        let unknown = |reason: &str| ("unknown", format!("is not known to this replica, {reason}"));
        match &self.deletion {
            Some(Deletion { is_uncertain: true, .. }) => {
                ("deleted", "was deleted, or no longer matches the operator's selectors".into())
            }
            Some(_) => ("deleted", "was deleted".into()),
            None if stores.peek().is_none() && self.name.member.is_some() => {
                unknown("which does not watch that kind there. Only the leader connects to member clusters")
            }
            None if stores.peek().is_none() => unknown("which does not watch that kind"),
            None if stores.clone().all(|it| !it.store.is_listed()) => {
                unknown("which has not listed that kind")
            }
            None if stores.clone().all(|it| it.store.check_watched(self.name.key.namespace()).is_err()) => {
                unknown("which does not watch that namespace")
            }
            None if stores.all(|it| !it.store.source.selectors.is_empty()) => {
                ("absent", "does not exist, or does not match the operator's selectors".into())
            }
            None => ("absent", "does not exist".into()),
        }
    }

    fn outside_the_selector(&self, cached: &CachedObject) -> Option<Finding> {
        let is_served = cached.namespace.has_work_for(&cached.entry.record);
        let text = "is not served, because its namespace does not match --watch-namespace-selector";
        (!is_served && !self.keys.is_empty()).then(|| ("not served", text.into()))
    }

    fn rejection(&self) -> Option<Finding> {
        let is_rejected =
            |key: &RelatedKey| key.standing.as_ref().is_some_and(|standing| standing.is_rejected);
        let mut own = self.keys.iter().filter(|key| !key.is_membership);
        let controller = own.clone().next().filter(|_| own.all(is_rejected))?.subject.controller;
        Some(("ignored", format!("is ignored, because `only_if` in the controller {controller} rejects it")))
    }

    fn failure(&self) -> Option<Finding> {
        let error_of = |key: &RelatedKey| key.standing.as_ref()?.error.clone();
        let own = self.keys.iter().find_map(|key| match (error_of(key)?, key.is_membership) {
            (error, true) => Some(format!("is in a group that fails: {error}")),
            (error, false) => Some(format!("fails: {error}")),
        });
        let owners = || {
            Some(format!(
                "belongs to {}, which fails: {}",
                self.owner.as_ref()?,
                self.owners_keys.iter().find_map(error_of)?
            ))
        };
        own.or_else(owners).map(|text| ("failing", text))
    }

    fn contest(&self) -> Option<Finding> {
        self.fight.as_ref().map(|fight| ("contested", format!("is contested: {}", fight.note)))
    }

    fn wait(&self) -> Option<Finding> {
        self.keys.iter().find_map(|key| {
            let wait = key.standing.as_ref()?.wait.as_ref()?;
            Some(match key.is_membership {
                _ if *wait == paused_note() => ("paused", format!("is {wait}")),
                true => ("waiting", format!("is in a group that is {wait}")),
                false => ("waiting", format!("is {wait}")),
            })
        })
    }

    fn refusal(&self, cached: &CachedObject) -> Option<Finding> {
        let condition = cached.entry.record.refusal()?;
        let has = format!("It has {}", explained(&condition).trim_end_matches('.'));
        Some(match self.unready_child() {
            _ if !is_about_readiness(&condition.r#type) => ("refused", format!("is refused. {has}")),
            Some((_, child)) => ("unready", format!("is not ready. {has}. Its child {child}")),
            None => ("unready", format!("is not ready. {has}")),
        })
    }

    /// The text begins with the child's name.
    fn unready_child(&self) -> Option<Finding> {
        self.children.iter().find_map(|child| {
            unreadiness_of(child).map(|(state, text)| (state, format!("{} {text}", child.name)))
        })
    }

    fn on_another_replica(&self, cached: &CachedObject) -> Option<Finding> {
        let keys = if self.keys.is_empty() { &self.owners_keys } else { &self.keys };
        let text = match keys.iter().find(|key| key.standing.is_none()) {
            Some(key) => keys::elsewhere(self.view, &key.subject),
            None if cached.entry.is_stub() => {
                "Only its name is kept here. Look for its owner or its group, which say which replica has it"
                    .into()
            }
            None => return None,
        };
        Some(("elsewhere", format!("is not worked on by this replica. {text}")))
    }

    fn work_ahead(&self) -> Option<Finding> {
        self.keys.iter().filter_map(|key| key.standing.as_ref()).find_map(|standing| {
            match standing.position.0 {
                _ if let Some(reason) = standing.hold_up() => {
                    Some(("waiting", format!("is not being reconciled, because {reason}")))
                }
                KeyState::Running => Some(("running", "is being reconciled".into())),
                KeyState::Due => Some(("due", "is in the queue, and waits for a free worker".into())),
                _ if standing.is_woken => {
                    Some(("due", "is in the queue, and waits for changes to settle".into()))
                }
                KeyState::AtRest | KeyState::WaitsUntil(_) => None,
            }
        })
    }

    fn unreadiness(&self, cached: &CachedObject) -> Option<Finding> {
        if cached.entry.record.deleting {
            let finalizers = cached.entry.record.finalizers().join(", ");
            let hold = if finalizers.is_empty() {
                finalizers
            } else {
                format!(", and is held by the finalizers {finalizers}")
            };
            return Some(("deleting", format!("is being deleted{hold}")));
        }
        let of_child = self
            .unready_child()
            .map(|(state, child)| (state, format!("has been reconciled, but its child {child}")));
        of_child.or_else(|| unreadiness_of(cached)).or_else(|| {
            let mut conditions = cached.entry.record.conditions().into_iter();
            let alarm = conditions.find(|it| it.is_bad && it.status == "True" && !it.is_outdated)?;
            Some(("degraded", format!("has {}", explained(&alarm))))
        })
    }
}

fn unreadiness_of(object: &CachedObject) -> Option<Finding> {
    match object.readiness()? {
        Readiness::Ready => None,
        Readiness::Waiting(reason) => Some(("unready", format!("is not ready: {reason}"))),
        Readiness::Failed(reason) => Some(("failed", format!("has failed: {reason}"))),
    }
}
