//! The guarantees, against a real API server. Each test has a control plane of its own.

mod support;

mod binary;
mod deletion;
mod failures;
mod groups;
mod init;
mod queue;
mod reads;
mod writes;
