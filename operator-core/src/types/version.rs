//! Resource versions, and when two of them can be compared.

use std::{cmp::Ordering, fmt};

use serde::{Deserialize, Serialize};

/// A `resourceVersion`.
///
/// Within one kind, the versions of kube-apiserver are decimal numbers that only grow. An
/// aggregated server may use anything, so the order is partial.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Version(Box<str>);

impl Version {
    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }

    pub(crate) fn number(&self) -> Option<u64> {
        self.0.parse().ok()
    }
}

impl From<&str> for Version {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl PartialOrd for Version {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        let is_decimal = |version: &Self| version.0.bytes().all(|byte| byte.is_ascii_digit());
        if self == other {
            Some(Ordering::Equal)
        } else if is_decimal(self) && is_decimal(other) {
            Some((self.0.len(), &self.0).cmp(&(other.0.len(), &other.0)))
        } else {
            None
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
