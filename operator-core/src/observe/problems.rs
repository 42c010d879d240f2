//! Lists an operator's current problems, one line each. Failing keys are not included.

use std::collections::BTreeSet;

use super::ProcessView;
use crate::cache::{Origin, Presence};

/// The most undecodable objects that are listed per store.
const MAX_UNDECODABLE: usize = 20;

/// Failing init hooks, tasks, certificates and watches, absent kinds, and objects that do not decode.
pub(crate) fn of(ProcessView { health, caches, webhooks, .. }: &ProcessView) -> BTreeSet<String> {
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
    for driver in health.drivers() {
        let (name, absent) = (
            driver.spec.name,
            driver.informers.iter().filter(|informer| informer.presence() == Presence::Absent),
        );
        lines.extend(absent.map(|informer| {
            format!("{name} waits for {}, which the cluster does not serve", informer.source.kind)
        }));
        for id in driver.spec.stores.keys() {
            caches.store(*id).read(|store| {
                let errors = store
                    .undecodable()
                    .filter_map(|entry| Some(entry.error.as_ref()?.about(&entry.record.key)));
                lines.extend(errors.take(MAX_UNDECODABLE).map(|error| error.to_string()));
            });
        }
    }
    lines
}
