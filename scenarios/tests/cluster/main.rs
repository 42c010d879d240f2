//! The guarantees, against a real API server. Each test has a control plane of its own.

mod support;

mod binary;
mod deletion;
mod election;
mod failures;
mod groups;
mod init;
mod leadership;
mod migration;
mod queue;
mod reads;
mod terms;
mod writes;
