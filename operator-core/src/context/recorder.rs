//! Sends a term's Events, one at a time and apart from its hooks, which therefore never wait for one.

use std::{convert::Infallible, time::Instant};

use k8s_openapi::{api::core::v1::Event, apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::{Notify, watch};

use super::event_log::{EventLog, Happening, Series};
use crate::{
    client::api::{Api, Call, Patch, Request},
    clock::now,
    fence::Fence,
    vocabulary::{key::ObjectKey, kind::KindInfo},
};

#[derive(Default)]
pub(crate) struct Recorder {
    log: Mutex<EventLog>,
    bell: Notify,
    is_busy: watch::Sender<bool>,
}

impl Recorder {
    pub(crate) fn record(&self, happening: Happening) {
        let mut log = self.log.lock();
        log.record(now(), happening);
        self.is_busy.send_replace(true);
        self.bell.notify_one();
    }

    pub(crate) fn is_busy(&self) -> bool {
        *self.is_busy.borrow()
    }

    /// Ends when no Event is due or on its way.
    pub(crate) async fn drained(&self) {
        let _ = self.is_busy.subscribe().wait_for(|is_busy| !is_busy).await;
    }

    pub(crate) async fn publish(&self, api: &dyn Api, fence: &Fence) -> Infallible {
        let (salt, mut has_complained) = (fastrand::u64(..), false);
        loop {
            let series = match self.next() {
                Ok(series) => series,
                Err(None) => {
                    self.bell.notified().await;
                    continue;
                }
                Err(Some(due)) => {
                    let _ = tokio::time::timeout_at(due.into(), self.bell.notified()).await;
                    continue;
                }
            };
            api.admit().await;
            let Some(timeout) = fence.write_timeout() else { continue };
            let request = request_for(&series, salt);
            if let Err(failure) = api.send(&request, timeout).await
                && !std::mem::replace(&mut has_complained, true)
            {
                tracing::warn!("{}. Events that fail are dropped", request.error(&failure));
            }
        }
    }

    /// An Event that is due, or else when one will be.
    fn next(&self) -> Result<Series, Option<Instant>> {
        let mut log = self.log.lock();
        let next = log.take(now()).ok_or(log.next_due());
        self.is_busy.send_replace(next.is_ok());
        next
    }
}

/// An apply serves for the first and for each repeat, even if the server has dropped the Event since.
fn request_for(series: &Series, salt: u64) -> Request {
    let Happening { kind, key, uid, reporter, is_warning, reason, note } = &*series.happening;
    let prefix = key.name().get(..key.name().floor_char_boundary(200)).unwrap_or_default();
    let name = format!("{prefix}.{:016x}", salt.wrapping_add(series.number));
    let place = ObjectKey::new(key.namespace().or(Some("default")), &name);
    let time = |at: Instant| Timestamp::now().checked_sub(now().duration_since(at)).ok().map(Time);
    let event = json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": name, "namespace": place.namespace()},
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
        ..Request::new(Call::Patch(Patch::Apply(event)), &KindInfo::of::<Event>(), &place)
    }
}
