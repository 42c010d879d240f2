//! One watch request, as a stream of records.

use std::{sync::Arc, time::Duration};

use futures::{Stream, TryStreamExt};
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

use super::http::{HttpApi, collection_path, no_reply_within, with_query};
use crate::{
    cache::record::Record,
    vocabulary::{error::describe, kind::KindInfo, version::Version},
    write::api::Failure,
};

/// The server is asked to end each watch within this many seconds. A dead connection looks just like
/// a quiet one, and shows only by outlasting that.
const SECONDS: std::ops::Range<u64> = 65..95;
const OVERDUE: Duration = Duration::from_secs(10);

/// A watch that lasted this long was sound, however it ended.
pub(crate) const SOUND_WATCH: Duration = Duration::from_secs(5);

pub(crate) struct WatchRequest<'a> {
    pub(crate) kind: &'a KindInfo,
    pub(crate) namespace: Option<&'a str>,
    /// A DNS subdomain, which needs no escaping in a field selector.
    pub(crate) name: Option<&'a str>,
    /// Without it, the watch starts with the objects as the server's own cache has them.
    pub(crate) since: Option<&'a Version>,
}

pub(crate) enum Event {
    Put(Arc<Record>),
    Deleted(Arc<Record>),
    Bookmark(Version),
}

impl Event {
    pub(crate) fn version(&self) -> &Version {
        match self {
            Self::Put(record) | Self::Deleted(record) => &record.version,
            Self::Bookmark(version) => version,
        }
    }
}

impl HttpApi {
    pub(crate) async fn watch(
        &self,
        request: WatchRequest<'_>,
        operator: Arc<str>,
    ) -> Result<impl Stream<Item = Result<Event, Failure>> + use<>, Failure> {
        let seconds = fastrand::u64(SECONDS);
        let patience = Duration::from_secs(seconds) + OVERDUE;
        let deadline = Instant::now() + patience;
        let (seconds, selector) =
            (seconds.to_string(), request.name.map(|name| format!("metadata.name={name}")));
        let mut query = vec![("watch", "true"), ("timeoutSeconds", &seconds)];
        query.push(("resourceVersion", request.since.map_or("0", Version::as_str)));
        // From the start and with bookmarks, the server takes it for a streaming list, which etcd 3.4 lacks.
        query.extend(request.since.map(|_| ("allowWatchBookmarks", "true")));
        query.extend(selector.as_deref().map(|selector| ("fieldSelector", selector)));
        // With its gzip feature, kube decodes only the first event of a compressed watch.
        let request =
            http::Request::get(with_query(&collection_path(request.kind, request.namespace)?, &query))
                .header(header::ACCEPT_ENCODING, "identity")
                .body(Body::empty());
        let reply =
            timeout_at(deadline, self.open(request)).await.map_err(|_| no_reply_within(patience))??;
        let bytes = reply.into_body().into_data_stream().map_err(std::io::Error::other);
        let lines = FramedRead::new(StreamReader::new(bytes), LinesCodec::new());
        Ok(futures::stream::try_unfold((lines, operator), move |(mut lines, operator)| async move {
            let line = timeout_at(deadline, lines.try_next()).await.map_err(|_| no_reply_within(patience))?;
            let Some(line) = line.map_err(|error| Failure::NoReply(describe(&error)))? else {
                return Ok(None);
            };
            Ok(Some((parse(&line, &operator)?, (lines, operator))))
        }))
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
        metadata: kube::api::ListMeta,
    }
    let Envelope { r#type, object } = serde_json::from_str(line).map_err(Failure::garbled)?;
    let record = || Record::parse(object.get(), operator).map(Arc::new).map_err(Failure::garbled);
    match r#type {
        "ERROR" => Err(Failure::Status(
            serde_json::from_str::<Status>(object.get()).map_err(Failure::garbled)?.boxed(),
        )),
        "BOOKMARK" => {
            let Bookmark { metadata } = serde_json::from_str(object.get()).map_err(Failure::garbled)?;
            Ok(Event::Bookmark(metadata.resource_version.unwrap_or_default().as_str().into()))
        }
        "DELETED" => record().map(Event::Deleted),
        _ => record().map(Event::Put),
    }
}
