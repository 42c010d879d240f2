//! Leader election on a Lease. Candidates that use client-go can safely compete for the same lock.
//!
//! An [`Operator`](crate::Operator) runs an election by itself. Use this module to choose the operator's [`Lock`] in
//! code, or to run an election without the rest of the framework.
//!
//! ```no_run
//! use operator_core::election::{Elector, Lock};
//!
//! # async fn work() {}
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let mut elector = Elector::start(kube::Config::infer().await?, Lock::new("nightly-report"))?;
//! let leadership = elector.campaign().await?;
//! tokio::select! {
//!     () = work() => {}
//!     () = leadership.lost() => {}
//! }
//! leadership.release().await;
//! # Ok(())
//! # }
//! ```

// `machine` and `observer` make the decisions, and are pure. `driver` gives them the time and carries out their
// requests through `objects`, which stores a `record`. `elector` and `settings` are the public API, and the rest of the
// process learns the outcome through `crate::fence`. `annotations` has what a holder keeps on its Lease, such as the
// keys of `groups`, and `sharded` keeps unsharded candidates away from the lock of a sharded operator.
// `other_namespaces` looks for a lock of the same name elsewhere, and `simulation` tests the machine.
pub(crate) mod annotations;
mod driver;
mod elector;
mod groups;
mod machine;
mod objects;
mod observer;
mod other_namespaces;
mod record;
pub(crate) mod settings;
mod sharded;
#[cfg(test)]
mod simulation;

pub(crate) use self::elector::ElectionStatus;
pub(crate) use self::{
    annotations::LeaseAnnotations,
    groups::StoredGroups,
    other_namespaces::{SameNameLocks, is_live},
    settings::{LockUse, MEMBER_OF},
    sharded::{LockView, LockWriter},
};
pub use self::{
    elector::{Elector, Leadership},
    settings::{ElectionError, Lock, LockType, Timings},
};
