//! HTTP to the API server, on kube's client.
//!
//! Replies are taken as text and decoded by us, because kube logs the body of a reply that does not
//! decode. Its retries are off, because a retry must pass the fence again.

pub(crate) mod connect;
mod discovery;
pub(crate) mod http;
pub(crate) mod pacer;
pub(crate) mod review;
pub(crate) mod watch;
