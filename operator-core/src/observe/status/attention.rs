//! What needs attention: counted by reason for the overview, and listed by `/attention.json`.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, Hasher},
    ops::Bound,
};

use foldhash::quality::FixedState;
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    PAGE_SIZE,
    keys::position_json,
    merged, object_json,
    objects::{AllStores, PlacedStore, explained},
    offset_in, subject_json, time_of,
};
use crate::{
    cache::{Entry, GroupingId, is_about_readiness},
    observe::{ProcessView, server::PageRequest},
    queue::{HookQueue, Keys, hook_queue::paused_note},
    runtime::ControllerDriver,
    telemetry::trace::cut_error,
    term::restarts::TURN,
    types::{HashMap, ObjectKey},
};

/// The most reasons that are counted for one state. The objects with further reasons are only in its total.
const MAX_REASONS: usize = 1000;
const MAX_SHOWN_REASONS: usize = 10;

/// How many keys are looked at for each hold of the scheduler's lock, which every run needs.
const KEYS_PER_LOCK: usize = 2000;

/// Only the start of a message decides its reason.
const MAX_WORDS: usize = 40;
const LONGEST_COMPARED: usize = 600;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum Trouble {
    Failing,
    Undecodable,
    Refused,
    Contested,
    Waiting,
    Unready,
    Paused,
}

const TROUBLES: [Trouble; 7] = [
    Trouble::Failing,
    Trouble::Undecodable,
    Trouble::Refused,
    Trouble::Contested,
    Trouble::Waiting,
    Trouble::Unready,
    Trouble::Paused,
];

/// One object or key that needs attention. Most are only counted, so the reason and the JSON are made on request.
struct Case<'a> {
    /// The same for all cases with the same cause.
    reason: &'a dyn Fn() -> u64,
    message: &'a str,
    to_json: &'a dyn Fn() -> Value,
}

#[derive(Default)]
struct Tally {
    total: usize,
    /// For each reason, the count and the first case.
    reasons: HashMap<u64, (usize, Value)>,
}

/// Returns the counts for each kind of trouble that there is, and how many owners wait for their turn to restart.
pub(super) fn counts(view: &ProcessView) -> (Value, usize) {
    let (stores, mut all, mut awaiting_turn) = (AllStores::of(view), Vec::new(), 0);
    let turn = format!("waiting for {TURN} ");
    for trouble in TROUBLES {
        let mut tally = Tally::default();
        visit(view, &stores, trouble, &mut |case| {
            tally.total += 1;
            awaiting_turn += usize::from(trouble == Trouble::Waiting && case.message.starts_with(&turn));
            let (reason, has_room) = ((case.reason)(), tally.reasons.len() < MAX_REASONS);
            match tally.reasons.get_mut(&reason) {
                Some((count, _)) => *count += 1,
                None if has_room => _ = tally.reasons.insert(reason, (1, (case.to_json)())),
                None => {}
            }
        });
        let mut reasons = Vec::from_iter(tally.reasons);
        reasons.sort_by_key(|(reason, (count, _))| (std::cmp::Reverse(*count), *reason));
        let shown = reasons.into_iter().take(MAX_SHOWN_REASONS);
        let shown = shown.map(|(reason, (count, first))| json!({"reason": format!("{reason:016x}"), "count": count, "first": first}));
        all.extend(
            (tally.total > 0)
                .then(|| json!({"state": trouble, "count": tally.total, "reasons": Vec::from_iter(shown)})),
        );
    }
    (all.into(), awaiting_turn)
}

pub(super) fn list(view: &ProcessView, request: &PageRequest) -> Result<Value, String> {
    let [state, reason] = ["state", "reason"].map(|name| request.parameters(name).next());
    let trouble = TROUBLES.into_iter().find(|trouble| json!(trouble) == json!(state));
    let trouble =
        trouble.ok_or_else(|| format!("`state` is missing or wrong. Pass one of {}", json!(TROUBLES)))?;
    let reason = reason.map(|text| u64::from_str_radix(&text, 16)).transpose();
    let reason = reason.map_err(|_| "`reason` is wrong. Pass one that /status.json gives, or none")?;
    let (offset, mut total, mut items) = (offset_in(request), 0, Vec::new());
    visit(view, &AllStores::of(view), trouble, &mut |case| {
        if reason.is_none_or(|reason| reason == (case.reason)()) {
            items.extend((total >= offset && items.len() < PAGE_SIZE).then(case.to_json));
            total += 1;
        }
    });
    Ok(
        json!({"now": time_of(&view.env, view.env.now()), "items": items, "offset": offset, "total": total, "pageSize": PAGE_SIZE}),
    )
}

fn visit(view: &ProcessView, stores: &AllStores, trouble: Trouble, visitor: &mut dyn FnMut(Case)) {
    match trouble {
        Trouble::Failing | Trouble::Waiting | Trouble::Paused => {
            view.health.active_drivers().iter().for_each(|driver| visit_keys(driver, trouble, visitor));
        }
        Trouble::Undecodable | Trouble::Refused | Trouble::Unready => {
            let is_twin = |one: &PlacedStore, other: &PlacedStore| {
                one.member == other.member && one.store.source == other.store.source
            };
            for (position, placed) in stores.0.iter().enumerate() {
                // Two Rust types for the same objects show the same conditions, but may not decode alike.
                if trouble == Trouble::Undecodable
                    || !stores.0.iter().take(position).any(|earlier| is_twin(earlier, placed))
                {
                    visit_objects(placed, trouble, visitor);
                }
            }
        }
        Trouble::Contested => {
            let history = view.telemetry.history.as_ref();
            let fights = history
                .map(|history| Vec::from_iter(history.lock().incidents.fights(view.env.now()).cloned()));
            let mut fights = fights.unwrap_or_default();
            fights.sort_by(|one, other| one.object.key.cmp(&other.object.key));
            for fight in fights {
                let to_json = || json!({"object": object_json(&fight.object), "message": fight.note});
                let reason = &|| reason_of(&fight.object.kind.kind, &fight.object.key, &fight.note);
                visitor(Case { reason, message: &fight.note, to_json: &to_json });
            }
        }
    }
}

fn visit_keys(driver: &ControllerDriver, trouble: Trouble, visitor: &mut dyn FnMut(Case)) {
    let (term, paused) = (driver.term(), paused_note());
    for (queue, (id, plan)) in driver.queues.iter().enumerate() {
        let placed = PlacedStore {
            member: term.member_name(),
            store: term.caches().store(plan.trigger.store).clone(),
        };
        let mut after = Some(Bound::Unbounded);
        while let Some(start) = after.take() {
            term.queues().schedule(|scheduler| {
                let HookQueue { keys, errors, waits, .. } = scheduler.queue(*id)?;
                let texts: &BTreeMap<_, _> = if trouble == Trouble::Failing { errors } else { waits };
                for (seen, (key, message)) in texts.range((start, Bound::Unbounded)).enumerate() {
                    if seen == KEYS_PER_LOCK {
                        after = Some(Bound::Included(key.clone()));
                        break;
                    } else if (*message == paused) != (trouble == Trouble::Paused) {
                        continue;
                    }
                    let to_json = || {
                        let object = matches!(plan.trigger.keys, Keys::Objects { .. })
                            .then(|| object_json(&placed.name_of(key)));
                        let subject =
                            subject_json(&driver.subject(Some(queue), key.clone()), &driver.title(plan, key));
                        let about = json!({"key": subject, "object": object, "message": cut_error(message)});
                        merged([about, position_json(term.env(), keys.state_of(key))])
                    };
                    visitor(Case {
                        reason: &|| reason_of(&placed.store.kind.kind, key, message),
                        message,
                        to_json: &to_json,
                    });
                }
                Some(())
            });
        }
    }
}

fn visit_objects(placed: &PlacedStore, trouble: Trouble, visitor: &mut dyn FnMut(Case)) {
    let kind = &placed.store.kind.kind;
    let mut visit_entry = |reason, entry: &Entry| {
        let to_json = || {
            let message =
                entry.error.as_ref().filter(|_| trouble == Trouble::Undecodable).map(ToString::to_string);
            let message = message.or_else(|| entry.record.refusal().as_ref().map(explained));
            json!({"object": object_json(&placed.name_of(&entry.record.key)), "message": message})
        };
        visitor(Case { reason: &|| reason, message: "", to_json: &to_json });
    };
    placed.store.read(|store| {
        if trouble == Trouble::Undecodable {
            return store.undecodable().for_each(|entry| {
                visit_entry(hash_of((kind, entry.error.as_ref().map(|it| &it.path))), entry)
            });
        }
        let is_meant =
            |headline: &&ObjectKey| is_about_readiness(headline.as_str()) == (trouble == Trouble::Unready);
        for headline in store.groups(GroupingId::BY_REFUSAL).filter(is_meant) {
            let reason = hash_of((kind, headline));
            store.members(GroupingId::BY_REFUSAL, headline).for_each(|entry| visit_entry(reason, entry));
        }
    });
}

/// Messages have the same reason if they differ only in names, addresses, quoted values and numbers. A number of three
/// digits counts, because it is usually a status code.
fn reason_of(kind: &str, key: &ObjectKey, message: &str) -> u64 {
    let start = message.as_bytes().get(..LONGEST_COMPARED).unwrap_or(message.as_bytes());
    let (name, namespace) = (key.name().as_bytes(), key.namespace().map(str::as_bytes));
    let (mut hasher, mut words, mut begin, mut varies) = (FixedState::default().build_hasher(), 0, 0, false);
    hasher.write(kind.as_bytes());
    // This runs for every failing key each second, so it reads each byte once and allocates nothing.
    for (end, byte) in start.iter().chain(b" ").enumerate() {
        if *byte != b' ' {
            varies |= matches!(byte, b'"' | b'/'..=b'9');
            continue;
        }
        let word = start.get(begin..end).unwrap_or_default();
        let bare = if let [bare @ .., b':' | b',' | b'.'] = word { bare } else { word };
        let is_kept = match varies {
            true => bare.len() == 3 && bare.iter().all(u8::is_ascii_digit),
            false => bare != name && Some(bare) != namespace,
        };
        hasher.write(if is_kept { word } else { b" " });
        (words, begin, varies) = (words + 1, end + 1, false);
        if words == MAX_WORDS {
            break;
        }
    }
    hasher.finish()
}

/// The same in every process of one build, so that a link to a reason can be shared.
fn hash_of(value: impl std::hash::Hash) -> u64 {
    FixedState::default().hash_one(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_that_differ_only_in_names_and_numbers_have_one_reason() {
        let reason =
            |name: &str, message: &str| reason_of("Shop", &ObjectKey::new(Some("default"), name), message);
        let first =
            reason("books", r#"cannot apply Service default/books: books, at 10.0.0.1, has "a" (503)"#);
        assert_eq!(
            first,
            reason("toys", r#"cannot apply Service default/toys: toys, at 10.0.0.27, has "b" (503)"#)
        );
        assert_ne!(
            first,
            reason("toys", r#"cannot apply Secret default/toys: toys, at 10.0.0.27, has "b" (503)"#)
        );
        assert_ne!(reason("a", "it answers 403"), reason("a", "it answers 503"));
    }
}
