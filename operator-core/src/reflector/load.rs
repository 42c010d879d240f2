//! Replaces stubs with whole objects, when a shard or a namespace comes to this replica.
//!
//! The objects are listed beside the watch, which keeps running for the keys that the replica already serves.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;

use super::pages::Pages;
use crate::{
    cache::{Informer, Presence},
    client::{ApiClient, Failure},
    types::{Backoff, HashSet},
};

const BACKOFF: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(10));

/// Beyond this many namespaces, one list of the whole cluster takes the place of a list for each.
const MAX_SCOPED_LISTS: usize = 8;

/// Completes when the stores of `informers` have no stub of an object that they were to keep whole before this call.
/// If such stubs can only be in some `namespaces`, pass those.
pub(crate) async fn load(api: &ApiClient, informers: &[Arc<Informer>], namespaces: Option<&[Arc<str>]>) {
    let lists = informers.iter().flat_map(|informer| {
        let scopes = match namespaces.filter(|names| names.len() <= MAX_SCOPED_LISTS && is_watching(informer))
        {
            Some(names) => Vec::from_iter(names.iter().map(|name| Some(&**name))),
            None => vec![informer.scope.as_deref()],
        };
        scopes.into_iter().map(|namespace| load_scope(api, informer, namespace))
    });
    join_all(Vec::from_iter(lists)).await;
}

/// Whether the informer is listed, with resource versions by which a list can be merged with the watch.
fn is_watching(informer: &Informer) -> bool {
    matches!(informer.presence(), Presence::Present(_))
        && informer.stores().iter().all(|shared| {
            shared.read(|store| {
                store.progress(&informer.scope).is_some_and(|version| version.number().is_some())
            })
        })
}

async fn load_scope(api: &ApiClient, informer: &Informer, namespace: Option<&str>) {
    for failures in 1..=u32::MAX {
        if !is_watching(informer) {
            return informer.relist_while_held().await;
        }
        let Err(failure) = list(api, informer, namespace).await else { return };
        if failures == 1 {
            tracing::warn!("{}", failure.to_error(format_args!("list {informer}"), &informer.source.kind));
        }
        tokio::time::sleep(failure.retry_after().unwrap_or(BACKOFF.delay(failures))).await;
    }
}

async fn list(api: &ApiClient, informer: &Informer, namespace: Option<&str>) -> Result<(), Failure> {
    let (stores, mut listed) = (informer.stores(), HashSet::default());
    let stores = Vec::from_iter(stores.iter().filter(|shared| shared.may_have_stubs()));
    let mut pages = Pages::of(api, &informer.source, namespace, &informer.parser);
    while let Some(records) = pages.next().await? {
        for shared in &stores {
            let whole = Vec::from_iter(
                records.iter().map(|record| shared.entry(record)).filter(|entry| !entry.is_stub()),
            );
            shared.update(|store| Vec::from_iter(whole.into_iter().filter_map(|entry| store.loaded(entry))));
        }
        listed.extend(records.iter().map(|record| record.key.clone()));
    }
    // The watch may not have delivered a deletion yet.
    let version = pages.version();
    for shared in &stores {
        shared.update(|store| {
            let stubs = store.stubs(namespace).map(|entry| entry.record.clone());
            let gone =
                Vec::from_iter(stubs.filter(|stub| stub.version <= version && !listed.contains(&stub.key)));
            Vec::from_iter(gone.iter().filter_map(|stub| store.replied_gone(stub)))
        });
    }
    Ok(())
}
