//! Loads the namespaces that `--watch-namespace-selector` chooses, and remembers them on the lock.

use std::{convert::Infallible, future::pending, sync::Arc};

use tokio::sync::watch;

use crate::{
    cache::{Caches, Informer, NamespaceStanding, SelectedNamespaces},
    client::ApiClient,
    election::{LeaseAnnotations, LockView, annotations::NAMESPACES},
    reflector::load::load,
};

/// The most that the names of namespaces may add to the lock, which is sent with each renewal.
const MAX_RECORD_BYTES: usize = 64 << 10;

/// Watches the Namespaces for as long as the process runs, and loads the objects of each that starts to match.
pub(crate) async fn follow(caches: Arc<Caches>, selected: Arc<SelectedNamespaces>, api: ApiClient) {
    let _holds = Vec::from_iter(caches.store(selected.store).informers.iter().map(Informer::hold));
    let stubbed = caches.declared().iter().filter(|store| store.selected_namespaces().is_some());
    let (informers, mut announced) = (caches.informers_of(stubbed.map(|store| &store.id)), 0);
    let mut updates = selected.updates.subscribe();
    loop {
        let unloaded = selected.unloaded();
        if !unloaded.is_empty() {
            load(&api, &informers, Some(&unloaded)).await;
            selected.mark_loaded(&unloaded);
        }
        let generation = selected.generation();
        let changed = selected.changed_since(std::mem::replace(&mut announced, generation));
        if !changed.is_empty() {
            log(&selected, &changed);
            caches.announce_namespaces();
        }
        selected.forget_deleted(api.env.now());
        let _ = updates.changed().await;
    }
}

fn log(selected: &SelectedNamespaces, changed: &[Arc<str>]) {
    const MAX_NAMED: usize = 10;
    for (standing, news) in [
        (NamespaceStanding::Served, "serving the namespaces that now match"),
        (
            NamespaceStanding::Retired,
            "only finalizing deleted objects in the namespaces that no longer match",
        ),
    ] {
        let names = Vec::from_iter(
            changed.iter().map(|name| &**name).filter(|name| selected.standing(name) == standing),
        );
        let (named, others) = names.split_at(names.len().min(MAX_NAMED));
        let others = if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
        if !named.is_empty() {
            tracing::info!("{news}: {}{others}", named.join(", "));
        }
    }
}

/// Takes in the lock's annotation of the namespaces that have been served.
pub(super) fn recall(caches: &Caches, annotation: Option<&str>) {
    if let Some((selected, text)) = caches.selected_namespaces().zip(annotation) {
        selected.recall(serde_json::from_str(text).unwrap_or_default());
    }
}

/// Calls [`recall`] whenever the annotation changes.
pub(super) async fn follow_the_lock(caches: &Caches, view: &watch::Sender<LockView>) -> Infallible {
    if caches.selected_namespaces().is_some() {
        let (mut view, mut last) = (view.subscribe(), None);
        while let Ok(text) =
            view.wait_for(|view| view.namespaces != last).await.map(|view| view.namespaces.clone())
        {
            recall(caches, text.as_deref());
            last = text;
        }
    }
    pending().await
}

/// Keeps that annotation up to date during a leader's term.
pub(super) async fn record(caches: &Caches, annotations: &LeaseAnnotations) -> Infallible {
    let Some(selected) = caches.selected_namespaces() else { return pending().await };
    selected.until(|| caches.store(selected.store).is_listed()).await;
    let (mut updates, mut has_warned) = (selected.updates.subscribe(), false);
    loop {
        let (mut served, mut bytes) = (selected.to_record(), 0);
        served.retain(|name, uid| {
            bytes += name.len() + uid.len() + r#""":"","#.len();
            bytes <= MAX_RECORD_BYTES
        });
        if bytes > MAX_RECORD_BYTES && !std::mem::replace(&mut has_warned, true) {
            tracing::warn!(
                "the lock has no room for the names of more namespaces. If a further one stops matching, its objects \
                 are finalized only until the replicas restart"
            );
        }
        annotations.set(NAMESPACES, serde_json::to_string(&served).ok().filter(|_| !served.is_empty()));
        let _ = updates.changed().await;
    }
}
