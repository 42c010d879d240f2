//! One queue: which key runs next, with debouncing, timers and bounded concurrency.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use super::ready::{self, Priority, ReadyKeys};
use crate::types::{Backoff, Cause, HashMap, LONGEST_DELAY, ObjectKey};

#[derive(Clone, Copy, Debug)]
pub(crate) struct QueueSettings {
    pub(crate) concurrency: usize,
    /// A woken key runs once no further wake-up has come for this long.
    pub(crate) debounce: Duration,
    /// A woken key runs at most this long after its first wake-up, even if the debounce has not ended.
    pub(crate) max_wait: Duration,
}

/// A key that has been taken from the queue to run. The item must be returned through [`WorkQueue::finish`].
#[derive(Clone, Debug)]
pub(crate) struct WorkItem {
    pub(crate) key: ObjectKey,
    pub(crate) cause: Cause,
    /// Whether the run has other causes besides `cause`.
    pub(crate) has_other_causes: bool,
    pub(crate) attempt: u32,
    pub(crate) first_pass: bool,
    /// Whether a test has asked for this run ahead of its time.
    pub(crate) is_hurried: bool,
    /// How long the key had been due when it started.
    pub(crate) waited: Duration,
}

/// How many keys a queue has in each state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Load {
    /// The keys that are due and have not started yet.
    pub(crate) due: usize,
    /// The keys that wait for a debounce, a backoff or a timer.
    pub(crate) waiting: usize,
    pub(crate) running: usize,
    /// The keys of the first pass that have not succeeded yet.
    pub(crate) unproven: usize,
}

/// The state of one key in its queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum KeyState {
    AtRest,
    WaitsUntil(Instant),
    Due,
    Running,
}

/// When a key runs again after a run, unless something wakes the key sooner.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Requeue {
    /// The run succeeded. If there is a delay, the key runs again after that delay.
    AfterSuccess(Option<Duration>),
    /// The run succeeded, but postponed a write. The key is retried after this delay, and no failure is counted.
    ForPostponedWrite(Duration),
    WithBackoff(Backoff),
    /// The run failed, and is not retried. If there is a delay, the key runs again after it, as after a success.
    AfterPermanentError(Option<Duration>),
    /// The run was interrupted or never began, so the key is due again at once.
    Immediately,
}

#[derive(Clone, Copy, Debug, Default)]
enum Location {
    #[default]
    Nowhere,
    Waiting(Instant),
    Ready(ready::ReadyPosition),
    Running,
}

/// The wake-ups since the key last started.
struct Woken {
    cause: Cause,
    has_other_causes: bool,
    first: Instant,
    last: Instant,
}

#[derive(Default)]
struct KeySlot {
    place: Location,
    woken: Option<Box<Woken>>,
    timer: Option<(Instant, Cause)>,
    /// The timer that a second pass has replaced. It is restored afterwards, so that the pass does not delay it.
    displaced: Option<Instant>,
    failures: u32,
    /// How many of the failed runs started early because a test ended their backoff. These do not lengthen the backoff.
    hurries: u32,
    first_pass: bool,
}

impl KeySlot {
    /// A key that fails in the first pass goes to the end of that pass, so that it cannot keep other keys waiting.
    fn priority(&self) -> Priority {
        match self.timer {
            _ if self.woken.is_some() => Priority::Live,
            Some((_, Cause::Timer)) => Priority::Timer,
            Some((_, Cause::Retry)) if !self.first_pass => Priority::Live,
            _ => Priority::Pass,
        }
    }

    fn next_delay(&self, backoff: Backoff) -> Duration {
        backoff.delay(self.failures.saturating_sub(self.hurries).saturating_add(1))
    }
}

pub(crate) struct WorkQueue {
    settings: QueueSettings,
    /// Holds only the keys that wait, run or have failed. An idle key uses no memory. A slot is boxed, since a first pass
    /// makes the table large, and the table cannot shrink until the pass is over.
    slots: HashMap<ObjectKey, Box<KeySlot>>,
    waiting: BTreeSet<(Instant, ObjectKey)>,
    ready: ReadyKeys,
    running: usize,
    unproven: usize,
    /// How many keys have fallen due since [`take_adds`](Self::take_adds).
    adds: u64,
}

impl WorkQueue {
    pub(crate) fn new(settings: QueueSettings) -> Self {
        let (slots, waiting, ready) = Default::default();
        Self { settings, slots, waiting, ready, running: 0, unproven: 0, adds: 0 }
    }

    /// Adds `key` to the pass that follows init. A key that is failing keeps its backoff.
    pub(crate) fn seed(&mut self, now: Instant, key: ObjectKey) {
        let slot = self.slots.entry(key.clone()).or_default();
        self.unproven += usize::from(!std::mem::replace(&mut slot.first_pass, true));
        if slot.failures == 0 {
            slot.timer = Some((now, Cause::FirstPass));
            self.place(now, key);
        }
    }

    /// Runs `key` once more, at once, though nothing has changed. A key that is failing is left alone.
    pub(crate) fn revisit(&mut self, now: Instant, key: ObjectKey) {
        let slot = self.slots.entry(key.clone()).or_default();
        if slot.failures == 0 {
            slot.displaced = slot.timer.replace((now, Cause::SecondPass)).map(|(due, _)| due);
            self.place(now, key);
        }
    }

    /// Cuts short the backoff of every key.
    pub(crate) fn hurry(&mut self, now: Instant) {
        for key in Vec::from_iter(self.retries().map(|(key, _)| key.clone())) {
            self.slots.entry(key.clone()).and_modify(|slot| {
                let replaced = slot.timer.replace((now, Cause::Retry));
                slot.hurries += u32::from(replaced.is_some_and(|(due, _)| due > now));
            });
            self.place(now, key);
        }
    }

    /// The keys that wait for a retry, each with its number of consecutive failures.
    pub(crate) fn retries(&self) -> impl Iterator<Item = (&ObjectKey, u32)> {
        let waiting = self.slots.iter().filter(|(_, slot)| matches!(slot.timer, Some((_, Cause::Retry))));
        waiting.map(|(key, slot)| (key, slot.failures))
    }

    /// How long `key`, which is running, would wait if it failed.
    pub(crate) fn next_delay(&self, key: &ObjectKey, backoff: Backoff) -> Option<Duration> {
        Some(self.slots.get(key)?.next_delay(backoff))
    }

    pub(crate) fn timer_of(&self, key: &ObjectKey) -> Option<Instant> {
        Some(self.slots.get(key)?.timer.as_ref()?.0)
    }

    /// Wakes `key`. `at` is when the cause arose, and may be earlier than the `at` of a previous call.
    pub(crate) fn wake(&mut self, at: Instant, key: ObjectKey, cause: Cause) {
        match &mut self.slots.entry(key.clone()).or_default().woken {
            Some(woken) => {
                woken.has_other_causes |= woken.cause != cause;
                (woken.first, woken.last) = (woken.first.min(at), woken.last.max(at));
            }
            none => *none = Some(Box::new(Woken { cause, has_other_causes: false, first: at, last: at })),
        }
        self.place(at, key);
    }

    /// Starts the next due key whose priority is `least` or higher, if the queue is below its concurrency limit.
    pub(crate) fn start(&mut self, now: Instant, least: Priority) -> Option<WorkItem> {
        while let Some((_, key)) = self.waiting.first().filter(|(due, _)| *due <= now).cloned() {
            self.place(now, key);
        }
        if self.running >= self.settings.concurrency {
            return None;
        }
        let key = self.ready.choose(least)?;
        self.start_key(now, key)
    }

    /// Starts `key`, whether or not it is due, unless it is running.
    pub(crate) fn start_key(&mut self, now: Instant, key: ObjectKey) -> Option<WorkItem> {
        let slot = self.slots.entry(key.clone()).or_default();
        let mut due_at = now;
        match slot.place {
            Location::Running => return None,
            Location::Ready(place) => due_at = self.ready.remove(place).unwrap_or(now),
            Location::Waiting(due) => drop(self.waiting.remove(&(due, key.clone()))),
            Location::Nowhere => {}
        }
        let timer = slot.timer.take().filter(|(due, _)| *due <= now).map(|(_, cause)| cause);
        let is_hurried = slot.hurries > 0 && timer == Some(Cause::Retry);
        let (cause, has_other_causes) = match slot.woken.take() {
            Some(woken) => (woken.cause, woken.has_other_causes || timer.is_some()),
            None => (timer.unwrap_or(Cause::Outside), false),
        };
        slot.place = Location::Running;
        self.running += 1;
        let attempt = slot.failures.saturating_add(1);
        Some(WorkItem {
            key,
            cause,
            has_other_causes,
            attempt,
            first_pass: slot.first_pass,
            is_hurried,
            waited: now.saturating_duration_since(due_at),
        })
    }

    pub(crate) fn finish(&mut self, now: Instant, item: &WorkItem, requeue: Requeue) {
        let Some(slot) = self.slots.get_mut(&item.key) else { return };
        self.running -= 1;
        slot.place = Location::Nowhere;
        let displaced = slot.displaced.take().filter(|_| item.cause == Cause::SecondPass);
        match requeue {
            Requeue::AfterSuccess(delay) => {
                self.unproven -= usize::from(std::mem::take(&mut slot.first_pass));
                (slot.failures, slot.hurries) = (0, 0);
                let due = delay.map(|delay| now + delay.min(LONGEST_DELAY));
                slot.timer = due.into_iter().chain(displaced).min().map(|due| (due, Cause::Timer));
            }
            Requeue::ForPostponedWrite(delay) => {
                self.unproven -= usize::from(std::mem::take(&mut slot.first_pass));
                (slot.failures, slot.hurries, slot.timer) = (0, 0, Some((now + delay, Cause::Retry)));
            }
            Requeue::WithBackoff(backoff) => {
                slot.timer = Some((now + slot.next_delay(backoff), Cause::Retry));
                slot.failures = item.attempt;
            }
            Requeue::AfterPermanentError(delay) => {
                slot.timer = delay.map(|delay| (now + delay.min(LONGEST_DELAY), Cause::Timer));
                slot.failures = item.attempt;
            }
            Requeue::Immediately => slot.timer = Some((now, item.cause.clone())),
        }
        self.place(now, item.key.clone());
    }

    pub(crate) fn is_woken(&self, key: &ObjectKey) -> bool {
        self.slots.get(key).is_some_and(|slot| slot.woken.is_some())
    }

    pub(crate) fn concurrency(&self) -> usize {
        self.settings.concurrency
    }

    pub(crate) fn load(&self) -> Load {
        Load {
            due: self.ready.len(),
            waiting: self.waiting.len(),
            running: self.running,
            unproven: self.unproven,
        }
    }

    /// The state of `key`, and its number of consecutive failures.
    pub(crate) fn state_of(&self, key: &ObjectKey) -> (KeyState, u32) {
        let Some(slot) = self.slots.get(key) else { return (KeyState::AtRest, 0) };
        let position = match slot.place {
            Location::Nowhere => KeyState::AtRest,
            Location::Waiting(due) => KeyState::WaitsUntil(due),
            Location::Ready(..) => KeyState::Due,
            Location::Running => KeyState::Running,
        };
        (position, slot.failures)
    }

    pub(crate) fn take_adds(&mut self) -> u64 {
        std::mem::take(&mut self.adds)
    }

    /// The earliest time at which a waiting key becomes due.
    pub(crate) fn next_due(&self) -> Option<Instant> {
        self.waiting.first().map(|(due, _)| *due)
    }

    /// Whether a key runs, or will run for a reason other than a timer.
    pub(crate) fn is_busy(&self) -> bool {
        self.running > 0 || self.ready.len() > 0 || self.slots.values().any(|slot| slot.woken.is_some())
    }

    /// Moves `key` to the ready keys or the waiting keys, according to its wake-ups and timer, or forgets it if idle.
    fn place(&mut self, now: Instant, key: ObjectKey) {
        let Some(slot) = self.slots.get_mut(&key) else { return };
        let priority = slot.priority();
        let due_since = match slot.place {
            Location::Running => return,
            Location::Ready(place) if place.priority <= priority => return,
            Location::Ready(place) => self.ready.remove(place),
            Location::Waiting(due) => {
                self.waiting.remove(&(due, key.clone()));
                None
            }
            Location::Nowhere => None,
        };
        let QueueSettings { debounce, max_wait, .. } = self.settings;
        let settled = slot.woken.as_ref().map(|woken| (woken.last + debounce).min(woken.first + max_wait));
        match settled.into_iter().chain(slot.timer.as_ref().map(|(due, _)| *due)).min() {
            Some(due) if due <= now || due_since.is_some() => {
                self.adds += u64::from(due_since.is_none());
                slot.place = Location::Ready(self.ready.add(priority, key, due_since.unwrap_or(now)));
            }
            Some(due) => {
                slot.place = Location::Waiting(due);
                self.waiting.insert((due, key));
            }
            None if slot.failures == 0 => {
                self.slots.remove(&key);
                // A first pass adds every key to the map, so free that memory afterwards.
                if self.slots.is_empty() {
                    self.slots.shrink_to(self.settings.concurrency);
                }
            }
            None => slot.place = Location::Nowhere,
        }
    }
}

#[cfg(test)]
mod tests;
