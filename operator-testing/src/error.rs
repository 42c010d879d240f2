//! The error of this crate.

use std::fmt;

/// Why a control plane, or something on it, could not be set up. The message says what to do.
#[derive(thiserror::Error)]
#[error("{0}")]
pub struct Error(pub(crate) String);

/// As `Display`, since a test shows an error through `unwrap`, and it can have several lines.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

pub(crate) trait Context<T> {
    /// Gives "cannot `action`: the error".
    fn cannot(self, action: impl fmt::Display) -> Result<T>;
}

impl<T, E: fmt::Display> Context<T> for Result<T, E> {
    fn cannot(self, action: impl fmt::Display) -> Result<T> {
        self.map_err(|error| Error(format!("cannot {action}: {error}")))
    }
}
