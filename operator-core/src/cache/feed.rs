//! The state of one list-and-watch loop: who needs it, and how current it is.

use std::{fmt, sync::Arc};

use tokio::sync::watch;

use super::store::Shard;
use crate::vocabulary::kind::KindInfo;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Presence {
    #[default]
    Unknown,
    /// The server does not serve the kind.
    Absent,
    /// The number changes each time that the kind comes back.
    Present(u64),
}

#[derive(Debug, Default)]
pub(crate) struct FeedState {
    pub(crate) holders: usize,
    /// How many times a fresh list was asked for.
    pub(crate) lists_wanted: u64,
    /// What `lists_wanted` was when the last complete list was requested.
    pub(crate) lists_served: u64,
    pub(crate) presence: Presence,
}

pub(crate) struct Feed {
    pub(crate) kind: Arc<KindInfo>,
    pub(crate) shard: Shard,
    pub(crate) state: watch::Sender<FeedState>,
}

impl Feed {
    pub(crate) fn new(kind: Arc<KindInfo>, shard: Shard) -> Arc<Self> {
        Arc::new(Self { kind, shard, state: watch::Sender::default() })
    }

    /// The watch runs for as long as someone holds it.
    pub(crate) fn hold(self: &Arc<Self>) -> FeedHold {
        self.state.send_modify(|state| state.holders += 1);
        FeedHold(self.clone())
    }

    pub(crate) fn presence(&self) -> Presence {
        self.state.borrow().presence
    }

    /// Asks for a list that starts no earlier than this call. The future ends when it is applied.
    pub(crate) fn relist(&self) -> impl Future<Output = ()> {
        let mut wanted = 0;
        self.state.send_modify(|state| {
            state.lists_wanted += 1;
            wanted = state.lists_wanted;
        });
        self.until(move |state| state.lists_served >= wanted)
    }

    pub(crate) async fn until(&self, condition: impl FnMut(&FeedState) -> bool) {
        // The sender is `self.state`, so the channel cannot close.
        let _ = self.state.subscribe().wait_for(condition).await;
    }
}

impl fmt::Display for Feed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.shard {
            Some(namespace) => write!(f, "{} in {namespace}", self.kind),
            None => write!(f, "{}", self.kind),
        }
    }
}

pub(crate) struct FeedHold(Arc<Feed>);

impl Drop for FeedHold {
    fn drop(&mut self) {
        self.0.state.send_modify(|state| state.holders -= 1);
    }
}
