//! HTTP to the API server, on kube's client. [`api`] is the seam through which every request passes.
//!
//! Replies are taken as text and decoded by us, because kube logs the body of a reply that does not
//! decode. Its retries are off, because a retry must pass the fence again.

pub(crate) mod api;
pub(crate) mod body;
pub(crate) mod connect;
mod credential;
mod discovery;
pub(crate) mod encoding;
pub(crate) mod http;
pub(crate) mod pacer;
pub(crate) mod refusal;
mod transport;
mod warnings;
pub(crate) mod watch;
