//! Leader election on a Lease, safe beside client-go's on the same lock.
//!
//! An [`Operator`](crate::Operator) runs one by itself. This module is for choosing its [`Lock`] in
//! code, and for programs that want the election without the rest of the framework.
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

// `machine` and `observer` decide, and are pure. `driver` gives them time and carries out their
// requests through `objects`. `fence` is how the rest of the process learns of the outcome.
mod driver;
mod elector;
mod groups;
mod machine;
mod objects;
mod observer;
mod other_namespaces;
mod record;
mod settings;
#[cfg(test)]
mod simulation;

pub(crate) use self::elector::ElectionStatus;
pub use self::{
    elector::{Elector, Leadership},
    settings::{ElectionError, Lock, LockType, Timings},
};
pub(crate) use self::{
    groups::StoredGroups,
    other_namespaces::{SameNameLocks, is_live},
};
