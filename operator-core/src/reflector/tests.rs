//! Tests the reflector against a scripted server, on tokio's paused clock: which request follows each kind of failure,
//! and after what delay.

use http::{Request, Response};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::client::Body;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::*;
use crate::{
    cache::{
        caches::HeldStore,
        catalog::{Catalog, Namespaces},
        entry::Decoder,
    },
    client::connect::Connector,
    cluster::Cluster,
    env::Env,
    types::{
        kind::KindInfo,
        view::{Source, View},
    },
};

/// A status code and a body.
type Reply = (u16, String);

fn object(name: &str, version: u64) -> Value {
    json!({"metadata": {"name": name, "namespace": "default", "uid": name, "resourceVersion": version.to_string()}})
}

fn list(names: &[&str], version: u64) -> Reply {
    let items = Vec::from_iter(names.iter().map(|name| object(name, version)));
    (200, json!({"items": items, "metadata": {"resourceVersion": version.to_string()}}).to_string())
}

fn added(name: &str, version: u64) -> Reply {
    (200, format!("{}\n", json!({"type": "ADDED", "object": object(name, version)})))
}

fn refusal(code: u16, message: &str, retry_after: u32) -> Reply {
    (code, json!({"message": message, "details": {"retryAfterSeconds": retry_after}}).to_string())
}

fn no_streaming() -> Reply {
    refusal(422, "sendInitialEvents is forbidden", 0)
}

/// What the reflector had done when it sent one more request than the script answers.
struct Transcript {
    /// The requests, each as `stream`, `list`, or `watch` with its resource version.
    requests: Vec<String>,
    /// The time between each request and the next.
    pauses: Vec<Duration>,
    cached: Vec<String>,
    has_error: bool,
}

async fn play(script: impl IntoIterator<Item = Reply>) -> Transcript {
    let script = Arc::new(Mutex::new(Vec::from_iter(script).into_iter()));
    let (length, (sent, mut received)) = (script.lock().len(), mpsc::unbounded_channel());
    let server = tower::service_fn(move |request: Request<Body>| {
        let query = request.uri().query().unwrap();
        let version = query.split('&').find_map(|pair| pair.strip_prefix("resourceVersion="));
        let verb = match version {
            Some(version) => format!("watch {version}"),
            None if query.contains("sendInitialEvents") => "stream".into(),
            None => "list".into(),
        };
        sent.send((verb, tokio::time::Instant::now())).unwrap();
        let reply = script.lock().next();
        async move {
            let Some((code, body)) = reply else { return std::future::pending().await };
            Response::builder().status(code).body(Body::from(body.into_bytes()))
        }
    });
    let connector = Connector::in_memory(Env::system(), kube::Client::new(server, "default"));
    let namespaces = Namespaces { own: "default".into(), watched: Default::default() };
    let (cluster, informers) = Cluster::new(connector, "test", Catalog::default(), namespaces);
    let view = View::of(Source {
        kind: KindInfo::of::<ConfigMap>(),
        selectors: Default::default(),
        metadata_only: false,
    });
    let HeldStore { store, .. } = &cluster.caches.open(&view, Decoder::of::<ConfigMap>(), Origin::Opened);
    let _reflectors = cluster.start_reflectors(informers).unwrap();
    let mut requests = Vec::new();
    while requests.len() <= length {
        let next = timeout(Duration::from_hours(1), received.recv()).await;
        requests.push(next.expect("the reflector has given up").unwrap());
    }
    Transcript {
        pauses: requests.windows(2).map(|pair| pair[1].1 - pair[0].1).collect(),
        requests: requests.into_iter().map(|(verb, _)| verb).collect(),
        cached: store.read(|store| store.entries(None).map(|entry| entry.record.key.name().into()).collect()),
        has_error: store.last_error().is_some(),
    }
}

#[tokio::test(start_paused = true)]
async fn a_watch_that_ends_goes_on_from_its_last_event() {
    let played = play([no_streaming(), list(&["a"], 1), added("b", 2)]).await;
    assert_eq!(played.requests, ["stream", "list", "watch 1", "watch 2"]);
    assert_eq!(played.cached, ["a", "b"]);
}

#[tokio::test(start_paused = true)]
async fn an_expired_version_is_no_error_and_leads_to_a_list_that_does_not_try_streaming_again() {
    let played = play([no_streaming(), list(&["a"], 1), refusal(410, "too old", 0), list(&["b"], 9)]).await;
    assert_eq!(played.requests, ["stream", "list", "watch 1", "list", "watch 9"]);
    assert_eq!((played.cached, played.has_error), (vec!["b".into()], false));
}

#[tokio::test(start_paused = true)]
async fn a_failing_list_is_reported_and_retried_with_a_growing_delay_of_at_most_thirty_seconds() {
    let played = play([no_streaming()].into_iter().chain(vec![refusal(500, "etcd is down", 0); 14])).await;
    for (pause, failures) in played.pauses[1..].iter().zip(0..) {
        let longest = Duration::from_millis(100 << failures).min(Duration::from_secs(30));
        assert!(
            (longest / 2..=longest + Duration::from_millis(1)).contains(pause),
            "{pause:?} after {failures}"
        );
    }
    assert!(played.has_error);
}

#[tokio::test(start_paused = true)]
async fn a_list_that_is_cut_off_changes_nothing() {
    let (code, whole) = list(&["b", "c"], 9);
    let played = play([
        no_streaming(),
        list(&["a"], 1),
        refusal(410, "too old", 0),
        (code, whole[..whole.len() - 1].into()),
    ])
    .await;
    assert_eq!((played.cached, played.has_error), (vec!["a".into()], true));
    assert_eq!(played.requests.last().unwrap(), "list");
}

#[tokio::test(start_paused = true)]
async fn a_refused_watch_waits_as_long_as_the_server_asks_and_needs_no_new_list() {
    let played = play([no_streaming(), list(&["a"], 1), refusal(429, "later", 7), added("b", 2)]).await;
    assert_eq!(played.requests[2..], ["watch 1", "watch 1", "watch 2"]);
    assert_eq!((played.pauses[2].as_secs(), played.has_error), (7, false));
}

#[tokio::test(start_paused = true)]
async fn a_server_that_is_filling_its_cache_is_asked_again_soon_and_reported_only_if_that_lasts() {
    for (refusals, is_reported) in [(2, false), (9, true)] {
        let warming_up = vec![refusal(429, "storage is (re)initializing", 1); refusals];
        let played = play([no_streaming(), list(&[], 1)].into_iter().chain(warming_up)).await;
        assert_eq!((played.has_error, played.pauses[2].as_secs()), (is_reported, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_kind_that_cannot_be_watched_is_polled() {
    let played = play([
        no_streaming(),
        list(&["a"], 1),
        refusal(405, "no watch", 0),
        list(&["a"], 1),
        list(&["b"], 2),
    ])
    .await;
    assert_eq!(played.requests[2..], ["watch 1", "list", "list", "list"]);
    assert_eq!((played.pauses[4], played.cached), (POLL_INTERVAL, vec!["b".into()]));
}
