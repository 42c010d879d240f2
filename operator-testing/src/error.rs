//! The error of this crate.

use std::fmt;

/// Why a test cannot go on: something could not be set up, or the operator failed a check.
#[derive(thiserror::Error)]
#[error("{0}")]
pub struct Error(pub(crate) String);

/// Prints the same text as `Display`, because a test shows an error through `Debug`, and the message can have several
/// lines.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Error {
    /// Wraps any other error, so that a test can write `.map_err(Error::other)?`.
    pub fn other(error: impl fmt::Display) -> Self {
        Self(error.to_string())
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::other(error)
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::other(error)
    }
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        Self(plainly(error))
    }
}

/// Returns the message of a kube error, with a hint for common mistakes. kube's own `Display` would add the whole
/// `Status`.
pub(crate) fn plainly(error: kube::Error) -> String {
    match error {
        kube::Error::Api(status) if status.message.starts_with("namespaces \"") && status.code == 404 => {
            format!("{}. Apply that Namespace too", status.message)
        }
        kube::Error::Api(status) if status.message.contains("expected string, got") => {
            format!("{}. In YAML, put quotes around a text such as `no` or `1.0`", status.message)
        }
        kube::Error::Api(status) => status.message,
        error => error.to_string(),
    }
}

/// The result of this crate's calls. Return it from a test in order to use `?` on them.
pub type Result<T = (), E = Error> = std::result::Result<T, E>;

pub(crate) trait Context<T> {
    /// Turns the error into one that reads "cannot `action`: the original error".
    fn cannot(self, action: impl fmt::Display) -> Result<T>;
}

impl<T, E: fmt::Display> Context<T> for Result<T, E> {
    fn cannot(self, action: impl fmt::Display) -> Result<T> {
        self.map_err(|error| Error(format!("cannot {action}: {error}")))
    }
}
