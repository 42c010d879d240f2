//! Reports this operator's field managers that no controller uses, as happens after a controller's struct is renamed.

use std::{collections::BTreeMap, sync::Arc};

use crate::{cache::Record, term::Term, types::managers};

/// Warns once about each unknown field manager, with one object as an example.
pub(super) fn report(term: &Term) {
    let is_known = |manager: &str| {
        let is_of = |known: &Arc<str>| {
            manager.strip_prefix(&**known).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        term.replica().managers.iter().any(is_of) || manager.ends_with(managers::CERTIFICATE)
    };
    let mut unknown = BTreeMap::<String, (_, Arc<Record>)>::new();
    for store in term.reported_stores().into_iter().map(|id| term.caches().store(id)) {
        store.read(|objects| {
            for record in objects.entries(None).map(|entry| &entry.record) {
                // Only applied fields matter, because no controller removes the fields that a create or
                // a patch has set.
                let applied =
                    record.managed(false).chain(record.managed(true)).filter(|entry| entry.is_apply);
                for entry in applied.filter(|entry| !is_known(&entry.manager)) {
                    let controller = entry.manager.split('/').nth(1).unwrap_or_default();
                    unknown.entry(controller.into()).or_insert_with(|| (store, record.clone()));
                }
            }
        });
    }
    for (controller, (store, record)) in unknown {
        let note = format!(
            "the field manager {}/{controller} has applied {} {}, but no controller has that name, so nothing prunes its \
             children or removes its fields. If a controller was renamed, give it `#[controller(name = {controller:?})]`",
            term.caches().operator,
            store.kind.kind,
            record.key,
        );
        tracing::warn!("{note}");
        term.report(store, &record, "UnknownManager", note);
    }
}
