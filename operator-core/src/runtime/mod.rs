//! What runs the controllers.
//!
//! From the outside in: the [`supervisor`] campaigns, a [`spell`] is one term from its init to its
//! wind-down, a [`worker`] serves one controller in it, [`dispatch`] starts the keys that are due, and a
//! [`run`] is one turn of one key. [`groups`] and [`deselected`] have the runs of a group, and of an owner that is left out.

pub(crate) mod activity;
pub(crate) mod attempt;
mod crew;
mod deselected;
mod dispatch;
mod groups;
mod init;
mod old_managers;
mod report;
mod run;
mod spell;
pub(crate) mod supervisor;
mod task;
mod turn;
pub(crate) mod worker;
