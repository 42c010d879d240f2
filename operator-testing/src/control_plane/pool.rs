//! Lending control planes to the tests of this process, so that each need not start its own.
//!
//! A control plane is reused only if it has been wiped back to its initial state. If that is in doubt, it is discarded.

use std::sync::{Arc, atomic::Ordering};

use parking_lot::Mutex;

use super::{ControlPlane, Recipe, wipe::Baseline};
use crate::error::Result;

/// How many idle control planes are kept. Each takes about 300 MB of memory.
const MOST_IDLE: usize = 3;

/// The idle control planes. The one that has been idle longest comes first.
static IDLE: Mutex<Vec<(Arc<ControlPlane>, Baseline)>> = Mutex::new(Vec::new());

/// One test's exclusive use of a control plane. If the loan has a `Baseline` to wipe back to, dropping the loan returns
/// the control plane to the pool.
pub(crate) struct Loan(Arc<ControlPlane>, Option<Baseline>);

impl Loan {
    pub(crate) async fn shared(recipe: Recipe) -> Result<Self> {
        while let Some((plane, baseline)) = take_idle(&recipe) {
            match baseline.restore(&plane.servers).await {
                Ok(()) => return Ok(Self(plane, Some(baseline))),
                Err(reason) => {
                    eprintln!("operator-testing: a used control plane is thrown away, since {reason}")
                }
            }
        }
        let plane = ControlPlane::start(recipe).await?;
        let baseline = Baseline::of(&plane.servers).await.ok();
        Ok(Self(Arc::new(plane), baseline))
    }

    /// Starts a new control plane, which stops when the loan is dropped.
    pub(crate) async fn dedicated(recipe: Recipe) -> Result<Self> {
        Ok(Self(Arc::new(ControlPlane::start(recipe).await?), None))
    }

    pub(crate) fn plane(&self) -> &ControlPlane {
        &self.0
    }
}

fn take_idle(recipe: &Recipe) -> Option<(Arc<ControlPlane>, Baseline)> {
    let mut idle = IDLE.lock();
    let position = idle.iter().position(|(plane, _)| plane.recipe == *recipe)?;
    Some(idle.remove(position))
}

impl Drop for Loan {
    fn drop(&mut self) {
        if let Some(baseline) = self.1.take().filter(|_| !self.0.is_spent.load(Ordering::Relaxed)) {
            let mut idle = IDLE.lock();
            idle.push((self.0.clone(), baseline));
            // Stopping the evicted control plane takes a while, so drop it after the mutex is released.
            let _evicted = (idle.len() > MOST_IDLE).then(|| idle.remove(0));
            drop(idle);
        }
    }
}
