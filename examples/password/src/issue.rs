//! A password and the time when it was generated. Both are stored in the Secret by one write, so a crash cannot leave
//! one updated without the other.

use std::time::Duration;

use k8s_openapi::{ByteString, api::core::v1::Secret, jiff::Timestamp};
use operator_core::prelude::*;

const KEY: &str = "password";
const MADE_AT: &str = "password.example.com/made-at";

pub(crate) struct Issue {
    password: ByteString,
    pub(crate) made_at: Timestamp,
}

impl Issue {
    pub(crate) fn new(now: Timestamp) -> Result<Self> {
        let mut bytes = [0; 16];
        getrandom::getrandom(&mut bytes).map_err(|error| error.to_string())?;
        Ok(Self { password: ByteString(hex::encode(bytes).into()), made_at: now })
    }

    pub(crate) fn in_secret(secret: &Secret) -> Option<Self> {
        let password = secret.data.as_ref()?.get(KEY).filter(|password| !password.0.is_empty())?;
        Some(Self { password: password.clone(), made_at: secret.annotations().get(MADE_AT)?.parse().ok()? })
    }

    pub(crate) fn time_left(&self, lifetime: Duration, now: Timestamp) -> Duration {
        lifetime.saturating_sub(now.duration_since(self.made_at).try_into().unwrap_or_default())
    }

    pub(crate) fn secret(&self, name: &str) -> Secret {
        let mut secret =
            Secret { data: Some([(KEY.into(), self.password.clone())].into()), ..Secret::default() };
        secret.metadata.name = Some(name.into());
        secret.annotations_mut().insert(MADE_AT.into(), self.made_at.to_string());
        secret
    }
}
