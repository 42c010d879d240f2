//! What stands in an operator's way, other than its failing keys. Each is one line.

use std::collections::BTreeSet;

use crate::{
    cache::feed::{Origin, Presence},
    runtime::activity::Activity,
};

/// Of one cache, at most this many objects that do not decode are named.
const MOST_UNDECODABLE: usize = 20;

/// Failing init hooks, tasks, certificates and watches, absent kinds, and objects that do not decode.
pub(crate) fn of(activity: &Activity) -> BTreeSet<String> {
    let active = activity.active_workers();
    let of_init = |(controller, (_, problem)): (&&str, &(u32, String))| {
        let is_current = active.iter().any(|worker| worker.blueprint.name == *controller);
        format!("{problem}{}", if is_current { "" } else { " (in a term that is over)" })
    };
    let mut lines = BTreeSet::from_iter(activity.init_failures.lock().iter().map(of_init));
    lines.extend(active.iter().flat_map(|worker| worker.author.term.failing_tasks(worker.blueprint.name)));
    lines.extend(activity.webhooks.get().and_then(|serving| serving.certificate.lock().trouble.clone()));
    let Some(caches) = activity.caches.get() else { return lines };
    let feeds = caches.held_feeds().into_iter().filter(|feed| feed.origin != Origin::Internal);
    lines.extend(feeds.filter_map(|feed| Some(feed.state.borrow().trouble.as_ref()?.to_string())));
    for worker in activity.workers() {
        let (name, absent) =
            (worker.blueprint.name, worker.feeds.iter().filter(|feed| feed.presence() == Presence::Absent));
        lines.extend(
            absent.map(|feed| {
                format!("{name} waits for {}, which the cluster does not serve", feed.source.kind)
            }),
        );
        for id in worker.blueprint.stores.keys() {
            caches.store(*id).read(|store| {
                let errors = store
                    .undecodable()
                    .filter_map(|entry| Some(entry.error.as_ref()?.about(&entry.record.key)));
                lines.extend(errors.take(MOST_UNDECODABLE).map(|error| error.to_string()));
            });
        }
    }
    lines
}
