//! One watch request, as a stream of records.

use std::{sync::Arc, time::Duration};

use futures::{TryStreamExt, stream::BoxStream};
use http::header;
use http_body_util::BodyExt;
use kube::{client::Body, core::Status};
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::time::{Instant, timeout_at};
use tokio_util::{
    codec::{FramedRead, LinesCodec},
    io::StreamReader,
};

use super::http::{Distance, HttpApi, JSON, collection_path, no_reply_within, with_query};
use crate::{
    cache::record::Record,
    vocabulary::{backoff::LONGEST_DELAY, error::describe, version::Version, view::Source},
    write::api::{Api, Failure},
};

const METADATA: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";

/// The server is asked to end each watch within this many seconds. A dead connection looks just like
/// a quiet one, and shows only by outlasting that.
const SECONDS: std::ops::Range<u64> = 65..95;
const OVERDUE: Duration = Duration::from_secs(10);

/// A watch that lasted this long was sound, however it ended.
pub(crate) const SOUND_WATCH: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub(crate) enum Start<'a> {
    /// With the objects as the server's own cache has them.
    Anywhere,
    /// With a consistent list, and then [`Event::EndOfList`].
    List,
    After(&'a Version),
}

pub(crate) enum Event {
    Put(Arc<Record>),
    Deleted(Arc<Record>),
    Bookmark(Version),
    EndOfList(Version),
}

pub(crate) type Events = BoxStream<'static, Result<Event, Failure>>;

impl Event {
    pub(crate) fn version(&self) -> &Version {
        match self {
            Self::Put(record) | Self::Deleted(record) => &record.version,
            Self::Bookmark(version) | Self::EndOfList(version) => version,
        }
    }
}

impl HttpApi {
    pub(crate) async fn watch(
        &self,
        source: &Source,
        namespace: Option<&str>,
        start: Start<'_>,
        operator: Arc<str>,
    ) -> Result<Events, Failure> {
        self.admit().await;
        let seconds = fastrand::u64(SECONDS);
        let patience = match self.distance {
            Distance::Remote => Duration::from_secs(seconds) + OVERDUE,
            Distance::InMemory => LONGEST_DELAY,
        };
        let deadline = Instant::now() + patience;
        let mut query = vec![("watch", "true".to_owned()), ("timeoutSeconds", seconds.to_string())];
        let bookmarks = ("allowWatchBookmarks", "true");
        let position = match start {
            // With bookmarks the server would take this for a streaming list, which etcd 3.4 lacks.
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
        let reply =
            timeout_at(deadline, self.open(request)).await.map_err(|_| no_reply_within(patience))??;
        let bytes = reply.into_body().into_data_stream().map_err(std::io::Error::other);
        let lines = FramedRead::new(StreamReader::new(bytes), LinesCodec::new());
        Ok(Box::pin(futures::stream::try_unfold(
            (lines, operator),
            move |(mut lines, operator)| async move {
                let line =
                    timeout_at(deadline, lines.try_next()).await.map_err(|_| no_reply_within(patience))?;
                let Some(line) = line.map_err(|error| Failure::NoReply(describe(&error)))? else {
                    return Ok(None);
                };
                Ok(Some((parse(&line, &operator)?, (lines, operator))))
            },
        )))
    }
}

fn parse(line: &str, operator: &str) -> Result<Event, Failure> {
    #[derive(Deserialize)]
    struct Envelope<'a> {
        r#type: &'a str,
        object: &'a RawValue,
    }
    #[derive(Deserialize)]
    struct Bookmark {
        metadata: kube::api::ObjectMeta,
    }
    let Envelope { r#type, object } = serde_json::from_str(line).map_err(Failure::garbled)?;
    let record = || Record::parse(object.get(), operator).map(Arc::new).map_err(Failure::garbled);
    match r#type {
        "ERROR" => Err(Failure::Status(
            serde_json::from_str::<Status>(object.get()).map_err(Failure::garbled)?.boxed(),
        )),
        "BOOKMARK" => {
            let Bookmark { metadata } = serde_json::from_str(object.get()).map_err(Failure::garbled)?;
            let ends_list =
                metadata.annotations.is_some_and(|all| all.contains_key("k8s.io/initial-events-end"));
            let version = metadata.resource_version.unwrap_or_default().as_str().into();
            Ok(if ends_list { Event::EndOfList(version) } else { Event::Bookmark(version) })
        }
        "DELETED" => record().map(Event::Deleted),
        _ => record().map(Event::Put),
    }
}
