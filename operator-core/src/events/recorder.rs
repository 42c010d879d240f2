//! Sends a term's Events one at a time, from a separate task, so that hooks never wait for an Event to be sent.

use std::{convert::Infallible, sync::Arc, time::Instant};

use k8s_openapi::{api::core::v1::Event, apimachinery::pkg::apis::meta::v1::Time};
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::{Notify, watch};

use super::correlator::{EventCorrelator, EventKey, EventSeries, ObjectRef};
use crate::{
    client::{ApiClient, Call, Patch, Request},
    env::Env,
    fence::Fence,
    types::{KindInfo, ObjectKey},
};

pub(crate) struct Recorder {
    env: Env,
    correlator: Mutex<EventCorrelator>,
    has_events: Notify,
    is_busy: watch::Sender<bool>,
}

impl Recorder {
    pub(crate) fn new(env: Env) -> Self {
        let (correlator, has_events, is_busy) = Default::default();
        Self { env, correlator, has_events, is_busy }
    }

    pub(crate) fn record(&self, event: EventKey) {
        let mut correlator = self.correlator.lock();
        correlator.record(self.env.now(), event);
        self.is_busy.send_replace(true);
        self.has_events.notify_one();
    }

    pub(crate) fn warn(&self, object: ObjectRef, reporter: &Arc<str>, reason: &str, note: String) {
        self.record(EventKey {
            object,
            reporter: reporter.clone(),
            is_warning: true,
            reason: reason.into(),
            note,
        });
    }

    pub(crate) fn is_busy(&self) -> bool {
        *self.is_busy.borrow()
    }

    /// Completes when no Event is due or being sent.
    pub(crate) async fn drained(&self) {
        let _ = self.is_busy.subscribe().wait_for(|is_busy| !is_busy).await;
    }

    pub(crate) async fn publish(&self, api: &ApiClient, fence: &Fence) -> Infallible {
        let (salt, mut has_warned) = (self.env.random().u64(..), false);
        loop {
            let series = match self.next() {
                Ok(_) if api.overlay.is_some() => continue,
                Ok(series) => series,
                Err(None) => {
                    self.has_events.notified().await;
                    continue;
                }
                Err(Some(due)) => {
                    let _ = tokio::time::timeout_at(due.into(), self.has_events.notified()).await;
                    continue;
                }
            };
            api.throttle().await;
            let Some(timeout) = fence.write_timeout() else { continue };
            let request = request_for(&self.env, &series, salt);
            if let Err(failure) = api.send(&request, timeout).await
                && !std::mem::replace(&mut has_warned, true)
            {
                tracing::warn!("{}. Events that fail are dropped", request.error(&failure));
            }
        }
    }

    /// Returns an Event that is due. Otherwise the error holds the time when the next Event is due, if any is queued.
    fn next(&self) -> Result<EventSeries, Option<Instant>> {
        let mut correlator = self.correlator.lock();
        let next = correlator.take(self.env.now()).ok_or(correlator.next_due());
        self.is_busy.send_replace(next.is_ok());
        next
    }
}

/// Builds a server-side apply, which works for the first occurrence and for each repeat, even if the server has since
/// deleted the Event.
fn request_for(env: &Env, series: &EventSeries, salt: u64) -> Request {
    let EventKey { object: ObjectRef { kind, key, uid }, reporter, is_warning, reason, note } =
        &*series.event;
    let prefix = key.name().get(..key.name().floor_char_boundary(200)).unwrap_or_default();
    let name = format!("{prefix}.{:016x}", salt.wrapping_add(series.number));
    let event_key = ObjectKey::new(key.namespace().or(Some("default")), &name);
    let time = |at| Time(env.wall_time_at(at));
    let event = json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": name, "namespace": event_key.namespace()},
        "involvedObject": {
            "apiVersion": kind.api_version,
            "kind": *kind.kind,
            "namespace": key.namespace().unwrap_or_default(),
            "name": key.name(),
            "uid": uid,
        },
        "type": if *is_warning { "Warning" } else { "Normal" },
        "reason": reason,
        "message": note,
        "count": i32::try_from(series.count).unwrap_or(i32::MAX),
        "firstTimestamp": time(series.first),
        "lastTimestamp": time(series.last),
        "source": {"component": **reporter},
    });
    Request {
        manager: Some(reporter.clone()),
        ..Request::new(Call::Patch(Patch::Apply(event)), &KindInfo::of::<Event>(), &event_key)
    }
}
