//! What the runtime takes from the machine: the time ([`clock`]), random numbers, [`tasks`] (alone or in a
//! [`task_group`]) and [`threads`].
//!
//! The rest of the crate gets these from an [`Env`], so that a test can replace them in one place. `clippy.toml`
//! forbids the direct calls outside this module. Timers are tokio's, which run on the clock that [`Env::now`] reads.

#![allow(clippy::disallowed_methods, reason = "this module wraps them")]

pub(crate) mod clock;
pub(crate) mod task_group;
pub(crate) mod tasks;
pub(crate) mod threads;

use std::{
    hash::{BuildHasher, RandomState},
    sync::{Arc, OnceLock},
};

use k8s_openapi::jiff::Timestamp;
use parking_lot::{Mutex, MutexGuard};
use tokio_util::sync::CancellationToken;

use self::clock::Clock;

pub(crate) use self::{
    clock::BootTime,
    task_group::TaskGroup,
    threads::{Runtime, Thread},
};

/// The clock, the random number generator and the task spawner of one replica.
#[derive(Clone)]
pub(crate) struct Env(Arc<EnvState>);

struct EnvState {
    clock: Clock,
    random: Mutex<fastrand::Rng>,
    /// Why the first supervised task failed.
    failure: OnceLock<String>,
    has_failed: CancellationToken,
}

impl Env {
    pub(crate) fn system() -> Self {
        Self::new(Clock::System)
    }

    /// An environment whose wall time starts at `time` and then follows tokio's clock, which a test can advance.
    pub(crate) fn simulated(time: Timestamp) -> Self {
        Self::new(Clock::Simulated(time, tokio::time::Instant::now().into_std()))
    }

    fn new(clock: Clock) -> Self {
        // The operating system seeds `RandomState`. fastrand would seed itself from the time, which replicas can share.
        let random = fastrand::Rng::with_seed(RandomState::new().hash_one(())).into();
        Self(Arc::new(EnvState {
            clock,
            random,
            failure: OnceLock::new(),
            has_failed: CancellationToken::new(),
        }))
    }

    /// The generator is not cryptographic, and must not be used for secrets.
    pub(crate) fn random(&self) -> MutexGuard<'_, fastrand::Rng> {
        self.0.random.lock()
    }
}
