//! Runs the controllers.
//!
//! From the outside in: the [`supervisor`] runs the [`campaign`] for the lock and the work on [`shards`], both of which
//! begin terms. [`term`] drives one term from init to shutdown, and [`controller`] drives one controller in that term.
//! [`namespaces`] loads the namespaces that a selector chooses, and [`members`] connects a term to other clusters.
//! [`dispatch`] starts the keys that are due,
//! [`run`] does the bookkeeping around each run, and [`reconcile`] calls the run's hooks. [`groups`] runs a group,
//! [`deselected`] handles an owner that is no longer selected, and [`task`] keeps long-running tasks going.
//!
//! [`condition`] shows how a run has ended on its object, and [`teardown`] finalizes an owner's children.
//! [`failure`] has the policy for failed hooks, [`health`] has the state that the probes show, and [`old_managers`]
//! warns of field managers that no controller uses.

mod campaign;
mod condition;
pub(crate) mod controller;
mod deselected;
mod dispatch;
pub(crate) mod failure;
mod groups;
pub(crate) mod health;
pub(crate) mod members;
pub(crate) mod namespaces;
mod old_managers;
mod reconcile;
mod run;
pub(crate) mod shards;
pub(crate) mod supervisor;
mod task;
mod teardown;
mod term;

pub(crate) use self::{
    controller::{ControllerDriver, ControllerPhase},
    failure::HookFailure,
    health::{Health, Stage},
    supervisor::{Candidacy, Supervisor, Timeouts},
};
