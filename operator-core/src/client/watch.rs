//! Sends one watch request, and parses the reply as a stream of events.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{TryStreamExt, stream::BoxStream};
use http::header;
use kube::{client::Body, core::Status};
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::time::timeout_at;

use super::{
    api::{BodyChunks, Failure},
    http::{ApiClient, JSON, chunks_of, collection_path, no_reply_within, with_query},
};
use crate::{
    cache::{Parser, Record},
    types::{Source, Version},
};

const METADATA: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";

/// The range of a watch's `timeoutSeconds`. A dead connection looks like a quiet watch, and is detected only when the
/// server fails to end the watch on time.
const TIMEOUT_SECONDS: std::ops::Range<u64> = 65..95;
const TIMEOUT_MARGIN: Duration = Duration::from_secs(10);

/// A watch that lasted this long counts as healthy, however it ended.
pub(crate) const HEALTHY_WATCH: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub(crate) enum Start<'a> {
    /// Starts with the objects in the server's watch cache, which may be stale.
    Anywhere,
    /// Starts with a consistent list, followed by [`Event::EndOfList`].
    List,
    After(&'a Version),
}

pub(crate) enum Event {
    Put(Arc<Record>),
    Deleted(Arc<Record>),
    Bookmark(Version),
    EndOfList(Version),
}

pub(crate) type EventStream = BoxStream<'static, Result<Event, Failure>>;

impl Event {
    pub(crate) fn version(&self) -> &Version {
        match self {
            Self::Put(record) | Self::Deleted(record) => &record.version,
            Self::Bookmark(version) | Self::EndOfList(version) => version,
        }
    }
}

impl ApiClient {
    /// Chooses the `timeoutSeconds` of the next watch. The value is random, so that the watches of a process do not all
    /// end together.
    pub(crate) fn watch_timeout(&self) -> Duration {
        self.env.idle_period(Duration::from_secs(self.env.random().u64(TIMEOUT_SECONDS)))
    }

    pub(crate) async fn watch(
        &self,
        source: &Source,
        namespace: Option<&str>,
        start: Start<'_>,
        parser: Arc<Parser>,
        timeout: Duration,
    ) -> Result<EventStream, Failure> {
        self.throttle().await;
        let client_timeout = timeout + TIMEOUT_MARGIN;
        let deadline = self.env.now() + client_timeout;
        let mut query = vec![("watch", "true".to_owned()), ("timeoutSeconds", timeout.as_secs().to_string())];
        let bookmarks = ("allowWatchBookmarks", "true");
        let position = match start {
            // With bookmarks the server would treat this as a streaming list, which etcd 3.4 does not support.
            Start::Anywhere => &[("resourceVersion", "0")][..],
            Start::List => {
                &[bookmarks, ("sendInitialEvents", "true"), ("resourceVersionMatch", "NotOlderThan")]
            }
            Start::After(version) => &[bookmarks, ("resourceVersion", version.as_str())],
        };
        query.extend(position.iter().map(|&(name, value)| (name, value.to_owned())));
        query.extend(source.selectors.query());
        // With its gzip feature, kube decodes only the first event of a compressed watch.
        let request = http::Request::get(with_query(&collection_path(&source.kind, namespace)?, &query))
            .header(header::ACCEPT, if source.metadata_only { METADATA } else { JSON })
            .header(header::ACCEPT_ENCODING, "identity")
            .body(Body::empty());
        let reply = timeout_at(deadline.into(), self.open(request))
            .await
            .map_err(|_| no_reply_within(client_timeout))??;
        let lines = LineReader {
            chunks: chunks_of(reply.into_body(), move || (deadline, client_timeout)),
            unread: Bytes::new(),
        };
        Ok(Box::pin(futures::stream::try_unfold((lines, parser), |(mut lines, parser)| async move {
            let Some(line) = lines.next().await? else { return Ok(None) };
            let line = str::from_utf8(&line).map_err(|_| Failure::NoReply("the reply is not text".into()))?;
            Ok(Some((parse(line, &parser)?, (lines, parser))))
        })))
    }
}

/// Splits a body into lines. A line that lies within one chunk is not copied.
struct LineReader {
    chunks: BodyChunks,
    unread: Bytes,
}

impl LineReader {
    async fn next(&mut self) -> Result<Option<Bytes>, Failure> {
        let mut start = Vec::new();
        loop {
            if let Some(end) = memchr::memchr(b'\n', &self.unread) {
                let rest = self.unread.split_to(end + 1);
                return Ok(Some(if start.is_empty() { rest } else { [&start[..], &rest].concat().into() }));
            }
            start.extend_from_slice(&std::mem::take(&mut self.unread));
            match self.chunks.try_next().await? {
                Some(chunk) => self.unread = chunk,
                None => return Ok((!start.is_empty()).then(|| start.into())),
            }
        }
    }
}

fn parse(line: &str, parser: &Parser) -> Result<Event, Failure> {
    #[derive(Deserialize)]
    struct Envelope<'a> {
        r#type: &'a str,
        object: &'a RawValue,
    }
    #[derive(Deserialize)]
    struct Bookmark {
        metadata: kube::api::ObjectMeta,
    }
    // Fast path: the API server starts nearly every event with one of these prefixes. Stripping the prefix saves a pass
    // over the object.
    let starts = [r#"{"type":"ADDED","object":"#, r#"{"type":"MODIFIED","object":"#];
    let object = starts.iter().find_map(|start| line.strip_prefix(start)?.trim_ascii_end().strip_suffix('}'));
    if let Some(Ok(record)) = object.map(|object| parser.parse(object)) {
        return Ok(Event::Put(Arc::new(record)));
    }
    let Envelope { r#type, object } = serde_json::from_str(line).map_err(Failure::undecodable_reply)?;
    let record = || parser.parse(object.get()).map(Arc::new).map_err(Failure::undecodable_reply);
    match r#type {
        "ERROR" => Err(Failure::Status(
            serde_json::from_str::<Status>(object.get()).map_err(Failure::undecodable_reply)?.boxed(),
        )),
        "BOOKMARK" => {
            let Bookmark { metadata } =
                serde_json::from_str(object.get()).map_err(Failure::undecodable_reply)?;
            let ends_list =
                metadata.annotations.is_some_and(|all| all.contains_key("k8s.io/initial-events-end"));
            let version = metadata.resource_version.unwrap_or_default().as_str().into();
            Ok(if ends_list { Event::EndOfList(version) } else { Event::Bookmark(version) })
        }
        "DELETED" => record().map(Event::Deleted),
        _ => record().map(Event::Put),
    }
}
