//! The objects that were deleted lately, and those over which another writer fights. No cache shows either.

use std::{
    collections::VecDeque,
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use super::trace::cut_error;
use crate::types::{KindInfo, ObjectKey};

const MAX_DELETIONS: usize = 1000;
const MAX_FIGHTS: usize = 100;

/// A fight that goes on is reported again at least every 30 s.
const FIGHT_OVER_AFTER: Duration = Duration::from_secs(75);

/// One object, in any version of its kind.
#[derive(Clone, Debug)]
pub(crate) struct ObjectName {
    pub(crate) kind: Arc<KindInfo>,
    pub(crate) key: ObjectKey,
    /// The member cluster that the object is in.
    pub(crate) member: Option<Arc<str>>,
}

impl ObjectName {
    pub(crate) fn is_of(&self, kind: &KindInfo) -> bool {
        self.kind.kind == kind.kind && self.kind.group == kind.group
    }
}

impl PartialEq for ObjectName {
    fn eq(&self, other: &Self) -> bool {
        self.key == other.key && self.is_of(&other.kind) && self.member == other.member
    }
}

impl fmt::Display for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind.kind, self.key)?;
        self.member.iter().try_for_each(|member| write!(f, " in the cluster {member}"))
    }
}

#[derive(Clone)]
pub(crate) struct Deletion {
    pub(crate) object: ObjectName,
    pub(crate) at: Instant,
    /// Whether the cache has selectors, so that the object may only have stopped matching them.
    pub(crate) is_uncertain: bool,
}

#[derive(Clone)]
pub(crate) struct Fight {
    pub(crate) object: ObjectName,
    pub(crate) owner: Option<ObjectName>,
    pub(crate) note: String,
    pub(crate) at: Instant,
}

#[derive(Default)]
pub(crate) struct Incidents {
    deletions: VecDeque<Deletion>,
    fights: VecDeque<Fight>,
}

impl Incidents {
    /// Each term and each cache of the kind reports the same deletion, one right after the other.
    pub(crate) fn add_deletion(&mut self, deletion: Deletion) {
        self.deletions.pop_front_if(|last| last.object == deletion.object);
        self.deletions.push_front(deletion);
        self.deletions.truncate(MAX_DELETIONS);
    }

    pub(crate) fn add_fight(&mut self, fight: Fight) {
        self.fights.retain(|earlier| earlier.object != fight.object);
        self.fights.push_front(Fight { note: cut_error(&fight.note), ..fight });
        self.fights.truncate(MAX_FIGHTS);
    }

    /// Newest first.
    pub(crate) fn deletions(&self) -> impl Iterator<Item = &Deletion> {
        self.deletions.iter()
    }

    pub(crate) fn fights(&self, now: Instant) -> impl Iterator<Item = &Fight> {
        self.fights.iter().filter(move |fight| now.saturating_duration_since(fight.at) < FIGHT_OVER_AFTER)
    }
}
