//! The gate between a user's own `kube::Api` and the term's client.
//!
//! The gate allows only the requests that the field declares. It fences each write, records the write as pending, and
//! updates the caches with the result before it returns the reply.

use std::{sync::Arc, time::Duration};

use http::{Request, Response, header};
use kube::{api::ObjectMeta, client::Body};
use serde::Deserialize;
use tower::BoxError;
use tracing::Instrument;

use super::{exchange::Exchange, target::Target};
use crate::{
    client::{
        ReplyBody,
        http::{transport_failure, whole},
        refusal::withhold_data,
    },
    context::LiveCx,
    queue::{WriteEffect, WriteTarget},
    telemetry::RunEvent,
    term::PendingWrite,
    types::{ClusterError, ErrorKind, KindInfo, ObjectKey, RequestInfo, Verb},
};

/// The requests that one `Raw` field may send.
pub(crate) struct RawAccess {
    pub(crate) kind: Arc<KindInfo>,
    pub(crate) subresource: Option<String>,
    pub(crate) verbs: Vec<Verb>,
}

/// What a request asks for.
struct RawRequest {
    verb: Verb,
    /// The name is empty for a collection.
    key: ObjectKey,
    /// Whether it opens a stream, as `exec` does.
    is_upgrade: bool,
    /// Copied from [`RequestInfo`], which treats a stream as a read.
    stores_nothing: bool,
}

impl RawAccess {
    pub(crate) fn client(self: &Arc<Self>, cx: &LiveCx) -> kube::Client {
        let (access, namespace, cx) = (self.clone(), cx.operator_namespace(), cx.clone());
        kube::Client::new(
            tower::service_fn(move |request| access.clone().pass(cx.clone(), request)),
            namespace,
        )
    }

    async fn pass(
        self: Arc<Self>,
        cx: LiveCx,
        request: Request<Body>,
    ) -> Result<Response<ReplyBody>, BoxError> {
        let info = self.parse_request(&request).filter(|info| self.verbs.contains(&info.verb)).ok_or_else(|| {
            let action = format_args!("send {} {}", request.method(), request.uri().path());
            let reason = "the field does not declare that. Add it to `#[handle(verbs = [...], subresource = \"...\")]`";
            ClusterError::cannot(ErrorKind::Forbidden, action, reason)
        })?;
        let api = cx.api();
        if let Some(overlay) = api.overlay.as_ref().filter(|_| !info.verb.is_read()) {
            let message = overlay.withhold(format_args!("{} {} through `Raw`", info.verb, self.title(&info)));
            return Err(ClusterError::new(ErrorKind::Forbidden, message).into());
        }
        api.throttle().await;
        match info.stores_nothing {
            true => cx.note(|| RunEvent::Read(format!("{} live", self.title(&info)))),
            false => cx.note_always(RunEvent::Wrote {
                line: format!("{} {}", info.verb, self.title(&info)),
                fields: String::new(),
                object: None,
            }),
        }
        if info.verb.is_read() {
            return Ok(api.pass(request).await?);
        }
        // Spawn a task, so that the write completes and is accounted for even if the hook is dropped.
        let pending = cx.begin_write(&self.kind, &info.key);
        cx.env().spawn(self.write(cx.clone(), pending, info, request).in_current_span()).await?
    }

    async fn write(
        self: Arc<Self>,
        cx: LiveCx,
        pending: PendingWrite,
        info: RawRequest,
        request: Request<Body>,
    ) -> Result<Response<ReplyBody>, BoxError> {
        let action = format!("{} {} {}", info.verb, self.kind.kind, info.key);
        let target = pending.target.clone();
        let accounting = Exchange::begin(&cx, pending).await;
        let accounting = accounting.map_err(|failure| failure.to_error(&action, &self.kind))?;
        let timeout = accounting.timeout;
        let exchange = async {
            if info.is_upgrade {
                return Ok::<_, BoxError>((cx.api().pass(request).await?, None));
            }
            let (mut head, body) = cx.api().pass(with_timeout(request, timeout)?).await?.into_parts();
            let mut body = whole(body).await?;
            if let Some(mut status) =
                (!head.status.is_success()).then(|| serde_json::from_slice(&body).ok()).flatten()
            {
                withhold_data(&mut status, &self.kind);
                body = serde_json::to_vec(&status)?.into();
                head.headers.remove(header::CONTENT_LENGTH);
            }
            Ok((Response::from_parts(head, ReplyBody::new(Body::from(body.clone()))), Some(body)))
        };
        let late =
            || ClusterError::cannot(ErrorKind::Unavailable, &action, "the API server did not answer in time");
        let result = tokio::time::timeout(timeout, exchange).await.unwrap_or_else(|_| Err(late().into()));

        let (status, body) = result.as_ref().map(|(reply, body)| (reply.status(), body.clone())).ok().unzip();
        let created = body.flatten().filter(|_| info.verb == Verb::Create).and_then(|body| created(&body));
        let written = WriteTarget { key: target.key.clone().or(created), ..target };
        let was_not_sent = |error: &BoxError| {
            error.downcast_ref().is_some_and(|error| !transport_failure(error).is_inconclusive())
        };
        let is_accounted_for = match status {
            Some(status) if status.is_success() => {
                Target::named(&cx, &self.kind, info.key).forget_repeats();
                tokio::time::timeout(timeout, cx.refresh(&written)).await == Ok(Ok(()))
            }
            Some(status) => !status.is_server_error(),
            None => result.as_ref().is_err_and(was_not_sent),
        };
        accounting.end(if is_accounted_for { WriteEffect::None } else { WriteEffect::Unknown });
        result.map(|(reply, _)| reply)
    }

    fn title(&self, RawRequest { key, .. }: &RawRequest) -> String {
        let subresource = self.subresource.as_ref().map(|name| format!("{name} of ")).unwrap_or_default();
        format!("{subresource}{} {key}{}", self.kind.kind, if key.name().is_empty() { "*" } else { "" })
    }

    /// `None` if the request is for another resource.
    fn parse_request(&self, request: &Request<Body>) -> Option<RawRequest> {
        let RequestInfo { verb, api_version, plural, subresource, namespace, name, stores_nothing } =
            RequestInfo::of(request.method(), request.uri());
        let is_upgrade = request.headers().contains_key(header::UPGRADE);
        let is_ours = api_version == self.kind.api_version
            && plural == self.kind.plural
            && subresource == self.subresource
            && (namespace.is_none() || self.kind.namespaced);
        let key = ObjectKey::new(namespace.as_deref(), &name.unwrap_or_default());
        is_ours.then_some(RawRequest {
            verb: if is_upgrade { Verb::Create } else { verb },
            key,
            is_upgrade,
            stores_nothing,
        })
    }
}

fn with_timeout(mut request: Request<Body>, timeout: Duration) -> Result<Request<Body>, BoxError> {
    let (path, query) = (request.uri().path(), request.uri().query().unwrap_or_default());
    *request.uri_mut() = format!("{path}?timeout={}ms&{query}", timeout.as_millis()).parse()?;
    Ok(request)
}

fn created(reply: &[u8]) -> Option<ObjectKey> {
    #[derive(Deserialize)]
    struct CreatedObject {
        metadata: ObjectMeta,
    }
    serde_json::from_slice(reply).ok().map(|CreatedObject { metadata }| ObjectKey::of(&metadata))
}
