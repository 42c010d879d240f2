//! `/keys.json`, which finds objects and keys by their names.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{keys, merged, object_json, objects::AllStores, subject_json};
use crate::{
    observe::ProcessView,
    queue::Keys,
    telemetry::{ObjectName, Subject},
    types::{KindInfo, ObjectKey},
};

const MAX_FOUND: usize = 20;

/// What the user has typed, in lower case.
struct SearchText {
    whole: String,
    /// The first word and the rest, as in `webapp default/shop` or `webapp/shop`.
    kind_and_name: (String, String),
    cluster: Option<String>,
}

/// How well a name fits. The best comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    Exact,
    Partial,
}

impl SearchText {
    fn parse(text: &str) -> Self {
        let text = text.trim().to_lowercase();
        let (whole, cluster) =
            text.rsplit_once(" in the cluster ").map_or((&*text, None), |(it, name)| (it, Some(name.into())));
        let whole = if whole == "*" { "" } else { whole };
        let (kind, name) =
            whole.split_once(char::is_whitespace).or(whole.split_once('/')).unwrap_or((whole, ""));
        // The page and the log write a group as `Route group NAME` and as `Route * by NAME`.
        let name = name.trim_start();
        let name = ["* by ", "group ", "*"].iter().find_map(|start| name.strip_prefix(start)).unwrap_or(name);
        Self { whole: whole.into(), kind_and_name: (kind.into(), name.into()), cluster }
    }

    /// Returns the test for the keys of one kind in one cluster.
    fn among(&self, kind: &KindInfo, member: Option<&str>) -> impl Fn(&ObjectKey) -> Option<Fit> + use<> {
        let is_there = self.cluster.as_deref().is_none_or(|cluster| member == Some(cluster));
        let (word, name) = &self.kind_and_name;
        let after_kind =
            Some(name).filter(|_| kind.kind.eq_ignore_ascii_case(word) || *kind.plural == **word);
        let texts = Vec::from_iter([&self.whole].into_iter().chain(after_kind).filter(|_| is_there).cloned());
        move |key| {
            let lowered = key
                .as_str()
                .contains(|letter: char| letter.is_uppercase())
                .then(|| key.as_str().to_lowercase());
            let whole = lowered.as_deref().unwrap_or(key.as_str());
            let fit = |text: &String| match whole.strip_suffix(text.as_str()) {
                Some(start) if start.is_empty() || start.ends_with('/') => Some(Fit::Exact),
                _ => whole.contains(text.as_str()).then_some(Fit::Partial),
            };
            texts.iter().filter_map(fit).min()
        }
    }
}

/// The best of the keys that fit, and one more if there are more.
fn best<'a>(
    keys: impl Iterator<Item = &'a ObjectKey>,
    fit: impl Fn(&ObjectKey) -> Option<Fit>,
) -> BTreeSet<(Fit, ObjectKey)> {
    let mut best = BTreeSet::new();
    for (fit, key) in keys.filter_map(|key| Some((fit(key)?, key))) {
        if best.len() <= MAX_FOUND || best.last().is_some_and(|(worst, _)| fit < *worst) {
            best.insert((fit, key.clone()));
        }
        if best.len() > MAX_FOUND + 1 {
            best.pop_last();
        }
    }
    best
}

pub(super) fn find(view: &ProcessView, text: &str) -> Value {
    let text = SearchText::parse(text);
    let (mut objects, mut keys) = (objects_like(view, &text), Vec::<(Fit, bool, Subject, String)>::new());
    for (fit, name, _) in &objects {
        keys.extend(
            keys::related_to(view, name)
                .into_iter()
                .map(|key| (*fit, key.is_membership, key.subject, key.title)),
        );
    }
    // Objects with no key of their own may have crowded out those that have one.
    let may_lack_objects = objects.len() > MAX_FOUND
        && keys.iter().filter(|(_, is_membership, ..)| !is_membership).count() <= MAX_FOUND;
    for driver in view.health.active_drivers() {
        let queues = driver.queues.iter().map(|(_, plan)| plan).enumerate();
        for (queue, plan) in
            queues.filter(|(_, plan)| may_lack_objects || matches!(plan.trigger.keys, Keys::Groups { .. }))
        {
            let (term, kind) = (driver.term(), &driver.term().caches().store(plan.trigger.store).kind);
            let found =
                best(term.keys_of(&plan.trigger).iter(), text.among(kind, term.member_name().as_deref()));
            keys.extend(found.into_iter().map(|(fit, key)| {
                (fit, false, driver.subject(Some(queue), key.clone()), driver.title(plan, &key))
            }));
        }
    }
    keys.sort_by_key(|(fit, is_membership, ..)| (*fit, *is_membership));
    let mut distinct = Vec::<(&Subject, &String)>::new();
    for (_, _, subject, title) in &keys {
        if distinct.len() <= MAX_FOUND && distinct.iter().all(|(known, _)| *known != subject) {
            distinct.push((subject, title));
        }
    }
    let more_objects = objects.drain(objects.len().min(MAX_FOUND)..).len() > 0;
    json!({
        "keys": Vec::from_iter(distinct.iter().take(MAX_FOUND).map(|(subject, title)| subject_json(subject, title))),
        "hasMore": distinct.len() > MAX_FOUND,
        "objects": Vec::from_iter(objects.iter().map(|(_, name, is_deleted)| merged([object_json(name), json!({"isDeleted": is_deleted})]))),
        "hasMoreObjects": more_objects,
    })
}

/// The best objects of each store, and the best that were deleted lately, each with whether it is deleted. Among equal
/// fits, the kinds that hooks run for come first.
fn objects_like(view: &ProcessView, text: &SearchText) -> Vec<(Fit, ObjectName, bool)> {
    let (stores, mut found) = (AllStores::of(view), Vec::new());
    for placed in &stores.0 {
        let fit = text.among(&placed.store.kind, placed.member.as_deref());
        let best = placed.store.read(|store| best(store.keys(), fit));
        found.extend(best.into_iter().map(|(fit, key)| (fit, placed.name_of(&key), false)));
    }
    if let Some(history) = &view.telemetry.history {
        let deleted =
            Vec::from_iter(history.lock().incidents.deletions().map(|deletion| deletion.object.clone()));
        let fitting = deleted.into_iter().filter_map(|name| {
            Some((text.among(&name.kind, name.member.as_deref())(&name.key)?, name, true))
        });
        found.extend(fitting.filter(|(_, name, _)| stores.find(name).is_none()));
    }
    let at_home = view.specs.iter().flat_map(|spec| &spec.queues);
    let reconciled = Vec::from_iter(at_home.map(|plan| &view.caches.store(plan.trigger.store).kind));
    found.sort_by_key(|(fit, name, is_deleted)| {
        (*fit, !reconciled.iter().any(|kind| name.is_of(kind)), *is_deleted)
    });
    let mut distinct = Vec::<(Fit, ObjectName, bool)>::new();
    for object in found {
        if distinct.len() <= MAX_FOUND && distinct.iter().all(|known| known.1 != object.1) {
            distinct.push(object);
        }
    }
    distinct
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_of_writing_a_name_finds_it_in_any_case() {
        let fit = |text: &str| {
            SearchText::parse(text)
                .among(&KindInfo::new("example.com/v1", "WebApp", "webapps", true), Some("east"))(
                &ObjectKey::new(Some("default"), "shop"),
            )
        };
        for text in [
            "shop",
            " SHOP ",
            "Default/Shop",
            "WebApp default/shop",
            "webapp  shop",
            "webapp/shop",
            "webapps shop",
            "WebApp * by default/shop",
            "WebApp default/shop in the cluster east",
        ] {
            assert!(fit(text) == Some(Fit::Exact), "{text}");
        }
        assert!(["ult/sh", "webapp", "WebApp hop"].iter().all(|text| fit(text) == Some(Fit::Partial)));
        assert!(
            ["Service shop", "other/shop", "shop in the cluster west"].iter().all(|text| fit(text).is_none())
        );
    }
}
