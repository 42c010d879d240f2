//! Reads a consistent, paginated list as its bytes arrive. However long the list is, only a small part is buffered as
//! JSON.

use std::sync::Arc;

use futures::TryStreamExt;
use kube::api::ListMeta;
use serde::{
    Deserialize,
    de::{Error, IgnoredAny},
};

use crate::{
    cache::{Informer, ObjectHead, Parser, Record},
    client::{ApiClient, BodyChunks, Call, Failure, READ_TIMEOUT, Request},
    types::{Source, Version},
};

const FIRST_PAGE_ITEMS: u32 = 500;
/// Pages grow until they have about this many bytes. For each page etcd counts all the remaining keys, so pages of a
/// fixed size would take quadratic time. The limit exists because the API server holds several copies of a page.
const MAX_PAGE_BYTES: usize = 32 << 20;
/// The most objects in a page. It caps the page's size in case the next objects are much larger than the last.
const MAX_PAGE_ITEMS: usize = 10_000;
/// How many bytes are buffered before parsing, because an item that is cut off must be parsed again from its start.
const MIN_BYTES_TO_PARSE: usize = 128 << 10;

pub(crate) struct Pages<'a> {
    api: &'a ApiClient,
    parser: &'a Parser,
    next: Option<Request>,
    open: Option<(Request, BodyChunks, PageParser)>,
    version: Version,
    /// Whether later pages may be larger than the first.
    pub(super) may_grow: bool,
}

impl<'a> Pages<'a> {
    pub(crate) fn new(api: &'a ApiClient, Informer { source, scope, parser, .. }: &'a Informer) -> Self {
        Self::of(api, source, scope.as_deref(), parser)
    }

    /// The pages of a list that belongs to no informer.
    pub(crate) fn of(
        api: &'a ApiClient,
        source: &Arc<Source>,
        namespace: Option<&str>,
        parser: &'a Parser,
    ) -> Self {
        let first = Request::list(source, namespace, FIRST_PAGE_ITEMS, None);
        // For a metadata-only list the server still loads whole objects, and the reply does not show their size.
        let may_grow = !source.metadata_only;
        Self { api, parser, next: Some(first), open: None, version: "".into(), may_grow }
    }

    /// Returns the next batch of items, or `None` when the list is complete.
    pub(crate) async fn next(&mut self) -> Result<Option<Vec<Arc<Record>>>, Failure> {
        if let Some(request) = self.next.take() {
            self.api.throttle().await;
            let chunks = self.api.stream(&request, READ_TIMEOUT).await?;
            self.open = Some((request, chunks, PageParser::default()));
        }
        let Some((_, chunks, page)) = &mut self.open else { return Ok(None) };
        let (enough, mut is_over) = (MIN_BYTES_TO_PARSE.max(page.unread.len() * 2), false);
        while !is_over && page.unread.len() < enough {
            match chunks.try_next().await? {
                Some(chunk) => page.unread.extend_from_slice(&chunk),
                None => is_over = true,
            }
        }
        let records = page.read(self.parser).map_err(Failure::undecodable_reply)?;
        if let Some((request, _, page)) = self.open.take_if(|_| is_over) {
            self.finish_page(request, page)?;
        }
        Ok(Some(records))
    }

    pub(crate) fn version(self) -> Version {
        self.version
    }

    fn finish_page(&mut self, mut request: Request, page: PageParser) -> Result<(), Failure> {
        let PageParser { metadata, state, bytes, .. } = page;
        let metadata = metadata
            .filter(|_| state == ParserState::End)
            .ok_or_else(|| Failure::undecodable_reply(Error::custom("it ends early")))?;
        self.version = metadata.resource_version.unwrap_or_default().as_str().into();
        if let (Call::List { limit, after, .. }, Some(token)) =
            (&mut request.call, metadata.continue_.filter(|token| !token.is_empty()))
        {
            (*limit, *after) = (if self.may_grow { next_limit(*limit, bytes) } else { *limit }, Some(token));
            self.next = Some(request);
        }
        Ok(())
    }
}

/// The `limit` for the next page, given that the last page had `limit` objects in `bytes` bytes.
fn next_limit(limit: u32, bytes: usize) -> u32 {
    let fitting = MAX_PAGE_BYTES / (bytes / limit as usize).max(1);
    (fitting.min(MAX_PAGE_ITEMS) as u32).min(limit * 8).max(FIRST_PAGE_ITEMS)
}

/// The incremental parser of one page: a pure state machine.
#[derive(Default)]
struct PageParser {
    unread: Vec<u8>,
    state: ParserState,
    metadata: Option<ListMeta>,
    bytes: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum ParserState {
    #[default]
    Start,
    AmongMembers,
    AmongItems,
    End,
}

impl PageParser {
    /// Parses the buffered bytes, and returns the items that are complete.
    fn read(&mut self, parser: &Parser) -> serde_json::Result<Vec<Arc<Record>>> {
        let (unread, mut records) = (std::mem::take(&mut self.unread), Vec::new());
        let mut rest = unread.as_slice();
        while let Some(after) = self.step(rest.trim_ascii_start(), parser, &mut records)? {
            rest = after;
        }
        let read = unread.len() - rest.len();
        (self.unread, self.bytes) = (unread, self.bytes + read);
        self.unread.drain(..read);
        Ok(records)
    }

    /// Parses one token, member or item. Returns the remaining bytes, or `None` if more bytes are needed.
    fn step<'a>(
        &mut self,
        bytes: &'a [u8],
        parser: &Parser,
        records: &mut Vec<Arc<Record>>,
    ) -> serde_json::Result<Option<&'a [u8]>> {
        let rest;
        (self.state, rest) = match (self.state, bytes) {
            (_, []) => return Ok(None),
            (ParserState::Start, [b'{', rest @ ..]) | (ParserState::AmongItems, [b']', rest @ ..]) => {
                (ParserState::AmongMembers, rest)
            }
            (ParserState::AmongMembers | ParserState::AmongItems, [b',', rest @ ..]) => (self.state, rest),
            (ParserState::AmongMembers, [b'}', rest @ ..]) => (ParserState::End, rest),
            (ParserState::AmongItems, _) => {
                let Some((head, rest)) = first::<ObjectHead>(bytes)? else { return Ok(None) };
                let json = str::from_utf8(&bytes[..bytes.len() - rest.len()]).map_err(Error::custom)?;
                records.push(Arc::new(parser.record(json, head)?));
                (ParserState::AmongItems, rest)
            }
            (ParserState::AmongMembers, _) => {
                let Some((name, rest)) = first::<String>(bytes)? else { return Ok(None) };
                let Some(value) = rest.trim_ascii_start().strip_prefix(b":") else { return Ok(None) };
                match (name.as_str(), value.trim_ascii_start()) {
                    ("items", [b'[', rest @ ..]) => (ParserState::AmongItems, rest),
                    ("metadata", value) => {
                        let Some((metadata, rest)) = first(value)? else { return Ok(None) };
                        self.metadata = Some(metadata);
                        (ParserState::AmongMembers, rest)
                    }
                    (_, value) => match first::<IgnoredAny>(value)? {
                        // Require a byte after the value, because a number at the end of the buffer may be cut off.
                        Some((_, rest @ [_, ..])) => (ParserState::AmongMembers, rest),
                        _ => return Ok(None),
                    },
                }
            }
            (ParserState::Start | ParserState::End, _) => return Err(Error::custom("it is no list")),
        };
        Ok(Some(rest))
    }
}

/// Parses the first JSON value in `bytes`. Returns the value and the remaining bytes, or `None` if the value is cut
/// off.
fn first<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> serde_json::Result<Option<(T, &'a [u8])>> {
    let mut values = serde_json::Deserializer::from_slice(bytes).into_iter();
    match values.next() {
        Some(Ok(value)) => Ok(Some((value, &bytes[values.byte_offset()..]))),
        // serde_json reports some cut-off numbers, such as `1.`, as invalid instead of incomplete.
        Some(Err(error)) if !error.is_eof() && !bytes.last().is_some_and(|last| b"+-.eE".contains(last)) => {
            Err(error)
        }
        Some(Err(_)) | None => Ok(None),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn pages_grow_while_their_objects_are_small_and_shrink_again() {
        let after = |limit, each: usize| next_limit(limit, limit as usize * each);
        assert_eq!(
            [after(500, 1000), after(4000, 1000), after(10_000, 32 << 10), after(500, 1 << 20)],
            [4000, 10_000, 1024, 500]
        );
    }

    #[test]
    fn a_list_reads_the_same_wherever_it_is_cut_and_never_as_whole_before_it_is() {
        let item = |name: &str| json!({"metadata": {"name": name, "labels": {"a": "b"}}, "spec": ["]},\"é\u{1}😀", -1.5e-30, true, null, {}]});
        let list = json!({"apiVersion": "v1", "count": 12, "items": [item("a"), item("é")], "metadata": {"resourceVersion": "7"}});
        let read_whole: serde_json::Value = list.to_string().parse().unwrap();
        for text in [list.to_string(), format!("{list:#}\n")] {
            for cut in 0..text.trim_end().len() {
                let (mut page, mut items) = (PageParser::default(), Vec::new());
                for chunk in [&text.as_bytes()[..cut], &text.as_bytes()[cut..]] {
                    assert_ne!(page.state, ParserState::End);
                    page.unread.extend(chunk);
                    items.extend(
                        page.read(&Parser::new("test"))
                            .unwrap()
                            .iter()
                            .map(|record| record.json().parse::<serde_json::Value>().unwrap()),
                    );
                }
                assert_eq!(
                    (json!(items), page.state),
                    (read_whole["items"].clone(), ParserState::End),
                    "cut at {cut}"
                );
                assert_eq!(page.metadata.unwrap().resource_version.unwrap(), "7");
            }
        }
    }
}
