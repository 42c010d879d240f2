//! The status page. Its script fetches the [`overview`] and the [`keys`] as JSON, and never inserts a value as HTML.

mod keys;
mod overview;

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
    telemetry::{RunRecord, Subject},
};

/// `host` is the host of the bind address, which is accepted in the `Host` header.
pub(super) fn pages(view: Arc<ProcessView>, host: String) -> PageHandler {
    slow_pages(view.env.clone(), move |request| {
        if !is_addressed_to_us(request, &host) {
            let reason =
                "this page answers only to localhost and to its own address. Use `kubectl port-forward`\n";
            return Page::plain(StatusCode::FORBIDDEN, reason);
        }
        let data = match request.head.uri.path() {
            "/" => return Page::ok("text/html; charset=utf-8", include_str!("page.html")),
            "/page.css" => return Page::ok("text/css; charset=utf-8", include_str!("page.css")),
            "/page.js" => return Page::ok("text/javascript; charset=utf-8", include_str!("page.js")),
            "/graph.js" => return Page::ok("text/javascript; charset=utf-8", include_str!("graph.js")),
            "/status.json" => Ok(overview::of(&view)),
            "/keys.json" => Ok(keys::search(&view, &request.parameters("search").next().unwrap_or_default())),
            "/runs.json" => keys::subject_in(request, &view).map(|subject| keys::runs_of(&view, &subject)),
            _ => return Page::not_found("/, /status.json, /keys.json and /runs.json"),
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

fn run_json(
    env: &Env,
    run @ RunRecord { number, subject, title, attempt, began, took, steps, verdict, .. }: &RunRecord,
) -> Value {
    let about = json!({
        "key": subject_json(subject, title), "id": number, "cause": run.cause_text(), "attempt": attempt,
        "began": time_of(env, *began), "seconds": seconds(*took),
    });
    merged([about, json!(verdict), json!(steps)])
}

fn merged(objects: impl IntoIterator<Item = Value>) -> Value {
    let fields = objects
        .into_iter()
        .filter_map(|object| if let Value::Object(fields) = object { Some(fields) } else { None });
    Value::Object(fields.flatten().collect())
}
