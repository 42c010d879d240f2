//! What runs the controllers.
//!
//! From the outside in: the [`supervisor`] campaigns, a [`spell`] is one term from its init to its
//! wind-down, a [`driver`] serves one controller in it, [`dispatch`] starts the keys that are due, and a
//! [`run`] is one turn of one key. [`groups`] and [`deselected`] have the runs of a group, and of an owner that is left out.

pub(crate) mod controller;
mod deselected;
mod dispatch;
pub(crate) mod failure;
mod groups;
pub(crate) mod health;
mod old_managers;
mod reconcile;
mod run;
pub(crate) mod supervisor;
mod task;
mod term;

pub(crate) use self::{
    controller::{ControllerDriver, ControllerPhase},
    failure::HookFailure,
    health::{Health, Stage},
    supervisor::{Candidacy, Supervisor, Timeouts},
};
