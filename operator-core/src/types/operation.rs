//! What an admission webhook is asked about.

use serde::{Deserialize, Serialize};

/// What a write does to its object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Operation {
    Create,
    Update,
    Delete,
}
