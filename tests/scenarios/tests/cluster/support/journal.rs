//! A journal in which hooks record what they have done, with gates that let a test pause a hook.

use std::{collections::BTreeSet, sync::Arc, time::Instant};

use operator_testing::until;
use parking_lot::Mutex;
use tokio::sync::watch;

#[derive(Clone, Default)]
pub struct Journal {
    entries: Arc<Mutex<Vec<(String, Instant)>>>,
    closed: watch::Sender<BTreeSet<String>>,
}

impl Journal {
    /// Records `entry`, and returns how often it has been recorded, including this time.
    pub fn note(&self, entry: impl Into<String>) -> usize {
        let entry = entry.into();
        tracing::info!("journal: {entry}");
        self.entries.lock().push((entry.clone(), Instant::now()));
        self.times(&entry).len()
    }

    /// Records `entry` as [`note`](Self::note) does, and then waits while any closed gate is a prefix of `entry`.
    pub async fn pass(&self, entry: impl Into<String>) -> usize {
        let entry = entry.into();
        let count = self.note(&entry);
        let is_open = |closed: &BTreeSet<String>| !closed.iter().any(|gate| entry.starts_with(gate));
        self.closed.subscribe().wait_for(is_open).await.unwrap();
        count
    }

    pub fn close(&self, gate: &str) {
        self.closed.send_modify(|closed| assert!(closed.insert(gate.into())));
    }

    pub fn open(&self, gate: &str) {
        self.closed.send_modify(|closed| assert!(closed.remove(gate)));
    }

    /// The entries that start with `prefix`.
    pub fn entries(&self, prefix: &str) -> Vec<String> {
        let entries = self.entries.lock();
        entries.iter().map(|(entry, _)| entry).filter(|entry| entry.starts_with(prefix)).cloned().collect()
    }

    /// Returns the times at which exactly this entry was recorded.
    pub fn times(&self, entry: &str) -> Vec<Instant> {
        self.entries.lock().iter().filter(|(noted, _)| noted == entry).map(|(_, at)| *at).collect()
    }

    pub async fn has(&self, prefix: &str) {
        self.has_many(prefix, 1).await;
    }

    pub async fn has_many(&self, prefix: &str, count: usize) {
        let what = format!("the journal has {count} of {prefix:?}");
        until(&what, async || self.entries(prefix).len() >= count).await;
    }
}
