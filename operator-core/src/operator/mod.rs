//! The [`Operator`] builder. [`members`], [`observing`] and [`webhooks`] hold more of its settings, and [`scaling`] has
//! those that divide its work. [`upgrades`] has its version and the pace of its restarts. [`requirements`] derives what
//! it needs from a cluster, and [`launch`] starts it.

pub(crate) mod launch;
mod members;
mod observing;
mod requirements;
mod scaling;
mod upgrades;
mod webhooks;

use std::{collections::BTreeSet, fmt, sync::Arc, time::Duration};

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;

use self::launch::TestSetup;
use crate::{
    controller::{Controller, ControllerSpec, Hooks, registry::specs_of},
    declare::Declarations,
    election::Lock,
    install::schema::crd_of,
    member::MemberSource,
    observe::ObserveSettings,
    runtime::{Candidacy, Timeouts},
    types::{Error, LONGEST_DELAY, names},
    webhook_server::WebhookSettings,
};

pub use self::launch::RunError;
pub(crate) use self::{scaling::SHARDS_RULE, upgrades::lack_of_installed};

/// A set of controllers that run in one process, under one lock.
///
/// The settings made here are defaults: in [`main`](Self::main), a flag overrides each.
///
/// ```no_run
/// use std::time::Duration;
///
/// use operator_core::prelude::*;
///
/// # #[derive(Controller)]
/// # struct Allocator;
/// # #[hooks]
/// # impl Allocator { #[on_init] async fn start(&self, _: &Cx) -> Result<()> { Ok(()) } }
/// fn main() -> ExitCode {
///     Operator::new("network").controller::<Allocator>().init_deadline(Duration::from_secs(300)).main()
/// }
/// ```
#[must_use = "an operator does nothing until `main` or `run` is called"]
pub struct Operator {
    pub(crate) name: String,
    pub(crate) version: Option<String>,
    /// How many workloads may restart at once while their owners are unchanged. 0 means no limit.
    pub(crate) max_concurrent_restarts: usize,
    pub(crate) declarations: Declarations,
    pub(crate) specs: Vec<Arc<ControllerSpec>>,
    pub(crate) crds: Vec<CustomResourceDefinition>,
    pub(crate) candidacy: Candidacy,
    pub(crate) leader_elect: bool,
    pub(crate) watched: BTreeSet<String>,
    /// The label selector of the namespaces to serve. An empty text means none.
    pub(crate) namespace_selector: String,
    pub(crate) member_source: Option<MemberSource>,
    pub(crate) timeouts: Timeouts,
    pub(crate) test_setup: TestSetup,
    pub(crate) observing: ObserveSettings,
    pub(crate) webhooks: WebhookSettings,
    pub(crate) kube_api_qps: f64,
    pub(crate) kube_api_burst: u32,
}

impl Operator {
    /// Creates an operator. `name` is the default name of the lock, and the prefix of each field manager. Both are
    /// stored in the cluster, so the name should not change between releases.
    pub fn new(name: impl Into<String>) -> Self {
        let name = name.into();
        Self {
            version: None,
            max_concurrent_restarts: 0,
            declarations: Declarations::default(),
            specs: Vec::new(),
            crds: Vec::new(),
            candidacy: Candidacy {
                lock: Lock::new(&name),
                warm_standby: true,
                exit_on_loss: false,
                shards: 1,
            },
            leader_elect: true,
            watched: BTreeSet::new(),
            namespace_selector: String::new(),
            member_source: None,
            // Unless a write is left with no reply, this fits in the 30 s that Kubernetes gives a pod.
            timeouts: Timeouts {
                grace_period: Duration::from_secs(20),
                init_deadline: Duration::from_mins(2),
            },
            test_setup: TestSetup::default(),
            observing: ObserveSettings::default(),
            webhooks: WebhookSettings::default(),
            kube_api_qps: 0.0,
            kube_api_burst: 30,
            name,
        }
    }

    /// Adds a CRD to those that `crds` and `manifests` print. The operator never installs it.
    ///
    /// The schema is the one that kube derives, tightened to reject values that the Rust type would reject, such as a
    /// number that is too large for a `u32`.
    pub fn crd<K: CustomResourceExt>(mut self) -> Self {
        match crd_of::<K>() {
            Ok(crd) if self.crds.contains(&crd) => {}
            Ok(crd) if self.crds.iter().any(|known| known.metadata.name == crd.metadata.name) => {
                let problem = format!(
                    "two types make the CRD {}. Pass only the stored one to `Operator::crd`, and another version to `Operator::crd_version`",
                    K::crd_name()
                );
                self.declarations.problems.push(problem);
            }
            Ok(crd) => self.crds.push(crd),
            Err(problem) => self.declarations.problems.push(problem),
        }
        self
    }

    /// Adds a controller. Init hooks run in the order of these calls.
    pub fn controller<C: Controller + Hooks>(mut self) -> Self {
        if self.specs.iter().any(|spec| spec.name == C::NAME) {
            let problem = format!(
                "two controllers are called `{}`. Rename one with `#[controller(name = \"...\")]`",
                C::NAME
            );
            self.declarations.problems.push(problem);
        }
        self.version = self.version.or(C::VERSION.map(str::to_owned));
        self.specs.extend(specs_of::<C>(&mut self.declarations).into_iter().map(Arc::new));
        self
    }

    /// Passes `value` to every [`Given<T>`](crate::Given) and [`Flags<T>`](crate::Flags) field. It replaces a `T`
    /// that was given earlier, which is how a test passes a fake. It is an error if no field takes a `T`.
    pub fn given<T: Send + Sync + 'static>(mut self, value: T) -> Self {
        self.declarations.values.give(value);
        self
    }

    /// Like [`given`](Self::given), for a value that is built from flags, such as a client. The flags `F` are added to
    /// the binary's command line, and `make` is called when the operator starts. If a `T` is given later, the flags are
    /// not added and `make` is not called.
    pub fn given_from_flags<F: clap::Args + Send + Sync + 'static, T: Send + Sync + 'static>(
        mut self,
        make: impl FnOnce(&F) -> Result<T, Error> + Send + Sync + 'static,
    ) -> Self {
        self.declarations.values.give_from_flags(make);
        self
    }

    /// The lock to compete for. Its namespace is the operator's own. The default is a Lease with the
    /// operator's name.
    pub fn lock(mut self, lock: Lock) -> Self {
        self.candidacy.lock = lock;
        self
    }

    /// Whether to hold a leader election. The default is `true`. Without an election, only one replica may ever run.
    pub fn leader_elect(self, leader_elect: bool) -> Self {
        Self { leader_elect, ..self }
    }

    /// Whether a standby keeps its caches in sync. The default is `true`, which costs memory and makes a hand-over
    /// quick.
    pub fn warm_standby(mut self, warm: bool) -> Self {
        self.candidacy.warm_standby = warm;
        self
    }

    /// Whether to stop with an error when the lock is lost. By default the replica campaigns again.
    pub fn exit_on_loss(mut self, exit: bool) -> Self {
        self.candidacy.exit_on_loss = exit;
        self
    }

    /// How long a cancelled hook may keep running before it is aborted. The default is 20 s. After the lock is lost the
    /// period is shorter, so that no hook outlasts the lease.
    pub fn grace_period(mut self, grace_period: Duration) -> Self {
        self.timeouts.grace_period = grace_period.min(LONGEST_DELAY);
        self
    }

    /// How long an init hook may keep failing before the replica steps down. The default is 2 minutes.
    pub fn init_deadline(mut self, deadline: Duration) -> Self {
        self.timeouts.init_deadline = deadline;
        self
    }

    /// Limits the average number of API requests per second. Requests for the election and for the check of the
    /// operator's rights are not counted. The default is 0, which leaves only the API server's own limits.
    pub fn kube_api_qps(self, kube_api_qps: f64) -> Self {
        Self { kube_api_qps, ..self }
    }

    /// How many requests may go at once under [`kube_api_qps`](Self::kube_api_qps). The default is 30.
    pub fn kube_api_burst(self, kube_api_burst: u32) -> Self {
        Self { kube_api_burst, ..self }
    }

    /// Reports every configuration mistake that can be found without a cluster.
    pub(crate) fn check(&self) -> Result<(), String> {
        let mut problems = self.declarations.problems.clone();
        problems.extend(self.declarations.values.untaken());
        if names::is_label(&self.name) {
            problems.extend(self.candidacy.lock.check().err().map(|error| error.to_string()));
        } else {
            problems.push(format!("an operator cannot be called {:?}. {}", self.name, names::LABEL_RULE));
        }
        if !is_rate(self.kube_api_qps) || self.kube_api_burst == 0 {
            problems.push(format!("the rate limit is not valid. {RATE_RULE}, and a burst of 1 or more"));
        }
        if !self.declarations.webhooks.is_empty()
            && self.name.starts_with(|first: char| first.is_ascii_digit())
        {
            problems.push("the Service of its webhooks has the operator's name, which must therefore start with a letter".into());
        }
        if self.specs.is_empty() && self.declarations.webhooks.is_empty() {
            problems.push("the operator has no controller. Add one with `Operator::controller`".into());
        }
        problems.extend(
            self.namespace_problems()
                .into_iter()
                .chain(self.shard_problem())
                .chain(self.member_problems())
                .chain(self.pacing_problem())
                .chain(self.metrics_problem()),
        );
        if problems.is_empty() { Ok(()) } else { Err(problems.join("\n")) }
    }
}

pub(crate) const RATE_RULE: &str = "Use 0 for no limit, or 0.001 or more requests a second";

pub(crate) fn is_rate(per_second: f64) -> bool {
    per_second == 0.0 || per_second >= 0.001
}

impl fmt::Debug for Operator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operator").field("name", &self.name).finish_non_exhaustive()
    }
}
