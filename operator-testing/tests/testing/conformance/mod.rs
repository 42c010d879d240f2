//! Sends the same random requests to the model of the API server and to a real one, and compares the status codes, the
//! bodies with their managed fields, and the watch events.
//!
//! `CONFORMANCE_REQUESTS` sets the number of requests, and `CONFORMANCE_SEED` the seed of the first round. Each round
//! has a namespace of its own, and can be run alone.

mod comparison;
pub mod kinds;
mod requests;

use std::collections::{BTreeMap, HashMap};

use fastrand::Rng;
use futures::{AsyncBufReadExt, StreamExt};
use k8s_openapi::jiff::Timestamp;
use serde_json::Value;

use self::{
    comparison::Names,
    kinds::{KINDS, Kind},
    requests::{APPLY, LABEL_SELECTORS, Request, Target},
};
use crate::kinds::{Cluster, Harness, Outcome, json};

const REQUESTS_IN_A_ROUND: usize = 50;
/// The test stops after this many rounds with a difference.
const MOST_DIFFERENCES: usize = 40;

struct Pair {
    harness: Harness,
    client: kube::Client,
    names: Names,
    /// The model's clock, which is the latest time that the server has put into `managedFields`. Whether a write that
    /// changes no field makes a new version can depend on whether a second has passed.
    now: Timestamp,
    /// How many requests got each status code. The model refuses with 501 what it does not model.
    codes: BTreeMap<u16, usize>,
    events: usize,
}

fn parse(body: &[u8]) -> Value {
    serde_json::from_slice(body).unwrap_or_default()
}

impl Pair {
    /// Returns the model's reply, or `None` if the model refuses the request as not modelled.
    fn ask_model(&mut self, request: &Request) -> Option<(u16, Vec<u8>)> {
        let reply = self.harness.send(request.to_http(), self.now);
        reply.inspect_err(|error| assert!(error.to_string().contains("does not model"), "{error}")).ok()
    }

    async fn ask_server(&self, request: &Request) -> (u16, Value) {
        let reply = self.client.send(self.names.translate(request).to_http().map(Into::into)).await.unwrap();
        (reply.status().as_u16(), parse(&reply.into_body().collect_bytes().await.unwrap()))
    }

    /// Sends `request` to both sides, and returns the model's reply. `prepare` edits each reply before the comparison.
    async fn send(&mut self, request: &Request, prepare: fn(&mut Value)) -> Result<Value, String> {
        if request.method != "DELETE" && self.ask_model(&request.clone().with("dryRun", "All")).is_none() {
            *self.codes.entry(501).or_default() += 1;
            return Ok(Value::Null);
        }
        let (real_code, mut real) = self.ask_server(request).await;
        let entries = real["metadata"]["managedFields"].as_array().into_iter().flatten();
        self.now = entries.filter_map(|entry| entry["time"].as_str()?.parse().ok()).fold(self.now, Ord::max);
        let (code, mut model) = self.ask_model(request).map(|(code, body)| (code, parse(&body))).unwrap();
        *self.codes.entry(code).or_default() += 1;
        [&mut model, &mut real].into_iter().for_each(prepare);
        let outcome = if code == real_code {
            self.names.compare(&model, &real)
        } else {
            Err(format!("the codes are {code} and {real_code}"))
        };
        let Request { method, path, query, media_type, body } = request;
        outcome.map_err(|difference| {
            format!("{difference}\n  request: {method} {path} {query:?} {media_type} {body}\n  model: {model}\n  server: {real}")
        })?;
        Ok(model)
    }

    async fn round(&mut self, seed: u64) -> Result<(), String> {
        let (mut random, namespace) = (Rng::with_seed(seed), format!("round-{seed}"));
        self.names = Names::default();
        let create = |path: &str, kind, name: &str| {
            Request::new("POST", path, json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}}))
                .with("fieldManager", "test")
        };
        let pages = format!("/api/v1/namespaces/{namespace}/configmaps");
        self.send(&create(&pages, "ConfigMap", "too-early"), |_| {}).await?;
        let owner = self.send(&create("/api/v1/namespaces", "Namespace", &namespace), |_| {}).await?;
        if seed % 10 == 9 {
            return self.collect_garbage(&pages, &mut random).await;
        }
        let other = self.send(&create(&pages, "ConfigMap", "owner"), |_| {}).await?;
        let mut owners = [&owner, &other].map(requests::reference_to);
        owners.iter_mut().for_each(|owner| owner["controller"] = json!(random.u8(..3) == 0));
        let kind = &KINDS[(seed % 10) as usize];
        let collection_at = |version: &str| format!("{version}/namespaces/{namespace}/{}", kind.plural);
        let start = self.add_marker(kind, &collection_at(kind.versions[0]), "start", "web").await?;

        let (mut earlier, mut next_pages) = (Vec::new(), HashMap::<String, Request>::new());
        for _ in 0..REQUESTS_IN_A_ROUND {
            let (version, name) =
                (*random.choice(kind.versions).unwrap(), random.choice(["a", "a", "a", "b"]).unwrap());
            let collection = collection_at(version);
            let found = self.ask_model(&Request::new("GET", format!("{collection}/{name}"), Value::Null));
            let current =
                found.filter(|(code, _)| *code == 200).map(|(_, body)| parse(&body)).unwrap_or_default();
            let next_page = next_pages.get(&collection).cloned();
            let target = Target {
                kind,
                version,
                collection,
                name,
                current: current.clone(),
                owners: &owners,
                earlier: &earlier,
                next_page,
            };
            let request = target.random_request(&mut random);
            if request.query.iter().any(|(name, _)| *name == "limit")
                && !next_pages.contains_key(&request.path)
            {
                self.names.forget_tokens();
                next_pages.clear();
            }
            let reply = self
                .send(&request, |_| {})
                .await
                .map_err(|difference| format!("{difference}\n  before: {current}"))?;
            if request.method == "GET" && reply.get("items").is_some() {
                let mut next = next_pages.remove(&request.path).unwrap_or(request.clone());
                next.query.retain(|(name, _)| *name != "continue");
                let token = reply["metadata"]["continue"].as_str().filter(|token| !token.is_empty());
                next_pages.extend(token.map(|token| (request.path.clone(), next.with("continue", token))));
            } else if request.method == "DELETE" {
                // A deletion of a collection does not show the versions that it has made.
                self.send(&Request::new("GET", collection_at(version), Value::Null), |_| {}).await?;
            }
            earlier.extend(current.get("metadata").cloned());
        }

        let collection = collection_at(random.choice(kind.versions).unwrap());
        for tier in ["web", "db", "none"] {
            self.add_marker(kind, &collection_at(kind.versions[0]), &format!("end-{tier}"), tier).await?;
        }
        let watch = |version: &Value| {
            Request::new("GET", &collection, Value::Null)
                .with("watch", true)
                .with("resourceVersion", version.as_str().unwrap())
        };
        self.compare_events(watch(&start["metadata"]["resourceVersion"])).await?;
        let lagging = random.choice(&earlier).unwrap_or(&start["metadata"]);
        self.compare_events(
            watch(&lagging["resourceVersion"]).with("labelSelector", random.choice(LABEL_SELECTORS).unwrap()),
        )
        .await?;
        if seed % 10 < 4 && kind.kind == "Widget" {
            self.compare_events(watch(&json!("1"))).await?;
        }
        Ok(())
    }

    /// Creates an object that marks a place in the events. Every selector selects at least one of the last markers.
    async fn add_marker(
        &mut self,
        kind: &Kind,
        collection: &str,
        name: &str,
        tier: &str,
    ) -> Result<Value, String> {
        let labels = if tier == "none" { json!({}) } else { json!({"tier": tier, "stage": "test"}) };
        for seed in 0.. {
            let metadata = json!({"name": name, "labels": labels});
            let object = requests::object_of(kind, kind.versions[0], metadata, &mut Rng::with_seed(seed));
            let request =
                Request::patch(APPLY, format!("{collection}/{name}"), object).with("fieldManager", "test");
            let reply = self.send(&request, |_| {}).await?;
            if reply["kind"] == kind.kind {
                return Ok(reply);
            }
        }
        unreachable!("some seed gives a valid object")
    }

    /// Reads as many events from the server as the model has.
    async fn compare_events(&mut self, watch: Request) -> Result<(), String> {
        let (_, body) = self.ask_model(&watch.clone().with("timeoutSeconds", 1)).unwrap();
        let events =
            Vec::from_iter(body.split(|byte| *byte == b'\n').filter(|line| !line.is_empty()).map(parse));
        assert!(!events.is_empty(), "{watch:?} has no events");
        let request = self.names.translate(&watch).with("timeoutSeconds", 60).to_http();
        let mut lines = std::pin::pin!(self.client.request_stream(request).await.unwrap().lines());
        for model in events {
            let real = lines.next().await.map(|line| parse(line.unwrap().as_bytes())).unwrap_or_default();
            let compared = self.names.compare(&model, &real);
            compared.map_err(|difference| {
                format!("{difference}\n  in an event of {watch:?}\n  model: {model}\n  server: {real}")
            })?;
            self.events += 1;
        }
        Ok(())
    }

    /// The real collector works in the background, in steps of its own. So after each request this waits until the
    /// server has the model's objects, and leaves out the versions and the managed fields.
    async fn collect_garbage(&mut self, collection: &str, random: &mut Rng) -> Result<(), String> {
        fn outline(reply: &mut Value) {
            reply.get_mut("items").and_then(Value::as_array_mut).into_iter().flatten().for_each(outline);
            if let Some(metadata) = reply.get_mut("metadata").and_then(Value::as_object_mut) {
                metadata.retain(|name, _| !matches!(name.as_str(), "resourceVersion" | "managedFields"));
            }
        }
        let (mut pages, list) = (Vec::new(), Request::new("GET", collection, Value::Null));
        let (are_trees, mut is_waiting) = (random.bool(), false);
        for _ in 0..REQUESTS_IN_A_ROUND / 2 {
            let request = requests::for_the_collector(collection, &pages, are_trees, is_waiting, random);
            let reply = self.send(&request, outline).await?;
            pages.extend((request.method == "POST").then_some(reply));
            let (mut model, began) = (parse(&self.ask_model(&list).unwrap().1), std::time::Instant::now());
            outline(&mut model);
            is_waiting = model.to_string().contains("foregroundDeletion");
            loop {
                let (_, mut real) = self.ask_server(&list).await;
                outline(&mut real);
                match self.names.compare(&model, &real) {
                    Ok(()) => break,
                    Err(difference) if began.elapsed().as_secs() > 120 => {
                        return Err(format!("{difference}\n  after {request:?}"));
                    }
                    Err(_) => tokio::time::sleep(began.elapsed() / 2).await,
                }
            }
        }
        Ok(())
    }
}

#[tokio::test]
async fn the_model_answers_random_requests_as_a_real_server_does() -> Outcome {
    let number = |name, usual| {
        std::env::var(name).map_or(usual, |text| text.parse().expect("it must be a whole number"))
    };
    let (count, first_seed) = (number("CONFORMANCE_REQUESTS", 1500), number("CONFORMANCE_SEED", 0));
    let setup = Cluster::builder().kubernetes("1.34").dedicated().garbage_collection(true);
    let cluster = setup.object(&kinds::widget_crd()).operator(kinds::gatekeeper).start().await?;
    let mut harness = Harness::new(kinds::gatekeeper)?;
    harness.apply(&kinds::widget_crd())?;
    let mut pair = Pair {
        harness,
        client: cluster.client(),
        names: Names::default(),
        now: Timestamp::UNIX_EPOCH,
        codes: BTreeMap::new(),
        events: 0,
    };

    let (mut differences, mut seed) = (Vec::new(), first_seed as u64);
    while pair.codes.values().sum::<usize>() < count && differences.len() < MOST_DIFFERENCES {
        differences
            .extend(pair.round(seed).await.err().map(|difference| format!("round {seed}: {difference}")));
        seed += 1;
    }
    let Pair { codes, events, .. } = &pair;
    println!(
        "{} requests and {events} events. Requests by status code: {codes:?}",
        codes.values().sum::<usize>()
    );
    assert!(differences.is_empty(), "the model differs from the server:\n\n{}", differences.join("\n\n"));
    let missing = Vec::from_iter(
        [200, 201, 400, 404, 409, 422, 500, 501].into_iter().filter(|code| !codes.contains_key(code)),
    );
    assert!(count < 1000 || missing.is_empty(), "no request got the codes {missing:?}");
    Ok(())
}
