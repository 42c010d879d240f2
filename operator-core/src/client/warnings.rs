//! The `Warning` headers of replies, such as "would violate PodSecurity". Each text is logged once.

use http::{HeaderMap, header::WARNING};
use parking_lot::Mutex;

use super::refusal::without_bodies;
use crate::types::{HashSet, RequestInfo, digest};

/// After this many different texts, earlier ones may be logged again.
const MAX_REMEMBERED: usize = 4096;

#[derive(Default)]
pub(super) struct Warnings(Mutex<HashSet<u64>>);

impl Warnings {
    /// Logs the warnings in `headers`, which belong to the reply to the request with this `method` and `uri`.
    pub(super) fn log(&self, method: &http::Method, uri: &http::Uri, headers: &HeaderMap) {
        for header in headers.get_all(WARNING) {
            let request = RequestInfo::of(method, uri);
            // Ignore warnings about a dry run, because the real write may never be sent.
            if request.stores_nothing && !request.verb.is_read() {
                return;
            }
            let text = text_of(&String::from_utf8_lossy(header.as_bytes()));
            if !self.is_new(digest::of_lines([&*request.plural, &text])) {
                continue;
            }
            let is_secret = request.group().is_empty() && request.plural == "secrets";
            let text = match is_secret && !text.starts_with("unknown field ") {
                true => "its text could quote the Secret, and is left out".into(),
                false => without_bodies(&text),
            };
            let object = Vec::from_iter([request.namespace, request.name].into_iter().flatten()).join("/");
            tracing::warn!("the API server warns about {} {object}: {text}", request.plural);
        }
    }

    fn is_new(&self, text: u64) -> bool {
        let mut logged = self.0.lock();
        if logged.len() >= MAX_REMEMBERED {
            logged.clear();
        }
        logged.insert(text)
    }
}

/// A header reads `299 - "text"`, with quotes and backslashes escaped as in JSON.
fn text_of(header: &str) -> String {
    let quoted = header.splitn(3, ' ').last().unwrap_or_default();
    serde_json::from_str(quoted).unwrap_or_else(|_| quoted.to_owned())
}
