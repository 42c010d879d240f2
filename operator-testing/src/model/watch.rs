//! Watches. A watch ends at its `timeoutSeconds`, when its CRD changes, and when the server restarts.

use std::{collections::VecDeque, pin::pin, sync::Arc, time::Duration};

use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

use super::{
    Exchange, Model, Reply,
    refusal::{Outcome, Stop},
    request::ApiRequest,
    resources::Resource,
};
use crate::proxy::relay::{Body, lines_body};

/// How long a watch with no `timeoutSeconds` lasts at least.
const USUAL_TIMEOUT: u64 = 1800;

pub(super) struct Watch {
    resource: Arc<Resource>,
    /// The lines that are ready to be sent.
    lines: VecDeque<String>,
    /// The version up to which changes have been turned into lines.
    position: u64,
    is_over: bool,
}

fn line(type_: &str, object: &Value) -> String {
    format!(r#"{{"type":"{type_}","object":{}}}"#, serde_json::to_string(object).unwrap_or_default())
}

impl Exchange<'_> {
    pub(super) fn watch(&self, resource: Arc<Resource>) -> Outcome<Reply> {
        let (request, now) = (self.request, self.state.store.version());
        let (version, is_list) =
            (request.parameter("resourceVersion"), request.parameter("sendInitialEvents") == "true");
        let mut watch = Watch { resource, lines: VecDeque::new(), position: now, is_over: false };
        self.selector().map(drop)?;
        if is_list && !self.state.streams_lists {
            return Err(Stop::new(422, "Invalid", "sendInitialEvents is forbidden for watch on this server"));
        } else if is_list || matches!(version, "" | "0") {
            watch
                .lines
                .extend(self.selected(now)?.iter().map(|(_, object)| line("ADDED", &self.shown(object))));
            watch.lines.extend(is_list.then(|| self.bookmark(json!({"k8s.io/initial-events-end": "true"}))));
        } else {
            watch.position =
                version.parse().map_err(|_| Stop::bad_request("the resource version is not a number"))?;
            if watch.position < self.state.store.compacted {
                watch.fail(Stop::expired());
            }
        }
        Ok(Reply::Watch(watch))
    }

    /// The events after `position`.
    fn events(&self, position: u64) -> Outcome<Vec<String>> {
        let (resource, mut lines) = (self.resource, Vec::new());
        let changes = self.state.store.changes_after(position).iter();
        let changes = changes.filter(|change| {
            change.address.plural == resource.plural && change.address.group == resource.group
        });
        let mut selects = None;
        for change in changes {
            let selects = match &selects {
                Some(selects) => selects,
                None => selects.insert(self.selector()?),
            };
            let [old, new] = [&change.old, &change.new].map(|side| {
                side.as_ref().map_or(Ok(None), |object| self.if_selected(selects, &change.address, object))
            });
            match (old?, new?) {
                (old, Some(new)) => {
                    lines.push(line(if old.is_some() { "MODIFIED" } else { "ADDED" }, &self.shown(&new)))
                }
                (Some(old), None) => {
                    let mut last = self.shown(&old).into_owned();
                    last["metadata"]["resourceVersion"] = json!(change.version.to_string());
                    lines.push(line("DELETED", &last));
                }
                (None, None) => {}
            }
        }
        Ok(lines)
    }

    fn bookmark(&self, annotations: Value) -> String {
        let metadata =
            json!({"resourceVersion": self.state.store.version().to_string(), "annotations": annotations});
        let object = json!({"apiVersion": self.resource.api_version, "kind": self.resource.kind, "metadata": metadata});
        line("BOOKMARK", &self.shown(&object))
    }
}

impl Watch {
    fn fail(&mut self, stop: Stop) {
        if let Stop::Refused(status) = stop {
            self.lines.push_back(line("ERROR", &status));
        }
        self.is_over = true;
    }

    pub(super) fn into_body(self, model: Arc<Model>, request: ApiRequest) -> Body {
        let timeout =
            Duration::from_secs(request.parameter("timeoutSeconds").parse().unwrap_or(USUAL_TIMEOUT));
        let restarts = model.state.lock().restarts;
        let open = Arc::new((model, request, Instant::now() + timeout, restarts));
        lines_body(futures::stream::unfold(self, move |mut watch| {
            let open = open.clone();
            async move {
                while watch.lines.is_empty() && !watch.is_over {
                    watch.wait(&open.0, &open.1, open.2, open.3).await;
                }
                Some((watch.lines.pop_front()?, watch))
            }
        }))
    }

    /// Collects the new events, or waits until there may be some.
    async fn wait(&mut self, model: &Model, request: &ApiRequest, deadline: Instant, restarts: u64) {
        let (news, resource, is_due) =
            (model.news_of(&self.resource.plural), self.resource.clone(), Instant::now() >= deadline);
        let changed = pin!(news.notified());
        let step = |exchange: &mut Exchange| {
            let mut lines = exchange.events(self.position)?;
            let wants_bookmark = is_due && request.parameter("allowWatchBookmarks") == "true";
            lines.extend(wants_bookmark.then(|| exchange.bookmark(Value::Null)));
            let served = exchange.state.resources.find(&resource.api_version, &resource.plural);
            let is_served = served.is_some_and(|served| Arc::ptr_eq(served, &resource));
            Ok((lines, exchange.state.store.version(), is_served && exchange.state.restarts == restarts))
        };
        match model.run(request, &resource, step).await {
            Ok((lines, position, goes_on)) => {
                (self.position, self.is_over) = (position.max(self.position), is_due || !goes_on);
                self.lines.extend(lines);
            }
            Err(stop) => self.fail(stop),
        }
        if self.lines.is_empty() && !self.is_over {
            let _ = timeout_at(deadline, changed).await;
        }
    }
}
