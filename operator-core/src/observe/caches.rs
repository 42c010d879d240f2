//! How each watch is doing.

use serde::Serialize;

use crate::cache::feed::{Feed, Presence};

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct CacheFigures {
    /// Zero if the kind is absent.
    #[serde(skip)]
    pub(super) watches: usize,
    pub(super) objects: usize,
    pub(super) undecodable: usize,
    pub(super) silence_seconds: f64,
}

impl CacheFigures {
    pub(super) fn of(feed: &Feed) -> Self {
        let namespace = feed.shard.as_deref();
        let counts = feed.stores().into_iter().map(|shared| {
            shared.read(|store| {
                let objects =
                    if shared.feeds.len() > 1 { store.entries(namespace).count() } else { store.len() };
                (store.undecodable().filter(|entry| entry.record.key.is_within(namespace)).count(), objects)
            })
        });
        let ((undecodable, objects), is_running) =
            (counts.max().unwrap_or_default(), feed.presence() != Presence::Absent);
        let silence_seconds = if is_running { feed.heard_at.lock().elapsed().as_secs_f64() } else { 0.0 };
        Self { watches: is_running.into(), objects, undecodable, silence_seconds }
    }

    pub(super) fn add(&mut self, other: &Self) {
        self.watches += other.watches;
        self.objects += other.objects;
        self.undecodable += other.undecodable;
        self.silence_seconds = self.silence_seconds.max(other.silence_seconds);
    }
}
