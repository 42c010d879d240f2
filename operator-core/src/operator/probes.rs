//! `/healthz` fails only for what a restart would cure. `/readyz` fails while this replica lacks a cache
//! or a right that it needs. Neither fails for an outage of the API server.

use super::server::Page;
use crate::{
    cache::{
        catalog::Caches,
        feed::{Origin, Presence},
    },
    runtime::activity::Activity,
    vocabulary::cluster_error::ErrorKind,
};

pub(super) fn page(path: &str, activity: &Activity, caches: &Caches) -> Option<Page> {
    let hung = "a hook of the last term blocks its thread, and cannot be stopped";
    let problems = match path {
        "/healthz" => Vec::from_iter(activity.is_hung().then(|| hung.to_owned())),
        "/readyz" => unreadiness(activity, caches),
        _ => return None,
    };
    let text = if problems.is_empty() { "ok".into() } else { problems.join("\n") + "\n" };
    Some(Page { is_success: problems.is_empty(), content_type: "text/plain; charset=utf-8", text })
}

fn unreadiness(activity: &Activity, caches: &Caches) -> Vec<String> {
    let feeds = caches.held_feeds().into_iter().filter(|feed| feed.origin == Origin::Declared);
    let problems = feeds.filter_map(|feed| {
        let state = feed.state.borrow();
        let is_listed = state.presence != Presence::Unknown;
        match &state.trouble {
            Some(error) if !is_listed || error.kind() == ErrorKind::Forbidden => Some(error.to_string()),
            _ => (!is_listed).then(|| format!("{feed} is not listed yet")),
        }
    });
    problems.chain((!activity.has_role()).then(|| "it neither leads nor stands by yet".into())).collect()
}
