//! The HTTP client for the API server, built on hyper and kube's middleware.
//!
//! - [`kubeconfig`] finds the cluster, and [`connect`] creates clients for it.
//! - [`api`] describes requests and failures. [`body`] and [`encoding`] build the bodies of writes.
//! - [`http`](self::http) sends single requests, [`watch`] opens watches, and [`discovery`] asks what the server
//!   serves.
//! - [`rate_limiter`] delays requests. [`credential`] and [`transport`] renew credentials.
//! - [`listing`] reads all the pages of a list.
//! - [`overlay`] turns the writes of `plan` into dry runs.
//! - [`responsiveness`] tells whether a member cluster is slow.
//! - [`refusal`] removes object data from error messages, and [`warnings`] logs `Warning` headers.
//!
//! This crate decodes replies itself, because kube logs the body of a reply that does not decode. kube's retries are
//! turned off, because a retry must pass the fence again.

pub(crate) mod api;
pub(crate) mod body;
pub(crate) mod connect;
mod credential;
pub(crate) mod discovery;
pub(crate) mod encoding;
pub(crate) mod http;
pub(crate) mod kubeconfig;
mod listing;
pub(crate) mod overlay;
pub(crate) mod rate_limiter;
pub(crate) mod refusal;
pub(crate) mod responsiveness;
mod transport;
mod warnings;
pub(crate) mod watch;

pub(crate) use self::{
    api::{BodyChunks, Call, Failure, Patch, READ_TIMEOUT, Request},
    body::BodyFields,
    connect::Connector,
    http::ApiClient,
    rate_limiter::RateLimiter,
    responsiveness::Responsiveness,
    transport::ReplyBody,
    watch::{Event, EventStream, HEALTHY_WATCH, Start},
};
