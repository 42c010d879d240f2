//! One running copy of the operator under test.

mod link;
pub(crate) mod subject;
mod threads;

use std::{
    fmt,
    ops::Deref,
    os::fd::OwnedFd,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use operator_core::inspection::{
    self, Description, Inspector, Status,
    link::{Answerer, Question},
};

use self::{
    link::Link,
    subject::{Form, Subject},
};
use crate::{
    error::{Error, Result},
    kubeconfig::Access,
    process::{Body, Process, Signal},
    proxy::{
        Traffic,
        faults::{ActiveFault, Fault, Faults},
        gateway::Gateway,
        requests::Requests,
    },
    sandbox::Sandbox,
    simulation::node::Node,
};

/// One running copy of an operator. It runs until it is stopped, or until its [`Cluster`](crate::Cluster) is dropped.
///
/// A replica dereferences to a [`Process`], so it has a log and takes signals, whether it runs as a binary or inside
/// the test's process.
#[derive(Clone)]
pub struct Replica(Arc<Parts>);

struct Parts {
    plan: Plan,
    process: Process,
    connection: Connection,
    is_lagging: AtomicBool,
}

/// How the test reaches a replica, and the replica its API server.
enum Connection {
    Real { link: Link, gateway: Gateway },
    Simulated(Answerer),
}

/// What a replica is started from.
pub(crate) struct Plan {
    /// Counted from 1 in each cluster.
    pub(crate) number: usize,
    pub(crate) subject: Subject,
    pub(crate) description: Arc<Description>,
    pub(crate) traffic: Arc<Traffic>,
}

impl Replica {
    /// Asks the replica to shut down, as SIGTERM does, and waits until it has ended. Fails if its exit status is not
    /// success.
    ///
    /// In a simulation, this and [`crash`](Self::crash) also end the standbys and the replacements that the simulation
    /// has added to the replica.
    pub async fn stop(&self) -> Result {
        if let Some(node) = self.node() {
            node.retire(Signal::Terminate).await;
            return Ok(());
        }
        self.signal(Signal::Terminate);
        match self.exited().await {
            status if status.success() => Ok(()),
            status => Err(Error(format!("{self} ended badly ({status}). {}", self.log_tail()))),
        }
    }

    /// Kills the replica, and waits until none of its writes is in flight. If the replica was the leader, its lock is
    /// left to expire. Use [`Cluster::fail_over`](crate::Cluster::fail_over) to skip that wait.
    pub async fn crash(&self) {
        self.kill();
        self.exited().await;
        if let Connection::Real { gateway, .. } = &self.0.connection {
            gateway.close().await;
        } else if let Some(node) = self.node() {
            node.retire(Signal::Kill).await;
        }
    }

    /// Cuts the replica off from the API server until the returned guard is dropped. The replica's connections stay
    /// open, but no request or watch event gets through.
    pub fn cut_off(&self) -> ActiveFault {
        self.0.plan.traffic.faults.add(Requests::all().by(self), Fault::Stall, Faults::EVERY)
    }

    /// For `cargo operator dev`: the name that was passed to `Operator::new`.
    #[doc(hidden)]
    pub fn operator_name(&self) -> &str {
        &self.description().name
    }

    /// Whether the replica is the leader now.
    pub async fn leads(&self) -> bool {
        !self.is_frozen() && self.ask(Question::Status(Vec::new())).await.is_some_and(|status| status.leads)
    }

    /// Starts a replica that connects with `access`. That leads to `gateway`, except on a cluster set up with
    /// `as_found`. The API server calls the replica's webhooks at `webhook_url`, which is `None` if the operator has no
    /// webhooks or has set its own URL.
    /// The numbers of the shards that the replica holds now. It has none unless `--shards` is above 1.
    pub async fn shards(&self) -> Vec<u32> {
        let status = if self.is_frozen() { None } else { self.ask(Question::Status(Vec::new())).await };
        status.and_then(|status| status.shards).map(|shards| shards.held).unwrap_or_default()
    }

    pub(crate) async fn start(
        plan: Plan,
        (access, gateway): (&Access, Gateway),
        webhook_url: Option<String>,
        sandbox: &Sandbox,
    ) -> Result<Self> {
        let (name, (link, socket)) = (title(&plan), Link::new()?);
        let process = match &plan.subject.0 {
            Form::InProcess(maker) => {
                let config = access.config().await?;
                let operator = webhook_url
                    .iter()
                    .fold(maker.take()?, |operator, url| inspection::reached_at(operator, url));
                threads::start(name, operator, config, socket, sandbox.new_log()?)?
            }
            Form::Binary(binary) => {
                let kubeconfig =
                    sandbox.write(&format!("kubeconfig-{}", plan.number), access.to_json().to_string())?;
                let wiring = webhook_url.iter().flat_map(|url| {
                    [format!("--webhook-url={url}"), "--webhook-bind-address=127.0.0.1:0".into()]
                });
                let mut command = binary.command(wiring.chain(["--answer-on-stdin".into()]));
                subject::aim(command.stdin(OwnedFd::from(socket)), Some(&kubeconfig));
                sandbox.spawn_as(
                    name,
                    command,
                    (!binary.inherits_output).then(|| sandbox.new_log()).transpose()?,
                )?
            }
        };
        Ok(Self::new(plan, process, Connection::Real { link, gateway }))
    }

    pub(crate) fn simulated(plan: Plan, node: Arc<Node>, answerer: Answerer) -> Self {
        let process = Process::new(title(&plan), Body::Simulated(node), None);
        Self::new(plan, process, Connection::Simulated(answerer))
    }

    fn new(plan: Plan, mut process: Process, connection: Connection) -> Self {
        // The cluster prints the replica's log, so the process must not print it too.
        process.shows_log_on_panic = false;
        Self(Arc::new(Parts { plan, process, connection, is_lagging: AtomicBool::new(false) }))
    }

    /// The inspector of a simulated replica.
    pub(crate) fn inspector(&self) -> Option<&Inspector> {
        if let Connection::Simulated(answerer) = &self.0.connection {
            Some(answerer.inspector())
        } else {
            None
        }
    }

    pub(crate) fn kill(&self) {
        if let Connection::Real { gateway, .. } = &self.0.connection {
            gateway.sever();
        }
        self.signal(Signal::Kill);
    }

    pub(crate) fn number(&self) -> usize {
        self.0.plan.number
    }

    pub(crate) fn subject(&self) -> &Subject {
        &self.0.plan.subject
    }

    pub(crate) fn description(&self) -> &Arc<Description> {
        &self.0.plan.description
    }

    /// Whether the replica is running, and is neither frozen nor cut off from the API server.
    pub(crate) fn is_active(&self) -> bool {
        let is_cut_off = self.0.plan.traffic.faults.cut_off(self.number())
            || self.node().is_some_and(|node| node.is_cut_off());
        self.status().is_none() && !self.is_frozen() && !is_cut_off
    }

    /// Marks a standby whose watches a sweep is stalling on purpose, so that `settle` does not wait for those watches.
    pub(crate) fn set_lagging(&self, is_lagging: bool) {
        self.0.is_lagging.store(is_lagging, Ordering::SeqCst);
    }

    pub(crate) fn is_lagging(&self) -> bool {
        self.0.is_lagging.load(Ordering::SeqCst) || self.node().is_some_and(|node| node.is_lagging())
    }

    /// Returns `None` once the replica has ended. A frozen replica does not answer until it is thawed.
    pub(crate) async fn ask(&self, question: Question) -> Option<Status> {
        match &self.0.connection {
            Connection::Real { link, .. } => link.ask(question).await,
            Connection::Simulated(answerer) => self.status().is_none().then(|| answerer.answer(question)),
        }
    }
}

fn title(plan: &Plan) -> String {
    format!("replica {} of {}", plan.number, plan.description.name)
}

impl Deref for Replica {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.0.process
    }
}

impl fmt::Display for Replica {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&title(&self.0.plan))
    }
}

impl fmt::Debug for Replica {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
