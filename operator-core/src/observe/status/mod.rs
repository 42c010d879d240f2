//! The status page. The scripts in `page/` fetch JSON, and never insert a value as HTML.
//!
//! The [`overview`] counts what needs [`attention`]. A [`search`] finds [`objects`] and [`keys`]. The view of either
//! has its [`runs`], and that of an object begins with an [`answer`]. No reply grows with the number of objects.

mod answer;
mod attention;
mod keys;
mod objects;
mod overview;
mod runs;
mod search;

use std::{
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use http::{StatusCode, header, uri::Authority};
use serde_json::{Value, json};

use super::{
    ProcessView,
    server::{Page, PageHandler, PageRequest, slow_pages},
};
use crate::{
    env::Env,
    telemetry::{ObjectName, Subject},
};

const SCRIPT: &str = "text/javascript; charset=utf-8";

/// The path, the type and the text of each file of the page.
const FILES: [(&str, &str, &str); 8] = [
    ("/", "text/html; charset=utf-8", include_str!("page/page.html")),
    ("/page.css", "text/css; charset=utf-8", include_str!("page/page.css")),
    ("/page.js", SCRIPT, include_str!("page/page.js")),
    ("/details.js", SCRIPT, include_str!("page/details.js")),
    ("/dom.js", SCRIPT, include_str!("page/dom.js")),
    ("/graph.js", SCRIPT, include_str!("page/graph.js")),
    ("/overview.js", SCRIPT, include_str!("page/overview.js")),
    ("/parts.js", SCRIPT, include_str!("page/parts.js")),
];

/// How many objects one reply lists. The parameter `offset` asks for later ones.
const PAGE_SIZE: usize = 50;

/// `host` is the host of the bind address, which is accepted in the `Host` header.
pub(super) fn pages(view: Arc<ProcessView>, host: String) -> PageHandler {
    slow_pages(view.env.clone(), move |request| {
        if !is_addressed_to_us(request, &host) {
            let reason =
                "this page answers only to localhost and to its own address. Use `kubectl port-forward`\n";
            return Page::plain(StatusCode::FORBIDDEN, reason);
        }
        let path = request.head.uri.path();
        if let Some((_, content_type, text)) = FILES.iter().find(|(name, ..)| *name == path) {
            return Page::ok(content_type, *text);
        }
        let data = match path {
            "/status.json" => Ok(overview::of(&view)),
            "/attention.json" => attention::list(&view, request),
            "/keys.json" => Ok(search::find(&view, &request.parameters("search").next().unwrap_or_default())),
            "/object.json" => objects::name_in(request, &view).map(|name| answer::about(&view, &name)),
            "/runs.json" => keys::subject_in(request, &view)
                .map(|subject| keys::view_of(&view, &subject, offset_in(request))),
            _ => {
                return Page::not_found(
                    "/, /status.json, /attention.json, /keys.json, /object.json and /runs.json",
                );
            }
        };
        match data {
            Ok(data) => Page::ok("application/json", data.to_string()),
            Err(problem) => Page::plain(StatusCode::BAD_REQUEST, problem + "\n"),
        }
    })
}

/// Guards against DNS rebinding: a website that points its own name at this address could otherwise read the page
/// through a user's browser.
fn is_addressed_to_us(PageRequest { head, local }: &PageRequest, own_host: &str) -> bool {
    let is_ours = |authority: &Authority| {
        let host = authority.host();
        match host.trim_matches(['[', ']']).parse::<IpAddr>() {
            _ if authority.as_str().contains('@') => false,
            Ok(address) => address.is_loopback() || Some(address) == *local,
            Err(_) => host.eq_ignore_ascii_case("localhost") || host.eq_ignore_ascii_case(own_host),
        }
    };
    let mut hosts =
        head.headers.get_all(header::HOST).iter().map(|host| Authority::try_from(host.as_bytes()));
    hosts.all(|host| host.is_ok_and(|host| is_ours(&host))) && head.uri.authority().is_none_or(is_ours)
}

/// The time of day at `instant`, to the millisecond.
fn time_of(env: &Env, instant: Instant) -> String {
    format!("{:.3}", env.wall_time_at(instant))
}

fn seconds(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1e6
}

/// Identifies a key. Apart from `title`, the fields are the query parameters of `/runs.json`.
fn subject_json(Subject { controller, queue, key, member }: &Subject, title: &str) -> Value {
    let key = json!({"controller": controller, "queue": queue, "namespace": key.namespace(), "name": key.name(), "title": title});
    merged([key].into_iter().chain(member.as_deref().map(|name| json!({"cluster": name}))))
}

/// Identifies an object. Apart from `title`, the fields are the query parameters of `/object.json`.
fn object_json(name @ ObjectName { kind, key, member }: &ObjectName) -> Value {
    let group = Some(&kind.group).filter(|group| !group.is_empty());
    json!({
        "kind": *kind.kind, "group": group, "namespace": key.namespace(), "name": key.name(),
        "cluster": member.as_deref(), "title": name.to_string(),
    })
}

fn offset_in(request: &PageRequest) -> usize {
    request.parameters("offset").next().and_then(|text| text.parse().ok()).unwrap_or(0)
}

fn merged(objects: impl IntoIterator<Item = Value>) -> Value {
    let fields = objects
        .into_iter()
        .filter_map(|object| if let Value::Object(fields) = object { Some(fields) } else { None });
    Value::Object(fields.flatten().collect())
}
