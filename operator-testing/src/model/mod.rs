//! A model of the API server, in memory. A [`Harness`](crate::Harness) and a [`Simulation`](crate::Simulation) run on
//! it.
//!
//! The test `conformance` sends the same random requests to the model and to a real server, and compares the replies. A
//! request whose result the model cannot tell gets a 501, and fails the test that it was sent in.
//!
//! | Module | Job |
//! |---|---|
//! | [`request`], [`refusal`] | What comes in, and the errors that go out |
//! | [`store`] | The objects, and every change to them |
//! | [`resources`], [`schema`], [`built_in`], [`crds`], [`discovery`] | The kinds that are served |
//! | [`read`], [`watch`], [`write`](mod@write), [`delete`] | The verbs |
//! | [`authorization`], [`decoding`], [`apply`], [`webhooks`], [`metadata`], [`validation`], [`cel`] | The steps of a write |
//! | [`collector`] | What follows from a deletion |

mod apply;
mod authorization;
mod built_in;
mod cel;
mod collector;
mod crds;
mod decoding;
mod delete;
mod discovery;
mod metadata;
mod read;
mod refusal;
pub(crate) mod request;
pub(crate) mod resources;
mod schema;
pub(crate) mod store;
mod validation;
mod watch;
mod webhooks;
mod write;

use std::{collections::BTreeMap, sync::Arc};

use futures::{FutureExt, future::BoxFuture};
use http::{Method, Response};
use k8s_openapi::jiff::Timestamp;
use operator_core::{
    Verb,
    inspection::{self, Description, is_built_in_group},
};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use serde_json::{Value, json};
use tokio::sync::Notify;

use self::{
    refusal::{Outcome, Review, Stop},
    request::{APPLY, ApiRequest, User},
    resources::{Resource, Resources},
    store::Store,
    watch::Watch,
    webhooks::Webhooks,
};
use crate::{
    error::{self, Context, Error, Result},
    naming::{self, Address, stamp, text_at},
    objects::MANAGER,
    proxy::relay::{Body, Broken, json_reply},
};

/// Sends a review to the webhook at a path. The error says why no review came back.
pub(crate) type Reviewer =
    Arc<dyn Fn(String, Vec<u8>) -> BoxFuture<'static, Result<Value, String>> + Send + Sync>;

pub(crate) struct Model {
    state: Mutex<State>,
    reviewer: Mutex<Option<Reviewer>>,
    /// For each plural, what its watches wait on.
    news: Mutex<BTreeMap<String, Arc<Notify>>>,
    /// Notified of every change that may give the garbage collector work.
    pub(crate) garbage: Notify,
    /// Held while the garbage collector works.
    collecting: tokio::sync::Mutex<()>,
    /// The requests that were not modelled, since the last check.
    unmodelled: Mutex<Vec<String>>,
}

#[derive(Clone, Default)]
struct State {
    store: Store,
    resources: Resources,
    webhooks: Webhooks,
    now: Timestamp,
    /// How many writes have been sent.
    serial: u64,
    restarts: u64,
    collects_garbage: bool,
    /// Whether a watch can start with a list, as it can on etcd 3.5.
    streams_lists: bool,
}

enum Reply {
    Json(u16, Value),
    Watch(Watch),
}

/// One attempt at a request. An attempt changes nothing until it has the answer of every webhook that it needs. If it
/// lacks one, it stops with [`Stop::Awaits`], and the request is attempted again once the webhook has answered.
struct Exchange<'a> {
    state: &'a mut State,
    request: &'a ApiRequest,
    resource: &'a Resource,
    /// Every version of the resource, if it is a custom one.
    versions: &'a [Arc<Resource>],
    answers: &'a [(Review, Result<Value, String>)],
}

impl Model {
    pub(crate) fn new(now: Timestamp, collects_garbage: bool) -> Self {
        Self::numbered(0, now, collects_garbage)
    }

    /// Returns the model of a member cluster. Models with different numbers never give out the same UID.
    pub(crate) fn another(&self, number: usize) -> Self {
        let State { now, collects_garbage, .. } = *self.state.lock();
        Self::numbered(number, now, collects_garbage)
    }

    fn numbered(number: usize, now: Timestamp, collects_garbage: bool) -> Self {
        let model =
            Self::with(State { now, collects_garbage, serial: (number as u64) << 32, ..State::default() });
        model.compact(false);
        ["default", "kube-node-lease", "kube-public", "kube-system"]
            .iter()
            .for_each(|name| model.create_namespace(name));
        model
    }

    fn with(state: State) -> Self {
        let (reviewer, news, garbage, collecting, unmodelled) = Default::default();
        Self { state: state.into(), reviewer, news, garbage, collecting, unmodelled }
    }

    /// Returns a separate model with the same objects.
    pub(crate) fn copy(&self, streams_lists: bool) -> Self {
        Self::with(State { streams_lists, ..self.state.lock().clone() })
    }

    pub(crate) fn store(&self) -> MappedMutexGuard<'_, Store> {
        MutexGuard::map(self.state.lock(), |state| &mut state.store)
    }

    pub(crate) fn now(&self) -> Timestamp {
        self.state.lock().now
    }

    pub(crate) fn set_time(&self, now: Timestamp) {
        self.state.lock().now = now;
    }

    /// The resource of a kind, if the kind is served in that API version.
    pub(crate) fn resource(&self, api_version: &str, kind: &str) -> Option<Arc<Resource>> {
        self.state
            .lock()
            .resources
            .served()
            .find(|found| found.kind == kind && found.api_version == api_version)
            .cloned()
    }

    pub(crate) fn resource_by_plural(&self, api_version: &str, plural: &str) -> Option<Arc<Resource>> {
        self.state.lock().resources.find(api_version, plural).cloned()
    }

    /// Creates the namespace if it does not exist, without asking any webhook.
    pub(crate) fn create_namespace(&self, name: &str) {
        let webhooks = std::mem::take(&mut self.state.lock().webhooks);
        if self.state.lock().namespace(name).is_none() {
            let namespace = json!({"metadata": {"name": name}});
            let target = "/api/v1/namespaces?fieldManager=kube-apiserver";
            self.send(ApiRequest::new(User::cluster(), Method::POST, target, "", &namespace)).now_or_never();
        }
        self.state.lock().webhooks = webhooks;
    }

    /// Makes the model call the webhooks of `operator`, through `reviewer`.
    pub(crate) fn add_webhooks(&self, operator: &Description, reviewer: Reviewer) {
        let Some(setup) = &operator.webhooks else { return };
        let Webhooks { configurations, converted } = &mut self.state.lock().webhooks;
        configurations.retain(|old| {
            setup.configurations.iter().all(|new| new["metadata"]["name"] != old["metadata"]["name"])
        });
        configurations.extend(setup.configurations.iter().cloned());
        converted.extend(operator.crds.iter().map(|crd| text_at(crd, "/metadata/name").to_owned()));
        *self.reviewer.lock() = Some(reviewer);
    }

    /// Whether a write goes on if the webhook at `path` does not answer.
    pub(crate) fn fails_open(&self, path: &str) -> bool {
        let state = self.state.lock();
        let mut all =
            state.webhooks.configurations.iter().filter_map(|found| found["webhooks"].as_array()).flatten();
        all.any(|webhook| webhooks::path_of(webhook) == path && webhook["failurePolicy"] == "Ignore")
    }

    /// Forgets the changes so far, so that no watch can continue from an earlier version. With `is_restart`, also ends
    /// every open watch.
    pub(crate) fn compact(&self, is_restart: bool) {
        let mut state = self.state.lock();
        (state.store.compacted, state.restarts) =
            (state.store.version(), state.restarts + u64::from(is_restart));
        self.news.lock().values().for_each(|news| news.notify_waiters());
    }

    /// Fails if a request was not modelled, even if its sender ignored the error. Each request is reported once.
    pub(crate) fn check_modelled(&self) -> Result {
        let mut problems = std::mem::take(&mut *self.unmodelled.lock());
        problems.dedup();
        if problems.is_empty() { Ok(()) } else { Err(Error(problems.join("\n"))) }
    }

    /// The digest of the objects that a list of `target` has, or `None` if the kind is not served.
    pub(crate) fn digest(&self, target: &str) -> Option<u64> {
        let mut request = ApiRequest::new(User::test(), Method::GET, target, "", &Value::Null);
        request.accept = "as=PartialObjectMetadata".into();
        let resource = self.resource_by_plural(&request.info.api_version, &request.info.plural)?;
        let list = |exchange: &mut Exchange| exchange.selected(exchange.state.store.version());
        let objects = self.run(&request, &resource, list).now_or_never()?.ok()?;
        Some(inspection::digest(objects.iter().map(|(_, object)| stamp(object))))
    }

    /// Answers a request that is not a watch. The error is the `Status` of a refusal.
    pub(crate) async fn send(&self, request: ApiRequest) -> Result<Value, Value> {
        match self.answer(request).await? {
            (Reply::Json(_, body), _) => Ok(body),
            (Reply::Watch(_), _) => Ok(Value::Null),
        }
    }

    /// Applies `object`, or its status, as the test does.
    pub(crate) async fn apply(&self, object: &Value, to_status: bool) -> Result<Value> {
        let [api_version, kind, name] = naming::identity(object)?;
        let resource =
            self.resource(api_version, kind).ok_or_else(|| naming::not_served(api_version, kind))?;
        let path = resource.path(
            object["metadata"]["namespace"].as_str().filter(|name| !name.is_empty()).or(Some("default")),
            name,
        );
        let target =
            format!("{path}{}?fieldManager={MANAGER}&force=true", if to_status { "/status" } else { "" });
        let applied = self.send(ApiRequest::new(User::test(), Method::PATCH, &target, APPLY, object)).await;
        applied.map_err(plainly).cannot(format_args!("apply {kind} {name}"))
    }

    pub(crate) async fn serve(
        self: Arc<Self>,
        user: Arc<User>,
        request: http::Request<kube::client::Body>,
    ) -> Result<Response<Body>, Broken> {
        let (head, body) = request.into_parts();
        Ok(match self.answer(ApiRequest::from_http(user, &head, body.collect_bytes().await?)).await {
            Ok((Reply::Json(code, body), _)) => json_reply(code, &body)?,
            Ok((Reply::Watch(watch), request)) => Response::new(watch.into_body(self, request)),
            Err(status) => json_reply(status["code"].as_u64().unwrap_or(500) as u16, &status)?,
        })
    }

    async fn answer(&self, mut request: ApiRequest) -> Result<(Reply, ApiRequest), Value> {
        {
            let mut state = self.state.lock();
            state.serial += u64::from(!request.info.verb.is_read());
            (request.time, request.serial) = (state.now, state.serial);
        }
        match self.route(&request).await {
            Ok(reply) => Ok((reply, request)),
            Err(stop) => Err(self.status_of(&request, stop)),
        }
    }

    async fn route(&self, request: &ApiRequest) -> Outcome<Reply> {
        let info = &request.info;
        if info.plural.is_empty() {
            return Ok(Reply::Json(200, self.state.lock().resources.document(&request.path)?));
        } else if matches!(info.group(), "authentication.k8s.io" | "authorization.k8s.io") {
            return Ok(Reply::Json(201, authorization::review(request)?));
        } else if request.accept.contains("as=Table")
            || request.accept.starts_with("application/vnd.kubernetes")
        {
            return Err(Stop::NotModelled("a reply as a table or in protobuf".into()));
        }
        let resource = match self.resource_by_plural(&info.api_version, &info.plural) {
            Some(resource) => resource,
            None if is_built_in_group(info.group()) => {
                return Err(Stop::NotModelled("that built-in resource".into()));
            }
            None => return Err(Stop::unknown_path()),
        };
        let is_in_scope = info.namespace.is_some() == resource.is_namespaced
            || (info.namespace.is_none() && matches!(info.verb, Verb::List | Verb::Watch));
        match info.subresource.as_deref() {
            _ if !is_in_scope => return Err(Stop::unknown_path()),
            Some(name) if resource.subresources.iter().all(|known| known != name) => {
                return Err(if resource.crd.is_some() {
                    resource.not_found(request.name())
                } else {
                    Stop::unknown_path()
                });
            }
            Some(name) if name != "status" => {
                return Err(Stop::NotModelled(format!("the subresource `{name}`")));
            }
            _ => {}
        }
        let step = |exchange: &mut Exchange| {
            exchange.authorize(&info.verb.to_string())?;
            let reply = match (info.verb, request.is_for_status()) {
                (Verb::List, _) => return exchange.list(),
                (Verb::Watch, _) => return exchange.watch(resource.clone()),
                (Verb::DeleteCollection, _) => return exchange.delete_collection(),
                (Verb::Get, _) => exchange.get(),
                (Verb::Create, false) if info.name.is_none() => exchange.create(),
                (Verb::Update, _) => exchange.update(),
                (Verb::Patch, _) => exchange.patch(),
                (Verb::Delete, false) => exchange.delete(),
                _ => Err(Stop::new(
                    405,
                    "MethodNotAllowed",
                    "the server does not allow this method on the resource",
                )),
            };
            reply.map(|reply| match reply {
                Reply::Json(code, object) if request.wants_only_metadata() => {
                    Reply::Json(code, exchange.shown(&object).into_owned())
                }
                reply => reply,
            })
        };
        self.run(request, &resource, step).await
    }

    /// Attempts `step` until it has the answers of all the webhooks that it needs.
    async fn run<T>(
        &self,
        request: &ApiRequest,
        resource: &Resource,
        step: impl Fn(&mut Exchange) -> Outcome<T>,
    ) -> Outcome<T> {
        let mut answers = Vec::new();
        loop {
            let review = {
                let mut state = self.state.lock();
                let (versions, before) = (state.resources.versions_of(resource), state.store.version());
                let outcome = step(&mut Exchange {
                    state: &mut state,
                    request,
                    resource,
                    versions: &versions,
                    answers: &answers,
                });
                self.announce(&state, before);
                match outcome {
                    Err(Stop::Awaits(review)) => review,
                    Err(stop) => return Err(Stop::Refused(self.status_of(request, stop))),
                    done => return done,
                }
            };
            let reviewer = self.reviewer.lock().clone();
            let answer = match reviewer {
                Some(reviewer) => reviewer(review.path.clone(), review.body.to_string().into_bytes()).await,
                None => Err("no replica is running".into()),
            };
            answers.push((review, answer));
        }
    }

    fn status_of(&self, request: &ApiRequest, stop: Stop) -> Value {
        let need = match stop {
            Stop::Refused(status) => return status,
            Stop::NotModelled(need) => need,
            Stop::Awaits(_) => "a webhook".into(),
        };
        let message = format!(
            "`{request}` needs {need}, which the in-memory API server does not model. Test this on a real one, with a `Cluster`"
        );
        self.unmodelled.lock().push(message.clone());
        refusal::status(501, "NotImplemented", message)
    }

    /// Wakes the watches that the changes after `version` concern.
    fn announce(&self, state: &State, version: u64) {
        let (changes, news) = (state.store.changes_after(version), self.news.lock());
        for change in changes {
            let is_crd = change.address.plural == "customresourcedefinitions";
            let concerned = news.iter().filter(|(plural, _)| is_crd || **plural == change.address.plural);
            concerned.for_each(|(_, news)| news.notify_waiters());
        }
        if !changes.is_empty() && (!state.store.unchecked.is_empty() || !state.store.being_deleted.is_empty())
        {
            self.garbage.notify_one();
        }
    }

    fn news_of(&self, plural: &str) -> Arc<Notify> {
        self.news.lock().entry(plural.into()).or_default().clone()
    }
}

/// The message of a refusal, with a hint for common mistakes.
pub(crate) fn plainly(status: Value) -> String {
    error::plainly(kube::Error::Api(serde_json::from_value(status).unwrap_or_default()))
}

impl State {
    fn namespace(&self, name: &str) -> Option<&Value> {
        let address =
            Address { group: String::new(), plural: "namespaces".into(), namespace: None, name: name.into() };
        self.store.get(&address).map(|namespace| &**namespace)
    }
}

impl<'a> Exchange<'a> {
    fn address(&self) -> Address {
        self.resource.address(self.request.info.namespace.as_deref(), self.request.name())
    }

    /// The object that the request names, in the request's API version.
    fn stored(&self) -> Outcome<Option<Value>> {
        let stored = self.state.store.get(&self.address());
        stored.map(|stored| Ok(self.convert(stored, self.resource)?.into_owned())).transpose()
    }

    fn version(&self, api_version: &str) -> Option<&'a Resource> {
        let mut versions = [self.resource].into_iter().chain(self.versions.iter().map(|version| &**version));
        versions.find(|version| version.api_version == api_version)
    }

    fn storage_version(&self) -> &'a Resource {
        let stored =
            self.versions.iter().find(|version| version.crd.as_ref().is_some_and(|crd| crd.is_stored));
        stored.map_or(self.resource, |version| version)
    }

    /// A deletion can ask for a dry run in its body too.
    fn is_dry_run(&self) -> bool {
        let is_in_body = || self.request.body().is_ok_and(|options| options["dryRun"][0] == "All");
        self.request.parameter("dryRun") == "All"
            || (matches!(self.request.info.verb, Verb::Delete | Verb::DeleteCollection) && is_in_body())
    }
}
