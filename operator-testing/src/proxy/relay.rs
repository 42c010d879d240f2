//! Passing one request on, with whatever fault is aimed at it.

use std::{sync::Arc, time::Instant};

use bytes::Bytes;
use futures::StreamExt;
use http::{Response, StatusCode, header};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::{Frame, Incoming};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    sync::{mpsc, watch},
    time::{sleep, sleep_until},
};
use tokio_util::{
    codec::{FramedRead, LinesCodec},
    io::StreamReader,
    task::AbortOnDropHandle,
};

use super::{
    faults::{Fault, Faults},
    requests::{Request, Verb},
};

/// An error closes the client's connection.
type Broken = Box<dyn std::error::Error + Send + Sync>;
type Body = UnsyncBoxBody<Bytes, Broken>;

pub(super) struct Relay {
    upstream: kube::Client,
    pub(super) faults: Faults,
    pub(super) log: Mutex<Vec<Request>>,
    pub(super) expiries: watch::Sender<()>,
}

impl Relay {
    pub(super) fn new(upstream: kube::Client) -> Self {
        Self {
            upstream,
            faults: Faults::default(),
            log: Mutex::default(),
            expiries: watch::Sender::default(),
        }
    }

    pub(super) async fn pass(
        self: Arc<Self>,
        request: http::Request<Incoming>,
    ) -> Result<Response<Body>, Broken> {
        let (mut head, body) = request.into_parts();
        let body = body.collect().await?.to_bytes();
        let request = Request::new(&head, &body);
        let expiry = self.expiries.subscribe();
        let position = {
            let mut log = self.log.lock();
            log.push(request.clone());
            log.len() - 1
        };
        let rule = self.faults.strike(&request, |_| true);
        let fault = rule.as_ref().map(|rule| rule.fault);
        let lifted = rule.map(|rule| rule.lifted.clone()).unwrap_or_default();
        match fault {
            Some(Fault::Stall) => lifted.cancelled().await,
            Some(Fault::Refuse(code)) => {
                let refusal = Full::from(status(code).to_string()).map_err(Broken::from).boxed_unsync();
                let reply = Response::builder().status(code).header(header::CONTENT_TYPE, "application/json");
                let reply = if code == 429 { reply.header(header::RETRY_AFTER, "2") } else { reply };
                return Ok(reply.body(refusal)?);
            }
            _ => {}
        }

        head.headers.remove(header::HOST);
        let relay = self.clone();
        // In a task of its own, so that a request that is on its way arrives whatever the client does.
        let forwarded = tokio::spawn(async move {
            if let Some(Fault::DelayRequest(delay)) = fault {
                sleep(delay).await;
            }
            let reply = relay.upstream.send(http::Request::from_parts(head, body.into())).await?;
            if let Some(request) = relay.log.lock().get_mut(position) {
                request.answer = Some((reply.status().as_u16(), Instant::now()));
            }
            Ok::<_, kube::Error>(reply)
        });
        let reply = forwarded.await??;
        match fault {
            Some(Fault::LoseReply) => return Err("the reply is lost on purpose".into()),
            Some(Fault::StallReply) => lifted.cancelled().await,
            Some(Fault::DelayReply(delay)) if request.verb != Verb::Watch => sleep(delay).await,
            _ => {}
        }
        let is_stream = request.verb == Verb::Watch && reply.status().is_success();
        Ok(reply.map(|body| {
            if is_stream {
                self.events(request, body, expiry)
            } else {
                body.map_err(Broken::from).boxed_unsync()
            }
        }))
    }

    /// The events of a watch, each subject to the faults that are in force when it comes.
    fn events(
        self: Arc<Self>,
        request: Request,
        body: kube::client::Body,
        expiry: watch::Receiver<()>,
    ) -> Body {
        let (arrived, arrivals) = mpsc::unbounded_channel();
        let reader = AbortOnDropHandle::new(tokio::spawn(async move {
            let bytes = body.map_err(std::io::Error::other).into_data_stream();
            let mut lines = FramedRead::new(StreamReader::new(bytes), LinesCodec::new());
            while let Some(Ok(line)) = lines.next().await {
                let _ = arrived.send((Instant::now(), line));
            }
        }));
        let watch = OpenWatch { relay: self, request, arrivals, expiry, _reader: reader };
        let lines = futures::stream::unfold(Some(watch), |watch| async {
            let mut watch = watch?;
            let mut expiry = watch.expiry.clone();
            tokio::select! {
                biased;
                Ok(()) = expiry.changed() => Some((json!({"type": "ERROR", "object": status(410)}).to_string(), None)),
                line = watch.next_line() => Some((line?, Some(watch))),
            }
        });
        StreamBody::new(lines.map(|line| Ok(Frame::data(Bytes::from(line + "\n"))))).boxed_unsync()
    }
}

struct OpenWatch {
    relay: Arc<Relay>,
    request: Request,
    arrivals: mpsc::UnboundedReceiver<(Instant, String)>,
    expiry: watch::Receiver<()>,
    _reader: AbortOnDropHandle<()>,
}

impl OpenWatch {
    async fn next_line(&mut self) -> Option<String> {
        let arrival = self.arrivals.recv().await;
        let holds_events = |fault| matches!(fault, Fault::Stall | Fault::StallReply | Fault::DelayReply(_));
        if let Some(rule) = self.relay.faults.strike(&self.request, holds_events) {
            match (rule.fault, &arrival) {
                (Fault::DelayReply(delay), Some((at, _))) => sleep_until((*at + delay).into()).await,
                (Fault::DelayReply(_), None) => {}
                _ => rule.lifted.cancelled().await,
            }
        }
        arrival.map(|(_, line)| line)
    }
}

fn status(code: u16) -> Value {
    let reason = StatusCode::from_u16(code).ok().and_then(|code| code.canonical_reason()).unwrap_or_default();
    json!({
        "apiVersion": "v1", "kind": "Status", "status": "Failure", "code": code,
        "reason": reason.replace(' ', ""), "message": format!("{reason}, injected by the proxy"),
    })
}
