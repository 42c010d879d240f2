//! The settings of an election. They cannot change once the election has started.

use std::time::Duration;

use crate::{env::Env, fence::LONG_WRITE, types::names};

/// Why an election cannot be held. A transient error, such as an outage, is logged and retried instead.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct ElectionError(pub(crate) String);

/// The objects that hold a lock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum LockType {
    /// A Lease.
    #[default]
    Leases,
    /// A ConfigMap and a Lease of the same name: the middle step from a ConfigMap lock to `Leases`.
    ConfigMapsLeases,
}

/// The label of the Lease that each replica of a sharded operator renews. Its value is the name of the lock.
pub const MEMBER_OF: &str = "operator-core/member-of";

/// What a Lease is held for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum LockUse {
    #[default]
    Leader,
    /// The leader also assigns shards.
    ShardedLeader,
    /// One replica shows that it is alive, to the leader of the lock with this name. Nobody else competes for it.
    Member(String),
}

/// How long a lock lasts, and how often it is renewed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timings {
    lease_duration: Duration,
    renew_deadline: Duration,
    retry_period: Duration,
}

impl Default for Timings {
    /// client-go's 15 s, 10 s and 2 s.
    fn default() -> Self {
        Self::seconds(15, 10, 2)
    }
}

impl Timings {
    /// OpenShift's 137 s, 107 s and 26 s, with which a leader keeps the lock through a one-minute API server outage.
    pub const OPENSHIFT: Self = Self::seconds(137, 107, 26);

    /// Other candidates take the lock once it has not changed for `lease_duration`. The leader stops once it has failed
    /// to renew for `renew_deadline`. The leader renews the lock, and candidates read it, every `retry_period`.
    ///
    /// As in client-go, `lease_duration` must exceed `renew_deadline`, which must exceed 1.2 times `retry_period`.
    pub fn new(
        lease_duration: Duration,
        renew_deadline: Duration,
        retry_period: Duration,
    ) -> Result<Self, ElectionError> {
        let [lease, renew, retry] =
            [lease_duration, renew_deadline, retry_period].map(humantime::format_duration);
        let problem = if retry_period.is_zero() {
            "the retry period must be longer than 0".to_owned()
        } else if lease_duration > Duration::from_hours(24) {
            format!("the lease duration ({lease}) must be at most 24h")
        } else if lease_duration <= renew_deadline {
            format!("the lease duration ({lease}) must be longer than the renew deadline ({renew})")
        } else if renew_deadline.as_secs_f64() <= retry_period.as_secs_f64() * 1.2 {
            format!("the renew deadline ({renew}) must be longer than 1.2 times the retry period ({retry})")
        } else {
            return Ok(Self { lease_duration, renew_deadline, retry_period });
        };
        Err(ElectionError(problem))
    }

    /// How long the lock must stand unchanged before another candidate takes it.
    pub fn lease_duration(self) -> Duration {
        self.lease_duration
    }

    /// How long after sending its last good renewal the leader stops.
    pub fn renew_deadline(self) -> Duration {
        self.renew_deadline
    }

    /// How often the leader renews, and a candidate looks at the lock.
    pub fn retry_period(self) -> Duration {
        self.retry_period
    }

    /// The lease duration in whole seconds, as a record states it. Rounding up is safe, since rivals then wait longer.
    pub(super) fn stated_duration(self) -> Duration {
        Duration::from_secs(self.lease_duration.as_secs() + u64::from(self.lease_duration.subsec_nanos() > 0))
    }

    /// The duration that a record states while a long write may be under way. The two extra seconds
    /// allow for clock drift.
    pub(crate) fn long_duration(self) -> Duration {
        self.stated_duration() + LONG_WRITE + Duration::from_secs(2)
    }

    /// The timeout of one request. It leaves time for a second try before the renew deadline, so that one hung request
    /// does not end a term.
    pub(crate) fn call_timeout(self) -> Duration {
        (self.renew_deadline - self.retry_period) / 2
    }

    /// How long after the leader's deadline its writes may still land. This is the time until the lock expires, less a
    /// fifth that is kept for clock drift.
    pub(super) fn overhang(self) -> Duration {
        (self.lease_duration - self.renew_deadline) * 4 / 5
    }

    const fn seconds(lease_duration: u64, renew_deadline: u64, retry_period: u64) -> Self {
        Self {
            lease_duration: Duration::from_secs(lease_duration),
            renew_deadline: Duration::from_secs(renew_deadline),
            retry_period: Duration::from_secs(retry_period),
        }
    }
}

/// The lock that candidates compete for.
///
/// ```
/// use operator_core::election::{Lock, LockType, Timings};
///
/// let lock = Lock::new("network").lock_type(LockType::ConfigMapsLeases).timings(Timings::OPENSHIFT);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Lock {
    pub(crate) name: String,
    pub(crate) namespace: Option<String>,
    pub(crate) identity: Option<String>,
    pub(crate) lock_type: LockType,
    pub(crate) timings: Timings,
    pub(crate) usage: LockUse,
}

impl Lock {
    /// The Lease called `name`, with the default timings.
    pub fn new(name: impl Into<String>) -> Self {
        let (namespace, identity, lock_type, timings, usage) = Default::default();
        Self { name: name.into(), namespace, identity, lock_type, timings, usage }
    }

    /// Where the lock lives. The default is the pod's namespace, or that of the kubeconfig's context.
    pub fn namespace(self, namespace: impl Into<String>) -> Self {
        Self { namespace: Some(namespace.into()), ..self }
    }

    /// The name of this candidate. The default is the pod's or the host's name. A random suffix is always added, so
    /// that two candidates never have the same identity.
    pub fn identity(self, identity: impl Into<String>) -> Self {
        Self { identity: Some(identity.into()), ..self }
    }

    /// The objects that hold the lock.
    pub fn lock_type(self, lock_type: LockType) -> Self {
        Self { lock_type, ..self }
    }

    /// How long the lock lasts, and how often it is renewed.
    pub fn timings(self, timings: Timings) -> Self {
        Self { timings, ..self }
    }

    /// A Lease with a new name, for a replica that is about to join the work on shards.
    pub(crate) fn for_member(&self, env: &Env) -> Self {
        let name = format!("{}-{:016x}", self.name, env.random().u64(..));
        Self { name, usage: LockUse::Member(self.name.clone()), ..self.clone() }
    }

    pub(crate) fn check(&self) -> Result<(), ElectionError> {
        let problem = if !names::is_subdomain(&self.name) {
            format!("a lock cannot be called {:?}. {}", self.name, names::SUBDOMAIN_RULE)
        } else if let Some(name) = self.namespace.as_ref().filter(|namespace| !names::is_label(namespace)) {
            format!("a namespace cannot be called {name:?}. {}", names::LABEL_RULE)
        } else {
            return Ok(());
        };
        Err(ElectionError(problem))
    }

    pub(super) fn unique_identity(&self, env: &Env) -> String {
        let given = [self.identity.clone(), std::env::var("POD_NAME").ok()];
        let name = given.into_iter().flatten().find(|name| !name.is_empty()).unwrap_or_else(host_name);
        format!("{name}_{:016x}", env.random().u64(..))
    }
}

fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}
