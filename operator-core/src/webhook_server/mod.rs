//! Serving webhooks. That belongs to the process and to no term, so every replica answers.
//!
//! `serve` starts the `server`, which passes each request to `admit` or to `convert`. The `certificate` is the
//! operator's own, or comes from files.

#[cfg(feature = "webhooks")]
mod admit;
#[cfg(feature = "webhooks")]
mod admitted;
#[cfg(feature = "webhooks")]
mod certificate;
#[cfg(feature = "webhooks")]
mod convert;
#[cfg(feature = "webhooks")]
mod meters;
#[cfg(feature = "webhooks")]
mod request;
#[cfg(feature = "webhooks")]
pub(crate) mod serve;
#[cfg(feature = "webhooks")]
mod server;
#[cfg(feature = "webhooks")]
mod verdict;

use std::{path::PathBuf, time::Duration};

use crate::observe::address::BindAddress;

pub(crate) const PORT: u16 = 9443;
const YEAR: Duration = Duration::from_hours(365 * 24);

/// What a user has chosen.
pub(crate) struct WebhookSettings {
    pub(crate) address: BindAddress,
    /// It has no `/` at its end.
    pub(crate) url: Option<String>,
    pub(crate) cert_dir: Option<PathBuf>,
    pub(crate) cert_lifetime: Duration,
}

impl Default for WebhookSettings {
    fn default() -> Self {
        Self { address: BindAddress::all_interfaces(PORT), url: None, cert_dir: None, cert_lifetime: YEAR }
    }
}

/// The API server takes no other.
pub(crate) fn checked_url(text: &str) -> Result<String, &'static str> {
    let is_sound = |uri: http::Uri| {
        let has_sound_port = uri.port_u16().is_some_and(|port| port > 0)
            || uri.authority().map(|all| all.as_str()) == uri.host();
        uri.scheme_str() == Some("https") && uri.host().is_some_and(|host| !host.is_empty()) && has_sound_port
    };
    match text.parse().is_ok_and(is_sound) && !text.contains(['?', '#', '@']) {
        true => Ok(text.trim_end_matches('/').to_owned()),
        false => Err(
            "It must start with https://, have a port below 65536 if any, and no user, query or fragment, as in https://192.0.2.1:9443",
        ),
    }
}

pub(crate) fn checked_lifetime(lifetime: Duration) -> Result<Duration, &'static str> {
    Some(lifetime)
        .filter(|lifetime| (Duration::from_secs(10)..=YEAR * 100).contains(lifetime))
        .ok_or("Use at least 10s, and at most 100 years")
}
