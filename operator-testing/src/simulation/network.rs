//! The network between the replicas and the model. Every message takes a random time, and a fault can delay or lose it.
//!
//! A replica's request passes through here, then through its [`Relay`], which applies the faults that the scenario
//! injects itself, and then reaches the model.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{FutureExt, StreamExt};
use http::{Response, request::Parts};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use operator_core::{Verb, inspection::Description};
use tokio::time::{Instant, sleep, timeout};

use super::{
    case::{FaultKind, Trigger},
    node::{Condition, Node},
    storm::{DueFault, spread},
    world::World,
};
use crate::{
    Request,
    model::request::User,
    proxy::relay::{Body, Broken, Relay, injected, json_reply},
};

type Reply = Result<Response<Body>, Broken>;

/// How long the API server works on a write that states no timeout.
const USUAL_TIMEOUT: Duration = Duration::from_secs(2);

fn timeout_in(query: &str) -> Option<Duration> {
    let milliseconds =
        query.split('&').find_map(|parameter| parameter.strip_prefix("timeout=")?.strip_suffix("ms"));
    Some(Duration::from_millis(milliseconds?.parse().ok()?))
}

fn broken<T>() -> Result<T, Broken> {
    Err("the connection broke".into())
}

/// One request of a replica.
struct Transfer {
    world: Arc<World>,
    /// The member cluster that the request is for, if any.
    member: Option<Arc<World>>,
    node: Arc<Node>,
    request: Request,
    /// The request as the story names it. It is empty unless a fault is due.
    title: String,
    faults: Vec<DueFault>,
}

impl World {
    /// The time that one message takes. It is usually a few milliseconds at most.
    pub(super) fn latency(&self) -> Duration {
        let mut random = self.random.lock();
        Duration::from_millis(if random.u8(..32) == 0 { random.u64(..40) } else { random.u64(..3) })
    }

    async fn travel(&self) {
        let latency = self.latency();
        if !latency.is_zero() {
            sleep(latency).await;
        }
    }

    /// A client that reaches the model at once. The model gives up on a request at the request's timeout.
    pub(super) fn server(self: &Arc<Self>, user: User) -> kube::Client {
        let (world, user) = (self.clone(), Arc::new(user));
        kube::Client::new(
            tower::service_fn(move |request| world.clone().serve(user.clone(), request)),
            "default",
        )
    }

    async fn serve(self: Arc<Self>, user: Arc<User>, request: http::Request<kube::client::Body>) -> Reply {
        self.model.set_time(self.now());
        let limit = timeout_in(request.uri().query().unwrap_or_default());
        let reply = self.model.clone().serve(user, request).inspect(|_| self.note_version());
        match limit {
            Some(limit) => {
                timeout(limit, reply).await.unwrap_or_else(|_| Ok(json_reply(504, &injected(504))?))
            }
            None => reply.await,
        }
    }

    /// The scenario's client. No fault happens to its requests, but each of its writes can trigger faults.
    pub(crate) fn test_client(self: &Arc<Self>) -> kube::Client {
        let (world, user) = (self.clone(), User::test());
        let service = tower::service_fn(move |request: http::Request<kube::client::Body>| {
            let (world, user) = (world.clone(), user.clone());
            async move {
                if request.method() == http::Method::GET {
                    return world.serve(user, request).await;
                }
                let (head, body) = request.into_parts();
                let body = body.collect_bytes().await?;
                let (write, faults) = (Request::new(&head, &body, 0, None), world.due_at(Trigger::Step));
                let title = format!("the test: {write}");
                world.test_writes.lock().push(write);
                world.strike_around(&faults, None, &title, false);
                let reply = world.clone().serve(user, http::Request::from_parts(head, body.into())).await;
                world.strike_around(&faults, None, &title, true);
                reply
            }
        });
        kube::Client::new(service, "default")
    }

    pub(super) fn client_of(
        self: &Arc<Self>,
        node: &Arc<Node>,
        relay: Relay,
        operator: &Arc<Description>,
    ) -> kube::Client {
        let (world, node, relay, description) =
            (self.clone(), node.clone(), Arc::new(relay), operator.clone());
        let service = tower::service_fn(move |request: http::Request<kube::client::Body>| {
            let (world, node, mut relay, operator) =
                (world.clone(), node.clone(), relay.clone(), description.clone());
            async move {
                let (head, body) = request.into_parts();
                let (body, host) = (body.collect_bytes().await?, head.headers.get(http::header::HOST));
                let member = host
                    .map(|host| {
                        world.member_at(host.to_str().unwrap_or_default()).ok_or("there is no such host")
                    })
                    .transpose()?;
                if let Some(member) = &member {
                    let server = member.server(User::in_member(
                        &operator,
                        node.number,
                        world.deployment.has_all_rights,
                    ));
                    relay =
                        Arc::new(Relay::new(member.traffic.clone(), server, Some((node.number, &operator))));
                }
                Transfer::new(world, member, node, relay.describe(&head, &body)).run(relay, head, body).await
            }
        });
        kube::Client::new(service, &operator.namespace)
    }
}

impl Transfer {
    fn new(world: Arc<World>, member: Option<Arc<World>>, node: Arc<Node>, request: Request) -> Self {
        let is_lock_write = request.is_for_lock && !request.is_for_a_member && !request.verb.is_read();
        let faults = if request.parameter("end").is_some() && request.is_outside_call() {
            let of_calls = &mut world.storm.lock().of_calls;
            let own = of_calls
                .extract_if(.., |(number, name, _)| (*number, &*name) == (node.number, &request.name))
                .next();
            own.map(|(.., faults)| faults).unwrap_or_default()
        } else if request.is_work() || request.is_outside_call() {
            world.due_at(Trigger::Write)
        } else if world.is_news_of_shards(&request)
            || (is_lock_write && world.storm.lock().leader != node.number)
        {
            world.due_at(Trigger::Takeover)
        } else {
            Vec::new()
        };
        let place = if member.is_some() { " in a member" } else { "" };
        let title = if faults.is_empty() { String::new() } else { format!("{request}{place}") };
        Self { world, member, node, request, title, faults }
    }

    /// An outside call makes two requests: one before the call, and one after it. The faults of a request strike at the
    /// first, and the faults of a reply at the second.
    async fn run(self, relay: Arc<Relay>, head: Parts, body: Bytes) -> Reply {
        let Self { world, node, request, title, faults, .. } = &self;
        let (is_call, is_end) = (request.is_outside_call(), request.parameter("end").is_some());
        let deadline = timeout_in(head.uri.query().unwrap_or_default()).map(|limit| Instant::now() + limit);
        let delivery = relay.pass_described(request.clone(), head, body);
        let reply = if is_call && is_end {
            world.note(format!("replica {} has made the {request}", node.number));
            delivery.await.map(|reply| std::future::ready(Ok(reply)).boxed())
        } else {
            world.strike_around(faults, Some(node), title, false);
            self.send(deadline, delivery).await
        };
        if is_call && !is_end && reply.is_ok() && self.find(FaultKind::Refusal).is_none() {
            world.storm.lock().of_calls.push((node.number, request.name.clone(), faults.clone()));
            return reply?.await;
        }
        world.strike_around(faults, Some(node), title, true);
        self.receive(reply?.await?).await
    }

    /// Carries the request to the server. Returns when the request has been answered, or is on its way and late.
    async fn send(
        &self,
        deadline: Option<Instant>,
        delivery: impl Future<Output = Reply> + Send + 'static,
    ) -> Result<futures::future::BoxFuture<'static, Reply>, Broken> {
        let (Self { world, node, request, title, .. }, sender) = (self, self.node.number);
        self.pass_through().await?;
        // A request that was held up beyond its timeout has been given up.
        let time_left =
            deadline.map_or(Some(USUAL_TIMEOUT), |deadline| deadline.checked_duration_since(Instant::now()));
        let Some(time_left) = time_left else { return broken() };
        if let Some(mut fault) = self.find(FaultKind::Refusal) {
            let code = fault.random.choice([429, 500, 503]).unwrap_or_default();
            self.record(&fault, format!("`{title}` of replica {sender} is refused with {code}"));
            return Ok(std::future::ready(Ok(json_reply(code, &injected(code))?)).boxed());
        } else if let Some(fault) = self.find(FaultKind::LostRequest) {
            self.record(&fault, format!("`{title}` of replica {sender} is lost on its way"));
            return broken();
        }
        let (is_takeover, witness) =
            (request.is_for_lock && !request.is_for_a_member && !request.verb.is_read(), world.clone());
        let delivery = delivery.inspect(move |reply| {
            let has_won = is_takeover && reply.as_ref().is_ok_and(|reply| reply.status().is_success());
            if has_won && ![0, sender].contains(&std::mem::replace(&mut witness.storm.lock().leader, sender))
            {
                witness.note(format!("replica {sender} takes the lock"));
            }
        });
        let Some(mut fault) =
            self.find(FaultKind::OverdueRequest).or_else(|| self.find(FaultKind::LateRequest))
        else {
            return Ok(std::future::ready(delivery.await).boxed());
        };
        let overdue = world.storm.lock().lease.mul_f64(1.0 + 2.0 * fault.random.clone().f64());
        let (delay, is_abandoned) = match fault.planned.kind {
            // An outside call cannot outlive its hook, so the whole replica is held up instead.
            FaultKind::OverdueRequest if request.is_outside_call() => {
                node.freeze_in_next_call(overdue);
                let seconds = overdue.as_secs_f64();
                self.record(&fault, format!("replica {sender} freezes for {seconds:.1} s between its check of the lock and `{title}`"));
                return Ok(std::future::ready(delivery.await).boxed());
            }
            FaultKind::OverdueRequest => (overdue, fault.random.bool()),
            _ if request.is_outside_call() => (USUAL_TIMEOUT.mul_f64(fault.random.f64()), false),
            _ => (time_left.mul_f64(fault.random.f64() * 0.99), fault.random.bool()),
        };
        let breaks = if is_abandoned { ", though its connection breaks at once" } else { "" };
        self.record(
            &fault,
            format!("`{title}` of replica {sender} arrives {:.1} s late{breaks}", delay.as_secs_f64()),
        );
        let late = async move {
            sleep(delay).await;
            delivery.await
        };
        // An overdue write may land after anything, so only the calm phase waits for it.
        let late = match fault.planned.kind {
            FaultKind::LateRequest => node.late_writes.spawn(late),
            _ => world.overdue_writes.spawn(late),
        };
        if is_abandoned { broken() } else { Ok(async { late.await? }.boxed()) }
    }

    /// Carries the reply back.
    async fn receive(self, reply: Response<Body>) -> Reply {
        if let Some(fault) = self.find(FaultKind::LostReply) {
            self.record(
                &fault,
                format!("the reply to `{}` of replica {} is lost", self.title, self.node.number),
            );
            return broken();
        } else if let Some(mut fault) = self.find(FaultKind::LateReply) {
            let delay = spread(&mut fault.random, Duration::from_millis(500), Duration::from_secs(20));
            self.record(
                &fault,
                format!(
                    "the reply to `{}` of replica {} is {:.1} s late",
                    self.title,
                    self.node.number,
                    delay.as_secs_f64()
                ),
            );
            sleep(delay).await;
        }
        self.pass_through().await?;
        if self.request.verb != Verb::Watch || !reply.status().is_success() {
            return Ok(reply);
        }
        let watch = Arc::new(self);
        Ok(reply.map(|body| {
            let events = BodyStream::new(body).then(move |event| {
                let watch = watch.clone();
                async move {
                    if !watch.request.is_for_lock {
                        watch.node.outlast(Condition::Lagging).await;
                    }
                    watch.member.as_ref().unwrap_or(&watch.world).outlast_hang(true).await;
                    watch.pass_through().await.and(event)
                }
            });
            StreamBody::new(events).boxed_unsync()
        }))
    }

    /// Lets one message cross the network, unless a condition loses it. A partition and an outage concern only the API
    /// server, and not the outside systems.
    async fn pass_through(&self) -> Result<(), Broken> {
        let Self { world, member, node, request, .. } = self;
        let target = member.as_ref().unwrap_or(world);
        world.travel().await;
        if !request.is_outside_call() {
            target.outlast_hang(false).await;
        }
        // A replica that is cut off from its lock still reaches the members, as a deposed leader may.
        while !node.may_run() || (node.is_cut_off() && !request.is_outside_call() && member.is_none()) {
            match node.status() {
                Some(_) => std::future::pending().await,
                // The scheduler gives a frozen replica's task no further turn, but a task that a hook has spawned is
                // not under its control.
                None if node.is_frozen() => sleep(Duration::from_millis(100)).await,
                None => node.outlast(Condition::CutOff).await,
            }
        }
        let is_down = target.is_down() && !request.is_outside_call();
        if is_down || (node.is(Condition::Flaky) && world.random.lock().u8(..4) == 0) {
            node.note_fault();
            return broken();
        }
        Ok(())
    }

    fn find(&self, kind: FaultKind) -> Option<DueFault> {
        self.faults.iter().find(|fault| fault.planned.kind == kind).cloned()
    }

    fn record(&self, fault: &DueFault, line: String) {
        self.node.note_fault();
        self.world.record(fault, line);
    }
}
