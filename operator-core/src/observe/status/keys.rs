//! The keys of the work queues: which of them concern an object, how each stands, and `/runs.json`.

use std::{collections::BTreeSet, sync::Arc};

use serde_json::{Value, json};

use super::{
    PAGE_SIZE, merged, object_json,
    objects::{CachedObject, PlacedStore},
    runs::{self, run_json},
    subject_json, time_of,
};
use crate::{
    cache::{GroupingId, StoreId},
    context::ChildSource,
    controller::{ControllerSpec, QueueHooks, QueuePlan},
    env::Env,
    observe::{ProcessView, server::PageRequest},
    queue::{Dependency, HookQueue, KeyState, Keys, PermanentGroups, QueueKey, ReadScope, Trigger},
    runtime::{ControllerDriver, ControllerPhase},
    telemetry::{ObjectName, Subject, trace::cut_error},
    term::{MemberTable, Term},
    types::{ObjectKey, shard_of},
};

/// An object can be in any number of groups.
const MAX_GROUPS: usize = 20;

/// A key whose runs concern an object.
pub(super) struct RelatedKey {
    pub(super) subject: Subject,
    pub(super) title: String,
    /// Whether the key is a group that has the object as a member. Otherwise it has the object's own name.
    pub(super) is_membership: bool,
    /// `None` if this replica does not work on the key.
    pub(super) standing: Option<KeyStanding>,
}

pub(super) struct KeyStanding {
    driver: Arc<ControllerDriver>,
    plan: Arc<QueuePlan>,
    pub(super) position: (KeyState, u32),
    pub(super) error: Option<String>,
    pub(super) wait: Option<String>,
    /// Whether a change has woken the key, which has not run since.
    pub(super) is_woken: bool,
    pub(super) is_rejected: bool,
    reads: Vec<Dependency>,
}

impl KeyStanding {
    pub(super) fn of(view: &ProcessView, subject: &Subject) -> Option<Self> {
        view.health.active_drivers().into_iter().find_map(|driver| {
            let term = driver.term();
            let is_its = driver.spec.name == subject.controller
                && term.role().shard().has(&subject.key)
                && term.member_name() == subject.member;
            let (queue, plan) = driver.queues.get(subject.queue?).filter(|_| is_its).cloned()?;
            let queue_key = QueueKey { queue, key: subject.key.clone() };
            term.queues().schedule(|scheduler| {
                let reads = Vec::from_iter(scheduler.dependencies().of(&queue_key).cloned());
                let (HookQueue { keys, errors, waits, rejected, .. }, key) =
                    (scheduler.queue(queue)?, &subject.key);
                let [error, wait] = [errors, waits].map(|texts| texts.get(key).map(|text| cut_error(text)));
                let (position, is_woken, is_rejected) =
                    (keys.state_of(key), keys.is_woken(key), rejected.contains(key));
                let driver = driver.clone();
                Some(Self { driver, plan, position, error, wait, is_woken, is_rejected, reads })
            })
        })
    }

    /// Why the controller takes no keys now, if it does not.
    pub(super) fn hold_up(&self) -> Option<String> {
        let is_serving = *self.driver.phase.lock() == ControllerPhase::Serving;
        let starting = || format!("the controller {} has not finished its init", self.driver.spec.name);
        (!is_serving).then(|| self.driver.missing_kinds().next().unwrap_or_else(starting))
    }

    pub(super) fn is_pausable(&self) -> bool {
        matches!(&self.plan.hooks, QueueHooks::Objects(hooks) if hooks.is_pausable)
    }

    /// The objects that the key has read by their names, in its own cluster.
    pub(super) fn named_reads(&self) -> impl Iterator<Item = ObjectName> {
        let term = self.driver.term();
        self.reads.iter().filter_map(move |Dependency { store, scope }| {
            let ReadScope::Name(key) = scope else { return None };
            let is_own =
                *store != StoreId::MEMBERS && store.split().1 == 0 && term.caches().is_declared(*store);
            is_own.then(|| ObjectName {
                kind: term.caches().store(*store).kind.clone(),
                key: key.clone(),
                member: term.member_name(),
            })
        })
    }

    fn woken_by(&self) -> BTreeSet<String> {
        self.reads.iter().map(|read| describe(self.driver.term(), &self.driver.spec, read)).collect()
    }
}

impl RelatedKey {
    pub(super) fn to_json(&self, view: &ProcessView) -> Value {
        let key =
            json!({"key": subject_json(&self.subject, &self.title), "isMembership": self.is_membership});
        merged([key, standing_json(view, &self.subject, self.standing.as_ref())])
    }
}

fn standing_json(view: &ProcessView, subject: &Subject, standing: Option<&KeyStanding>) -> Value {
    let Some(standing) = standing else { return json!({"elsewhere": elsewhere(view, subject)}) };
    let about = json!({
        "error": standing.error, "wokenBy": standing.woken_by(),
        "isWoken": standing.is_woken, "holdUp": standing.hold_up(),
    });
    let wait = standing.wait.as_ref().map(|wait| json!({"note": wait}));
    merged([about, position_json(&view.env, standing.position)].into_iter().chain(wait))
}

/// The keys that run for the object itself or for the group that it names, and then those of its groups.
pub(super) fn related_to(view: &ProcessView, name: &ObjectName) -> Vec<RelatedKey> {
    let (drivers, mut related) = (view.health.active_drivers(), Vec::new());
    for spec in &view.specs {
        let is_there = |driver: &&Arc<ControllerDriver>| {
            driver.spec.name == spec.name && driver.term().member_name() == name.member
        };
        let (spec, caches) = match (&spec.in_each_member, &name.member) {
            (None, None) => (spec, &*view.caches),
            (Some(spec), Some(_)) if let Some(driver) = drivers.iter().find(is_there) => {
                (spec, driver.term().caches())
            }
            _ => continue,
        };
        for (queue, plan) in spec.queues.iter().enumerate() {
            let store = caches.store(plan.trigger.store);
            let entry = store.read(|objects| objects.get(&name.key)).filter(|_| name.is_of(&store.kind));
            let mut keys = Vec::new();
            match &plan.trigger.keys {
                // A cache with selectors that lacks the object does not reconcile it.
                Keys::Objects { .. }
                    if name.is_of(&store.kind) && (entry.is_some() || store.source.selectors.is_empty()) =>
                {
                    keys.push((name.key.clone(), false));
                }
                Keys::Objects { .. } => {}
                Keys::Groups { grouping, permanent } => {
                    let groups =
                        entry.iter().flat_map(|entry| entry.groups()).filter(|(id, _)| id == grouping);
                    keys.extend(groups.take(MAX_GROUPS).map(|(_, group)| (group.clone(), true)));
                    if matches!(permanent, PermanentGroups::PerObject(named) if name.is_of(&caches.store(*named).kind))
                    {
                        keys.push((name.key.clone(), false));
                    }
                }
            }
            related.extend(keys.into_iter().map(|(key, is_membership)| {
                let title = plan.title(&store.kind, &key, name.member.as_deref());
                let subject =
                    Subject { controller: spec.name, queue: Some(queue), key, member: name.member.clone() };
                RelatedKey { standing: KeyStanding::of(view, &subject), subject, title, is_membership }
            }));
        }
    }
    related.sort_by_key(|key| key.is_membership);
    related
}

/// Says which replica works on a key that this one does not.
pub(super) fn elsewhere(view: &ProcessView, subject: &Subject) -> String {
    let shards = view.health.shards.borrow().clone();
    let is_sharded = view.specs.iter().any(|spec| spec.name == subject.controller && spec.sharded);
    if is_sharded && shards.count > 0 {
        let shard = shard_of(&subject.key, shards.count);
        return match shards.holders.iter().find(|(_, held)| held.contains(&shard)) {
            Some((replica, _)) => format!("It is in shard {shard}, which the replica {replica} holds"),
            None => format!("It is in shard {shard}, which no replica holds at the moment"),
        };
    }
    match view.health.election.get() {
        Some(election) if election.leads() => "This replica leads, and has not begun that work".into(),
        Some(election) if let Some(holder) = election.holder() => {
            format!("The leader, {holder}, works on it")
        }
        _ => "No replica is known to work on it at the moment".into(),
    }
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
pub(super) fn view_of(view: &ProcessView, subject: &Subject, offset: usize) -> Value {
    let (env, standing) = (&view.env, KeyStanding::of(view, subject));
    let runs = Vec::from_iter(
        runs::concerning(view, std::slice::from_ref(subject), None).iter().map(|run| run_json(env, run)),
    );
    let about = match &standing {
        Some(KeyStanding { driver, plan, position, .. }) => merged([
            json!({"title": driver.title(plan, &subject.key)}),
            caveat(driver.term(), &plan.trigger, &subject.key, *position),
            objects_of(driver.term(), &plan.trigger, &subject.key, offset),
        ]),
        None if runs.is_empty() => {
            json!({"note": "this replica has no such queue at work. Check `queue`, and ask the leader, or the replica that holds the key's shard"})
        }
        None => json!({}),
    };
    let state = subject.queue.map(|_| standing_json(view, subject, standing.as_ref()));
    merged([json!({"now": time_of(env, env.now()), "runs": runs})].into_iter().chain(state).chain([about]))
}

/// The object that a key names, and for a group one page of its members.
fn objects_of(term: &Term, trigger: &Trigger, key: &ObjectKey, offset: usize) -> Value {
    let placed = |id| PlacedStore { member: term.member_name(), store: term.caches().store(id).clone() };
    let Keys::Groups { grouping, permanent } = &trigger.keys else {
        return json!({"object": object_json(&placed(trigger.store).name_of(key))});
    };
    let named = match permanent {
        PermanentGroups::PerObject(named) => Some(placed(*named)),
        PermanentGroups::One(_) | PermanentGroups::None => None,
    };
    let named = named.map(|named| json!({"object": object_json(&named.name_of(key)), "exists": named.store.record(key).is_some()}));
    let members = placed(trigger.store);
    let (entries, total, refused) = members.store.read(|store| {
        let all = || store.members(*grouping, key);
        let refused =
            all().filter(|entry| entry.groups().any(|(id, _)| *id == GroupingId::BY_REFUSAL)).count();
        (
            Vec::from_iter(all().skip(offset).take(PAGE_SIZE).cloned()),
            store.count_members(*grouping, key),
            refused,
        )
    });
    let items = Vec::from_iter(entries.into_iter().map(|entry| CachedObject::new(&members, entry).summary()));
    json!({"named": named, "members": {"items": items, "offset": offset, "total": total, "refused": refused, "pageSize": PAGE_SIZE}})
}

fn describe(term: &Term, spec: &ControllerSpec, Dependency { store, scope }: &Dependency) -> String {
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
    let kind = kind.unwrap_or("object of a watch that the hook has opened");
    let fields = if number == 0 { &spec.child_fields } else { &spec.remote.owned };
    let is_by_owner = |grouping: &GroupingId| {
        fields.iter().any(|field| matches!(field.source, ChildSource::Declared(id, by_owner) if (id, by_owner) == (store, *grouping)))
            || caches.is_some_and(|caches| !caches.is_declared(store))
    };
    match scope {
        ReadScope::Indexed(grouping, _) if is_by_owner(grouping) => {
            format!("every {kind} that it owns{place}")
        }
        scope => format!("{}{place}", scope.in_words(kind)),
    }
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
