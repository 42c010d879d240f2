//! The names of field managers. Clusters remember them, so they must never change.
//!
//! A controller writes as `<operator>/<controller>`, and for some purposes adds one of these suffixes.

/// Shows the error of a failed run as a condition.
pub(crate) const ERRORS: &str = "/errors";

/// Sends a change as a JSON Patch, because the server refuses it as an apply.
pub(crate) const REPAIR: &str = "/repair";

/// Writes an atomic list of a status that also has other controllers' entries.
pub(crate) const SHARED: &str = "/shared";

/// Follows the operator's name, and no controller's. It keeps the webhooks' certificate.
pub(crate) const CERTIFICATE: &str = "/webhook-certificate";

/// The API server gives this manager all that an object holds when it is first applied with no `managedFields`.
pub(crate) const BEFORE_FIRST_APPLY: &str = "before-first-apply";
