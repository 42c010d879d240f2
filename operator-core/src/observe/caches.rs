//! The statistics of an informer, for the metrics and the status page.

use std::time::Instant;

use serde::Serialize;

use crate::cache::{Informer, Presence};

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct CacheFigures {
    /// The number of running watches. An informer whose kind is not served counts as zero.
    #[serde(skip)]
    pub(super) watches: usize,
    pub(super) objects: usize,
    pub(super) undecodable: usize,
    pub(super) silence_seconds: f64,
}

impl CacheFigures {
    pub(super) fn of(informer: &Informer, now: Instant) -> Self {
        let namespace = informer.scope.as_deref();
        let counts = informer.stores().into_iter().map(|shared| {
            shared.read(|store| {
                let objects =
                    if shared.informers.len() > 1 { store.stamps(namespace).count() } else { store.len() };
                (store.undecodable().filter(|entry| entry.record.key.is_within(namespace)).count(), objects)
            })
        });
        let ((undecodable, objects), is_running) =
            (counts.max().unwrap_or_default(), informer.presence() != Presence::Absent);
        let silence_seconds =
            informer.last_activity.lock().filter(|_| is_running).map_or(0.0, |at| (now - at).as_secs_f64());
        Self { watches: is_running.into(), objects, undecodable, silence_seconds }
    }

    pub(super) fn add(&mut self, other: &Self) {
        self.watches += other.watches;
        self.objects += other.objects;
        self.undecodable += other.undecodable;
        self.silence_seconds = self.silence_seconds.max(other.silence_seconds);
    }
}
