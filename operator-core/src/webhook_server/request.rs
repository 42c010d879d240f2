//! One HTTP request to a webhook: its limits, its route, and each way of refusing it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures::future::BoxFuture;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use serde::Deserialize;
use serde_json::Value;
use tokio::{
    runtime::Handle,
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};
use tracing::instrument::WithSubscriber;

use super::meters::PathMeters;
use crate::{env::Env, types::HashMap};

/// The API server accepts 3 MiB and stores 1.5 MiB. A review has both objects, and Go escapes `<` as six bytes.
const LARGEST_BODY: usize = 32 << 20;
/// The limit on the total size of the bodies of all requests in flight.
const BODY_BUDGET: usize = 128 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(5);

/// An HTTP error response in place of a review. The API server then applies the webhook's failure policy.
pub(super) struct HttpError(pub(super) StatusCode, pub(super) String);

pub(super) type ReviewHandler =
    Arc<dyn Fn(Vec<u8>) -> BoxFuture<'static, Result<Value, HttpError>> + Send + Sync>;

pub(super) struct Route {
    pub(super) answer: ReviewHandler,
    /// Slightly shorter than the API server's timeout, so that the user sees this webhook's error message.
    pub(super) timeout: Duration,
    pub(super) meters: PathMeters,
}

pub(super) struct Routes {
    by_path: HashMap<String, Arc<Route>>,
    /// The path of `--webhook-url`, which a proxy may or may not have stripped.
    prefix: String,
    budget: Arc<Semaphore>,
    /// Whether each answer asks its client to close the connection.
    pub(super) is_draining: AtomicBool,
}

impl Routes {
    pub(super) fn new(by_path: HashMap<String, Arc<Route>>, prefix: String) -> Self {
        Self {
            by_path,
            prefix,
            budget: Arc::new(Semaphore::new(BODY_BUDGET)),
            is_draining: AtomicBool::new(false),
        }
    }

    pub(super) async fn respond(&self, env: &Env, request: Request<Incoming>) -> Response<String> {
        let (head, mut body) = request.into_parts();
        let path = head.uri.path();
        let route = self.by_path.get(path).or_else(|| self.by_path.get(path.strip_prefix(&self.prefix)?));
        let _flight = route.map(|route| route.meters.begin(env));
        let is_json = |value: &HeaderValue| value.as_bytes().starts_with(b"application/json");
        let answer = match route {
            None => Err(HttpError(
                StatusCode::NOT_FOUND,
                "there is no webhook at this path. Apply the `manifests` of this version".into(),
            )),
            Some(_) if head.method != Method::POST => {
                Err(HttpError(StatusCode::METHOD_NOT_ALLOWED, "a review must be sent with POST".into()))
            }
            Some(_) if !head.headers.get(header::CONTENT_TYPE).is_some_and(is_json) => Err(HttpError(
                StatusCode::UNSUPPORTED_MEDIA_TYPE,
                "a review must be sent as application/json".into(),
            )),
            Some(route) => self.answer(env, route, &mut body).await,
        };
        let (status, content_type, text) = match answer {
            Ok(review) => (StatusCode::OK, "application/json", review.to_string()),
            Err(HttpError(status, reason)) => {
                tracing::debug!("refusing a request to a webhook with {status}: {reason}");
                // Drain the body. Closing with unread bytes would reset the connection, and the client would not see
                // the reason.
                env.spawn(timeout(Duration::from_secs(1), async move {
                    while let Some(Ok(_)) = body.frame().await {}
                }));
                (status, "text/plain; charset=utf-8", reason + "\n")
            }
        };
        route.map(|route| route.meters.answered_with(status.as_u16()).inc());
        let mut response = Response::new(text);
        *response.status_mut() = status;
        let headers = [
            Some((header::CONTENT_TYPE, content_type)),
            (status == StatusCode::METHOD_NOT_ALLOWED).then_some((header::ALLOW, "POST")),
            (!status.is_success() || self.is_draining.load(Ordering::Relaxed))
                .then_some((header::CONNECTION, "close")),
        ];
        let headers = headers.into_iter().flatten();
        response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }

    /// Each review has a thread to itself, so that a hook which blocks holds up no other.
    async fn answer(&self, env: &Env, route: &Route, body: &mut Incoming) -> Result<Value, HttpError> {
        let Ok(read) = timeout(BODY_TIMEOUT, self.read(body)).await else {
            let reason = format!("the body did not arrive within {BODY_TIMEOUT:?}");
            return Err(HttpError(StatusCode::REQUEST_TIMEOUT, reason));
        };
        let (bytes, budget) = read?;
        let (work, runtime) =
            (timeout(route.timeout, (route.answer)(bytes)).with_current_subscriber(), Handle::current());
        let work = env.spawn_blocking(move || (runtime.block_on(work), budget).0);
        match timeout(route.timeout, work).await {
            Ok(Ok(Ok(answer))) => answer,
            Ok(Err(_)) => Err(HttpError::of_server("the webhook panicked".into())),
            Ok(Ok(Err(_))) | Err(_) => {
                Err(HttpError::of_server(format!("the hook did not answer within {:?}", route.timeout)))
            }
        }
    }

    /// Reads the body. The budget is charged as bytes arrive, so a client cannot use it up with a large
    /// `Content-Length` alone.
    async fn read(&self, body: &mut Incoming) -> Result<(Vec<u8>, Option<OwnedSemaphorePermit>), HttpError> {
        let (mut bytes, mut budget) = (Vec::new(), None::<OwnedSemaphorePermit>);
        loop {
            if (bytes.len() as u64).saturating_add(body.size_hint().lower()) > LARGEST_BODY as u64 {
                return Err(HttpError(
                    StatusCode::PAYLOAD_TOO_LARGE,
                    format!("a review can have at most {} MiB", LARGEST_BODY >> 20),
                ));
            }
            let Some(frame) = body.frame().await else { return Ok((bytes, budget)) };
            let frame = frame.map_err(|error| {
                HttpError(StatusCode::BAD_REQUEST, format!("the body cannot be read: {error}"))
            })?;
            let data = frame.into_data().unwrap_or_default();
            let size = data.len().try_into().unwrap_or(u32::MAX);
            let Ok(more) = self.budget.clone().try_acquire_many_owned(size) else {
                let reason =
                    format!("{} MiB of reviews are being answered already. Try again", BODY_BUDGET >> 20);
                return Err(HttpError(StatusCode::SERVICE_UNAVAILABLE, reason));
            };
            match &mut budget {
                Some(held) => held.merge(more),
                None => budget = Some(more),
            }
            bytes.extend_from_slice(&data);
        }
    }
}

impl HttpError {
    /// Uses the status 500, for which the API server passes the response's text on to its client.
    pub(super) fn of_server(reason: String) -> Self {
        Self(StatusCode::INTERNAL_SERVER_ERROR, reason)
    }

    pub(super) fn malformed(reason: impl std::fmt::Display) -> Self {
        Self(StatusCode::BAD_REQUEST, reason.to_string())
    }
}

/// Parses a review of the given API version and kind, and returns its `request`. An error gives the position of the
/// mistake, and never quotes the body.
pub(super) fn review_in<'a, R: Deserialize<'a>>(
    body: &'a [u8],
    (api_version, kind): (&str, &str),
) -> Result<R, HttpError> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Review<R> {
        api_version: String,
        kind: String,
        request: R,
    }
    let wrong =
        |detail: String| HttpError::malformed(format_args!("the body is no {kind} of {api_version}{detail}"));
    match serde_json::from_slice::<Review<R>>(body) {
        Ok(review) if (&*review.api_version, &*review.kind) == (api_version, kind) => Ok(review.request),
        Ok(_) => Err(wrong(String::new())),
        Err(error) if error.to_string().starts_with("missing field") => Err(wrong(format!(": {error}"))),
        Err(error) => {
            Err(wrong(format!(": it goes wrong at line {} column {}", error.line(), error.column())))
        }
    }
}
