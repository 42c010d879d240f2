//! [`ApiClient`], which builds and sends HTTP requests and turns error responses into a [`Failure`].

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures::TryStreamExt;
use http::{Method, Response, StatusCode, header, response::Parts};
use http_body_util::BodyExt;
use kube::{
    client::Body,
    core::{Status, response::StatusDetails},
};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::time::timeout_at;

use super::{
    api::{BodyChunks, Call, Failure, Patch, Request},
    encoding,
    overlay::{Overlay, check_harmless},
    rate_limiter::RateLimiter,
    responsiveness::Responsiveness,
    transport::{NoCredential, ReplyBody, Transport},
    warnings::Warnings,
};
use crate::{
    env::Env,
    telemetry::RequestMeter,
    types::{
        ErrorKind, KindInfo,
        error::{describe, sources},
    },
};

pub(super) const JSON: &str = "application/json";
const METADATA_LIST: &str =
    "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";
const APPLY: &str = "application/apply-patch+yaml";
const MERGE_PATCH: &str = "application/merge-patch+json";
const JSON_PATCH: &str = "application/json-patch+json";

const IN_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

#[derive(Clone)]
pub(crate) struct ApiClient {
    pub(crate) env: Env,
    pub(super) transport: Arc<Transport>,
    pub(super) rate_limiter: Arc<RateLimiter>,
    pub(super) meter: Arc<RequestMeter>,
    pub(super) warnings: Arc<Warnings>,
    /// Present in the clients with which hooks reach a member cluster.
    pub(crate) responsiveness: Option<Arc<Responsiveness>>,
    /// Asked before each request, if it is present. A request that it refuses waits until it is dropped.
    pub(crate) admits: Option<Arc<dyn Fn() -> bool + Send + Sync>>,
    /// Present during `plan`. The client then changes nothing in the cluster.
    pub(crate) overlay: Option<Arc<Overlay>>,
}

impl ApiClient {
    /// Completes when the client gets another address or other credentials, as that of a member cluster can.
    pub(crate) async fn redirected(&self) {
        self.transport.redirected().await;
    }

    async fn send_and_record(&self, request: http::Request<Body>) -> kube::Result<Response<ReplyBody>> {
        let (method, uri) = (request.method().clone(), request.uri().clone());
        let _unanswered = self.responsiveness.as_ref().map(|tracker| tracker.begin(&self.env));
        let reply = self.transport.send(request).await;
        reply.iter().for_each(|reply| self.warnings.log(&method, &uri, reply.headers()));
        self.meter.count(&method, reply.as_ref().ok().map(|reply| reply.status().as_u16()));
        reply
    }

    /// Sends a request, and returns a successful reply before its body has been read.
    pub(super) async fn open(
        &self,
        request: http::Result<http::Request<Body>>,
    ) -> Result<Response<ReplyBody>, Failure> {
        let request = request.map_err(|error| Failure::NotSent(ErrorKind::Invalid, error.to_string()))?;
        if self.overlay.is_some() {
            check_harmless(&request)?;
        }
        let reply = self.send_and_record(request).await.map_err(|error| transport_failure(&error))?;
        if reply.status().is_success() {
            return Ok(reply);
        }
        let (head, body) = reply.into_parts();
        Err(self.refusal(&head, &whole(body).await.unwrap_or_default()))
    }

    /// Converts an error response to a `Failure`. If the server is overloaded, also pauses the rate limiter.
    fn refusal(&self, head: &Parts, body: &[u8]) -> Failure {
        // A missing API group, or a proxy, answers in plain text.
        let mut status = serde_json::from_slice::<Status>(body).unwrap_or_default();
        status.code = head.status.as_u16();
        if status.message.is_empty() {
            status.message = head.status.to_string();
        }
        if let Some(seconds) =
            head.headers.get(header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok())
        {
            status.details.get_or_insert_with(no_details).retry_after_seconds = seconds;
        }
        self.meter.note_refusal(&status.message);
        let failure = Failure::Status(status.boxed());
        if failure.is_throttling() {
            let time = self.env.now() + failure.retry_after().unwrap_or(Duration::from_secs(1));
            self.rate_limiter.pause_until(time);
            self.responsiveness.iter().for_each(|tracker| tracker.note_delay(time));
        }
        failure
    }

    pub(crate) async fn exchange(
        &self,
        request: http::Result<http::Request<Body>>,
        timeout: Duration,
    ) -> Result<String, Failure> {
        let exchange = async {
            let body = self.open(request).await?.into_body();
            let body = whole(body).await.map_err(|error| transport_failure(&error))?;
            String::from_utf8(body.into()).map_err(|_| Failure::NoReply("the reply is not text".into()))
        };
        tokio::time::timeout(timeout, exchange).await.unwrap_or_else(|_| Err(no_reply_within(timeout)))
    }

    /// Waits until the rate limiter lets one more request go. A write checks the fence only after this.
    pub(crate) async fn throttle(&self) {
        if self.admits.as_ref().is_some_and(|admits| !admits()) {
            std::future::pending::<()>().await;
        }
        self.transport.prepare().await;
        self.rate_limiter.throttle(&self.env).await;
    }

    /// Sends a request that a user has built, and returns the reply before its body has been read.
    pub(crate) async fn pass(&self, request: http::Request<Body>) -> kube::Result<Response<ReplyBody>> {
        let (head, mut body) = self.send_and_record(request).await?.into_parts();
        if head.status == StatusCode::TOO_MANY_REQUESTS {
            let bytes = whole(body).await?;
            self.refusal(&head, &bytes);
            body = ReplyBody::new(Body::from(bytes));
        }
        Ok(Response::from_parts(head, body))
    }

    /// Sends `request` once, and returns the body of the reply. `timeout` is also sent to the server as a query
    /// parameter.
    pub(crate) async fn send(&self, request: &Request, timeout: Duration) -> Result<String, Failure> {
        match &self.overlay {
            Some(overlay) => Box::pin(overlay.send(self, request, timeout)).await,
            None => self.send_to_server(request, timeout).await,
        }
    }

    pub(super) async fn send_to_server(
        &self,
        request: &Request,
        timeout: Duration,
    ) -> Result<String, Failure> {
        self.exchange(http_request(request, timeout)?, timeout).await
    }

    /// Like [`send`](Self::send), but returns the body in chunks. The server applies `timeout` to the whole request,
    /// and the client applies it to each chunk.
    pub(crate) async fn stream(&self, request: &Request, timeout: Duration) -> Result<BodyChunks, Failure> {
        let reply = tokio::time::timeout(timeout, self.open(http_request(request, timeout)?)).await;
        let (reply, env) = (reply.map_err(|_| no_reply_within(timeout))??, self.env.clone());
        Ok(chunks_of(reply.into_body(), move || (env.now() + timeout, timeout)))
    }
}

pub(crate) async fn whole(body: ReplyBody) -> kube::Result<Bytes> {
    Ok(body.collect().await?.to_bytes())
}

/// Streams `body` in chunks. `deadline` returns when the next chunk is due, and the timeout to name in the error if the
/// chunk is late.
pub(super) fn chunks_of(
    body: ReplyBody,
    deadline: impl Fn() -> (Instant, Duration) + Send + 'static,
) -> BodyChunks {
    let state = (body.into_data_stream(), deadline);
    Box::pin(futures::stream::try_unfold(state, |(mut body, deadline)| async move {
        let (due, timeout) = deadline();
        let chunk = timeout_at(due.into(), body.try_next()).await.map_err(|_| no_reply_within(timeout))?;
        Ok(chunk.map_err(|error| transport_failure(&error))?.map(|chunk| (chunk, (body, deadline))))
    }))
}

fn http_request(
    Request { call, kind, key, manager, is_dry_run }: &Request,
    timeout: Duration,
) -> Result<http::Result<http::Request<Body>>, Failure> {
    let (method, content_type, body) = match call {
        Call::Get | Call::List { .. } | Call::GetSchema => (Method::GET, JSON, None),
        Call::Create(body) => (Method::POST, JSON, Some(body.to_string())),
        Call::Replace(body) => (Method::PUT, JSON, Some(body.to_string())),
        Call::Patch(patch) | Call::PatchStatus(patch) | Call::SetFinalizers(patch) => match patch {
            Patch::Apply(body) => (Method::PATCH, APPLY, Some(encoding::for_apply(body))),
            Patch::Merge(body) => (Method::PATCH, MERGE_PATCH, Some(body.to_string())),
            Patch::Json(operations) => {
                (Method::PATCH, JSON_PATCH, Some(encoding::for_json_patch(operations)))
            }
        },
        // The server ignores the query of a deletion that has a body.
        Call::Delete(body) if *is_dry_run => {
            let mut body = body.clone();
            body["dryRun"] = serde_json::json!(["All"]);
            (Method::DELETE, JSON, Some(body.to_string()))
        }
        Call::Delete(body) => (Method::DELETE, JSON, Some(body.to_string())),
    };
    let collection = collection_path(kind, key.namespace())?;
    let path = match call {
        Call::GetSchema => format!("/openapi/v3{}", group_version_path(kind)),
        Call::List { .. } | Call::Create(_) => collection,
        Call::PatchStatus(_) => format!("{collection}/{}/status", segment(key.name())?),
        _ => format!("{collection}/{}", segment(key.name())?),
    };
    let mut query = vec![("timeout", format!("{}ms", timeout.as_millis()))];
    let manager = manager.as_deref().filter(|_| method != Method::DELETE);
    query.extend(manager.map(|manager| ("fieldManager", manager.to_owned())));
    query.extend((content_type == APPLY).then(|| ("force", "true".to_owned())));
    // Without strict validation, the server drops an unknown field with only a warning. An apply is always strict.
    let is_strict = method == Method::POST || matches!(content_type, MERGE_PATCH | JSON_PATCH);
    // For an apply, validation would only parse the body a second time to look for duplicate keys, which it cannot have.
    query.extend((content_type == APPLY).then(|| ("fieldValidation", "Ignore".to_owned())));
    query.extend(is_strict.then(|| ("fieldValidation", "Strict".to_owned())));
    query.extend(is_dry_run.then(|| ("dryRun", "All".to_owned())));
    let mut accept = JSON;
    if let Call::List { source, limit, after } = call {
        query.push(("limit", limit.to_string()));
        query.extend(after.clone().map(|token| ("continue", token)));
        query.extend(source.selectors.query());
        accept = if source.metadata_only { METADATA_LIST } else { JSON };
    }
    Ok(http::Request::builder()
        .method(method)
        .uri(with_query(&path, &query))
        .header(header::ACCEPT, accept)
        .header(header::CONTENT_TYPE, content_type)
        .body(body.map_or_else(Body::empty, |body| body.into_bytes().into())))
}

fn group_version_path(kind: &KindInfo) -> String {
    format!("/{}/{}", if kind.group.is_empty() { "api" } else { "apis" }, kind.api_version)
}

pub(crate) fn collection_path(kind: &KindInfo, namespace: Option<&str>) -> Result<String, Failure> {
    let (root, plural) = (group_version_path(kind), &kind.plural);
    Ok(match namespace {
        Some(namespace) => format!("{root}/namespaces/{}/{plural}", segment(namespace)?),
        None => format!("{root}/{plural}"),
    })
}

pub(crate) fn with_query(path: &str, query: &[(&str, String)]) -> String {
    format!("{path}?{}", form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish())
}

/// Encodes a name as a path segment. A name can come from a field that anyone may fill in, so a name that no object can
/// have gives a 404 here, and never changes the request's path.
fn segment(name: &str) -> Result<String, Failure> {
    if matches!(name, "" | "." | "..") || name.contains(['/', '%']) {
        let mut status = Status::failure(&format!("no object can be called {name:?}"), "NotFound");
        status.details = Some(StatusDetails { name: format!("{name:?}"), ..no_details() });
        return Err(Failure::Status(status.with_code(404).boxed()));
    }
    Ok(utf8_percent_encode(name, IN_SEGMENT).to_string())
}

pub(super) fn no_reply_within(timeout: Duration) -> Failure {
    Failure::NoReply(format!("the API server did not answer within {:.1} s", timeout.as_secs_f64()))
}

pub(crate) fn transport_failure(error: &kube::Error) -> Failure {
    let client_error =
        sources(error).find_map(|error| error.downcast_ref::<hyper_util::client::legacy::Error>());
    // Skip the outer errors: kube's adds only its variant's name, and hyper's only the phase of the request.
    let cause = client_error.and_then(std::error::Error::source).unwrap_or(error);
    match error {
        kube::Error::Service(error) if error.is::<NoCredential>() => {
            Failure::NotSent(ErrorKind::Forbidden, error.to_string())
        }
        kube::Error::Auth(_) => Failure::NotSent(ErrorKind::Forbidden, describe(cause)),
        _ if client_error.is_some_and(|error| error.is_connect()) => {
            Failure::NotSent(ErrorKind::Unavailable, describe(cause))
        }
        _ => Failure::NoReply(describe(cause)),
    }
}

pub(super) fn no_details() -> StatusDetails {
    let (name, group, kind, uid, causes) = Default::default();
    StatusDetails { name, group, kind, uid, causes, retry_after_seconds: 0 }
}
