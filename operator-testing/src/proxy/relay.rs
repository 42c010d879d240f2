//! Passes each request on to the API server, and applies any fault that matches the request.

use std::{collections::HashMap, sync::Arc};

use bytes::Bytes;
use futures::StreamExt;
use http::{Response, StatusCode, header, request::Parts};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::Frame;
use operator_core::{
    Verb,
    inspection::{Description, OUTSIDE_REFUSAL},
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep, sleep_until},
};
use tokio_util::{
    codec::{FramedRead, LinesCodec},
    io::StreamReader,
    sync::{CancellationToken, DropGuard},
    task::{AbortOnDropHandle, TaskTracker},
};

use super::{Traffic, faults::Fault, requests::Request};
use crate::naming::text_at;

/// An error from the relay. Returning one closes the client's connection.
pub(crate) type Broken = Box<dyn std::error::Error + Send + Sync>;
pub(crate) type Body = UnsyncBoxBody<Bytes, Broken>;

/// Phrases that mark a 403 as a missing RBAC right, as opposed to a refusal by a quota or an admission policy.
const MISSING_RIGHT: [&str; 3] = [" resource \"", "ownerRef", "attempting to grant RBAC permissions"];

pub(crate) struct Relay {
    traffic: Arc<Traffic>,
    upstream: kube::Client,
    /// The number of the replica, or 0 for another client.
    sender: usize,
    /// The namespace and the name of the replica's lock.
    lock: Option<(String, String)>,
    pub(super) severed: CancellationToken,
    /// Tracks the writes that are in flight to the API server.
    pub(super) writes: TaskTracker,
    /// The faults on the outside calls that have begun, by each call's position in the log.
    outside_calls: Mutex<HashMap<usize, (Fault, CancellationToken)>>,
}

impl Relay {
    pub(crate) fn new(
        traffic: Arc<Traffic>,
        upstream: kube::Client,
        replica: Option<(usize, &Description)>,
    ) -> Self {
        let lock = replica.and_then(|(_, operator)| {
            Some((operator.namespace.clone(), operator.lock.as_ref()?.name.clone()))
        });
        let (sender, (severed, writes, outside_calls)) =
            (replica.map_or(0, |(number, _)| number), Default::default());
        Self { traffic, upstream, sender, lock, severed, writes, outside_calls }
    }

    /// The relay to a member cluster, which the replicas share since they share its Secret.
    pub(crate) fn for_all_replicas(traffic: Arc<Traffic>, upstream: kube::Client) -> Self {
        Self { sender: usize::MAX, ..Self::new(traffic, upstream, None) }
    }

    pub(crate) async fn pass<B>(self: Arc<Self>, request: http::Request<B>) -> Result<Response<Body>, Broken>
    where
        B: hyper::body::Body<Error: Into<Broken>>,
    {
        let (head, body) = request.into_parts();
        let body = body.collect().await.map_err(Into::into)?.to_bytes();
        let request = self.describe(&head, &body);
        self.pass_described(request, head, body).await
    }

    pub(crate) fn describe(&self, head: &Parts, body: &[u8]) -> Request {
        Request::new(head, body, self.sender, self.lock.as_ref())
    }

    /// `request` is what [`describe`](Self::describe) returns for `head` and `body`.
    pub(crate) async fn pass_described(
        self: Arc<Self>,
        request: Request,
        mut head: Parts,
        body: Bytes,
    ) -> Result<Response<Body>, Broken> {
        if let Some(ticket) = request.parameter("end").filter(|_| request.is_outside_call()) {
            return self.end_outside_call(ticket.parse()?).await;
        }
        let position = self.traffic.record(&request);
        let token = head
            .headers
            .get(header::AUTHORIZATION)
            .and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
        if self.traffic.revoked.lock().iter().any(|revoked| Some(revoked.as_str()) == token) {
            return Ok(json_reply(401, &injected(401))?);
        }
        let expiry = (request.verb == Verb::Watch).then(|| self.traffic.open_watch(position));
        if let Some(gun) = self
            .traffic
            .starting_gun
            .get()
            .filter(|_| self.sender == 1 && (request.is_work() || request.is_outside_call()))
        {
            gun.cancelled().await;
        }
        // Count the request as in flight before a fault can match it, so that a sweep that crashes the client because
        // of the fault waits for this write.
        let passing = self.writes.token();
        let rule = self.traffic.faults.strike(&request, |_| true);
        let fault = rule.as_ref().map(|rule| rule.fault);
        let lifted = rule.map(|rule| rule.lifted.clone()).unwrap_or_default();
        match fault {
            Some(Fault::Stall) => lifted.cancelled().await,
            Some(Fault::Refuse(code)) => {
                let mut refusal = json_reply(code, &injected(code))?;
                refusal.headers_mut().extend((code == 429).then_some((header::RETRY_AFTER, 2.into())));
                return Ok(refusal);
            }
            _ => {}
        }
        if self.severed.is_cancelled() && !matches!(fault, Some(Fault::StallReply)) {
            return std::future::pending().await;
        }

        if request.is_outside_call() {
            if let Some(Fault::DelayRequest(delay)) = fault {
                sleep(delay).await;
            }
            self.outside_calls.lock().extend(fault.map(|fault| (position, (fault, lifted))));
            return Ok(json_reply(200, &json!(position))?);
        }

        head.headers.remove(header::HOST);
        let forward = self.clone().forward(http::Request::from_parts(head, body.into()), position, fault);
        // Forward in a separate task, so that the request reaches the API server even if the client disconnects.
        let forwarded =
            if request.verb.is_read() { tokio::spawn(forward) } else { self.writes.spawn(forward) };
        drop(passing);
        let reply = forwarded.await??;
        match fault {
            Some(Fault::LoseReply) => return Err("the reply is lost on purpose".into()),
            Some(Fault::StallReply) => lifted.cancelled().await,
            Some(Fault::DelayReply(delay)) if request.verb != Verb::Watch => sleep(delay).await,
            _ => {}
        }
        let expiry = expiry.filter(|_| reply.status().is_success());
        Ok(reply.map(|body| match expiry {
            Some(expiry) => self.events(request, body, expiry),
            None => body.map_err(Broken::from).boxed_unsync(),
        }))
    }

    /// Applies the fault on the reply of an outside call, which the operator has just made.
    async fn end_outside_call(&self, position: usize) -> Result<Response<Body>, Broken> {
        if let Some(call) = self.traffic.log.lock().get_mut(position) {
            call.answer = Some((200, Instant::now().into_std()));
        }
        let fault = self.outside_calls.lock().remove(&position);
        match fault {
            Some((Fault::LoseReply, _)) => return Err("the reply is lost on purpose".into()),
            Some((Fault::StallReply, lifted)) => lifted.cancelled().await,
            Some((Fault::DelayReply(delay), _)) => sleep(delay).await,
            _ => {}
        }
        Ok(json_reply(200, &Value::Null)?)
    }

    async fn forward(
        self: Arc<Self>,
        request: http::Request<kube::client::Body>,
        position: usize,
        fault: Option<Fault>,
    ) -> kube::Result<Response<kube::client::Body>> {
        if let Some(Fault::DelayRequest(delay)) = fault {
            sleep(delay).await;
        }
        let sent = Instant::now().into_std();
        let (head, mut body) = self.upstream.send(request).await?.into_parts();
        if head.status == StatusCode::FORBIDDEN {
            let bytes = body.collect_bytes().await?;
            let status = serde_json::from_slice(&bytes).unwrap_or_default();
            let message = text_at(&status, "/message");
            let counts = self.sender > 0 && *self.traffic.trusted_from.lock() < Some(sent);
            if counts && MISSING_RIGHT.iter().any(|words| message.contains(words)) {
                self.traffic.denials.lock().push(message.to_owned());
            }
            body = bytes.into();
        }
        if let Some(request) = self.traffic.log.lock().get_mut(position) {
            request.answer = Some((head.status.as_u16(), Instant::now().into_std()));
        }
        Ok(Response::from_parts(head, body))
    }

    /// Relays the events of a watch. Each event is subject to the faults that are active when it arrives.
    fn events(
        self: Arc<Self>,
        request: Request,
        body: kube::client::Body,
        (expiry, open): (CancellationToken, DropGuard),
    ) -> Body {
        let (arrived, arrivals) = mpsc::unbounded_channel();
        let reader = AbortOnDropHandle::new(tokio::spawn(async move {
            let bytes = body.map_err(std::io::Error::other).into_data_stream();
            let mut lines = FramedRead::new(StreamReader::new(bytes), LinesCodec::new());
            while let Some(Ok(line)) = lines.next().await {
                let _ = arrived.send((Instant::now(), line));
            }
        }));
        let watch = OpenWatch { relay: self, request, arrivals, expiry, _open: open, _reader: reader };
        lines_body(futures::stream::unfold(Some(watch), |watch| async {
            let mut watch = watch?;
            let expiry = watch.expiry.clone();
            tokio::select! {
                biased;
                () = expiry.cancelled() => Some((json!({"type": "ERROR", "object": injected(410)}).to_string(), None)),
                line = watch.next_line() => Some((line?, Some(watch))),
            }
        }))
    }
}

struct OpenWatch {
    relay: Arc<Relay>,
    request: Request,
    arrivals: mpsc::UnboundedReceiver<(Instant, String)>,
    expiry: CancellationToken,
    _open: DropGuard,
    _reader: AbortOnDropHandle<()>,
}

impl OpenWatch {
    async fn next_line(&mut self) -> Option<String> {
        let arrival = self.arrivals.recv().await;
        let holds_events = |fault| matches!(fault, Fault::Stall | Fault::StallReply | Fault::DelayReply(_));
        if let Some(rule) = self.relay.traffic.faults.strike(&self.request, holds_events) {
            match (rule.fault, &arrival) {
                (Fault::DelayReply(delay), Some((at, _))) => sleep_until(*at + delay).await,
                (Fault::DelayReply(_), None) => {}
                _ => rule.lifted.cancelled().await,
            }
        }
        arrival.map(|(_, line)| line)
    }
}

pub(crate) fn injected(code: u16) -> Value {
    let reason = StatusCode::from_u16(code).ok().and_then(|code| code.canonical_reason()).unwrap_or_default();
    status(code, &reason.replace(' ', ""), &format!("{reason}, {OUTSIDE_REFUSAL}"))
}

fn status(code: u16, reason: &str, message: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Status", "status": "Failure", "code": code, "reason": reason, "message": message})
}

pub(crate) fn json_reply(code: u16, body: &Value) -> http::Result<Response<Body>> {
    let body = Full::from(serde_json::to_vec(body).unwrap_or_default()).map_err(Broken::from).boxed_unsync();
    Response::builder().status(code).header(header::CONTENT_TYPE, "application/json").body(body)
}

pub(crate) fn lines_body(lines: impl futures::Stream<Item = String> + Send + 'static) -> Body {
    StreamBody::new(lines.map(|line| Ok(Frame::data(Bytes::from(line + "\n"))))).boxed_unsync()
}
