//! What the runtime takes from the machine: the time ([`clock`]), random numbers, [`tasks`] (alone or in a
//! [`task_group`]) and [`threads`].
//!
//! The rest of the crate gets these from an [`Env`], so that a test can replace them in one place. `clippy.toml`
//! forbids the direct calls outside this module. Timers are tokio's, which run on the clock that [`Env::now`] reads.
//!
//! With the feature `simulation`, an `Env` can take all this from a test's `Machine` instead.

#![allow(clippy::disallowed_methods, reason = "this module wraps them")]

pub(crate) mod clock;
#[cfg(feature = "simulation")]
pub(crate) mod machine;
pub(crate) mod task_group;
pub(crate) mod tasks;
pub(crate) mod threads;

use std::{
    hash::{BuildHasher, RandomState},
    sync::{Arc, OnceLock},
};

use parking_lot::{Mutex, MutexGuard};
use tokio_util::sync::CancellationToken;

pub(crate) use self::{
    clock::BootTime,
    task_group::TaskGroup,
    threads::{Runtime, Thread},
};

/// The clock, the random number generator and the task spawner of one replica.
#[derive(Clone)]
pub(crate) struct Env(Arc<EnvState>);

#[derive(Default)]
struct EnvState {
    #[cfg(feature = "simulation")]
    machine: Option<Arc<dyn machine::Machine>>,
    random: Mutex<fastrand::Rng>,
    /// Why the first supervised task failed.
    failure: OnceLock<String>,
    has_failed: CancellationToken,
}

impl Env {
    pub(crate) fn system() -> Self {
        // The operating system seeds `RandomState`. fastrand would seed itself from the time, which replicas can share.
        let random = fastrand::Rng::with_seed(RandomState::new().hash_one(())).into();
        Self(Arc::new(EnvState { random, ..EnvState::default() }))
    }

    #[cfg(feature = "simulation")]
    pub(crate) fn simulated(machine: Arc<dyn machine::Machine>, seed: u64) -> Self {
        let random = fastrand::Rng::with_seed(seed).into();
        Self(Arc::new(EnvState { machine: Some(machine), random, ..EnvState::default() }))
    }

    #[cfg(feature = "simulation")]
    pub(crate) fn machine(&self) -> Option<&dyn machine::Machine> {
        self.0.machine.as_deref()
    }

    /// Waits until a term that needs no lock may begin, which outside a test is at once. Only a test gives such a term
    /// a fencing token.
    pub(crate) async fn term_without_lock(&self) -> Option<u64> {
        #[cfg(feature = "simulation")]
        if let Some(machine) = self.machine() {
            return machine.term_without_lock().await;
        }
        None
    }

    /// The generator is not cryptographic, and must not be used for secrets.
    pub(crate) fn random(&self) -> MutexGuard<'_, fastrand::Rng> {
        self.0.random.lock()
    }
}
