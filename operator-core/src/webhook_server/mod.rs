//! The webhook server. It belongs to the process and not to a term, so every replica answers.
//!
//! `serve` starts the HTTPS `server` and its `certificate`. `request` routes each request to `admit` or to `convert`,
//! and counts it in `meters`. For `admit`, `admitted` tracks recently admitted writes, and `verdict` waives denials of
//! updates that change only finalizers or owners.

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

/// The user's settings for the webhook server.
pub(crate) struct WebhookSettings {
    pub(crate) address: BindAddress,
    /// The external URL, without a trailing `/`.
    pub(crate) url: Option<String>,
    pub(crate) cert_dir: Option<PathBuf>,
    pub(crate) cert_lifetime: Duration,
}

impl Default for WebhookSettings {
    fn default() -> Self {
        Self { address: BindAddress::all_interfaces(PORT), url: None, cert_dir: None, cert_lifetime: YEAR }
    }
}

/// Checks that the API server would accept `text` as a webhook's URL, and removes any trailing `/`.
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
