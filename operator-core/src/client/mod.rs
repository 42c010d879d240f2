//! HTTP to the API server, on kube's client. [`api`] is the seam through which every request passes.
//!
//! Replies are taken as text and decoded by us, because kube logs the body of a reply that does not
//! decode. Its retries are off, because a retry must pass the fence again.

pub(crate) mod api;
pub(crate) mod body;
pub(crate) mod connect;
mod credential;
pub(crate) mod discovery;
pub(crate) mod encoding;
pub(crate) mod http;
pub(crate) mod kubeconfig;
pub(crate) mod rate_limiter;
pub(crate) mod refusal;
mod transport;
mod warnings;
pub(crate) mod watch;

pub(crate) use self::{
    api::{BodyChunks, Call, Failure, Patch, READ_TIMEOUT, Request},
    body::BodyFields,
    connect::Connector,
    http::{ApiClient, Distance},
    rate_limiter::RateLimiter,
    watch::{Event, EventStream, HEALTHY_WATCH, Start},
};
