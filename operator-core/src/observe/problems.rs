//! Lists an operator's current problems, one line each. Failing keys are not included.

use std::collections::BTreeSet;

use super::ProcessView;
use crate::cache::Origin;

/// The most undecodable objects that are listed per store.
const MAX_UNDECODABLE: usize = 20;

/// Failing init hooks, tasks, certificates and watches, absent kinds, members that cannot be used, and objects that do
/// not decode.
pub(crate) fn of(view @ ProcessView { health, caches, webhooks, .. }: &ProcessView) -> BTreeSet<String> {
    let active = health.active_drivers();
    let of_init = |(controller, (_, problem)): (&&str, &(u32, String))| {
        let is_current = active.iter().any(|driver| driver.spec.name == *controller);
        format!("{problem}{}", if is_current { "" } else { " (in a term that is over)" })
    };
    let mut lines = BTreeSet::from_iter(health.init_failures.lock().iter().map(of_init));
    lines.extend(active.iter().flat_map(|driver| driver.cx.failing_tasks()));
    lines.extend(webhooks.as_ref().and_then(|serving| serving.certificate.lock().last_error.clone()));

    let informers =
        caches.held_informers().into_iter().filter(|informer| informer.origin != Origin::Internal);
    lines.extend(
        informers.filter_map(|informer| Some(informer.state.borrow().last_error.as_ref()?.to_string())),
    );
    let members = view.members().into_iter();
    lines
        .extend(members.filter_map(|member| Some(format!("the member {}: {}", member.name, member.reason?))));
    if view.member_secrets.is_none() && view.member_lists().iter().any(Option::is_none) {
        lines.insert("the source of member clusters has given no list yet".into());
    }
    for driver in health.drivers() {
        let (caches, place) =
            (driver.term().caches(), driver.term().member_name().map(|name| format!("the member {name}: ")));
        let place = place.unwrap_or_default();
        lines.extend(driver.missing_kinds().map(|line| format!("{place}{line}")));
        for id in driver.spec.stores.keys() {
            caches.store(*id).read(|store| {
                let errors = store
                    .undecodable()
                    .filter_map(|entry| Some(entry.error.as_ref()?.about(&entry.record.key)));
                lines.extend(errors.take(MAX_UNDECODABLE).map(|error| format!("{place}{error}")));
            });
        }
    }
    lines
}
