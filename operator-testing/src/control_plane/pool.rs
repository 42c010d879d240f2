//! Lending control planes to the tests of this process, so that each need not start its own.
//!
//! One is lent again only if it has been wiped back to how it started. In doubt it is thrown away.

use std::sync::{Arc, atomic::Ordering};

use parking_lot::Mutex;

use super::{ControlPlane, Recipe, wipe::Baseline};
use crate::error::Result;

/// Each takes about 300 MB.
const MOST_IDLE: usize = 3;

/// The one that has been idle longest comes first.
static IDLE: Mutex<Vec<(Arc<ControlPlane>, Baseline)>> = Mutex::new(Vec::new());

/// A control plane that no other test has. If it has a baseline, it goes back when this is dropped.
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

    /// One that is new, and ends with the loan.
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
            // Stopping its servers takes a while, and so happens outside the lock.
            let _evicted = (idle.len() > MOST_IDLE).then(|| idle.remove(0));
            drop(idle);
        }
    }
}
