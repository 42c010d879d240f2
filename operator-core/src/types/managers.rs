//! The names of field managers. Clusters remember them, so they must never change.
//!
//! A controller writes as `<operator>/<controller>`, and for some purposes adds one of these suffixes.

/// The suffix for writing the error of a failed run as a condition.
pub(crate) const ERRORS: &str = "/errors";

/// The suffix for writing the condition that `ready_condition` names.
pub(crate) const READY: &str = "/ready";

/// The suffix for sending a change as a JSON Patch, when the server refuses the change as an apply.
pub(crate) const REPAIR: &str = "/repair";

/// The suffix for writing an atomic list in a status, when the list also has other controllers' entries.
pub(crate) const SHARED: &str = "/shared";

/// The suffix for writing the webhooks' certificate. It follows the operator's name directly, with no controller name.
pub(crate) const CERTIFICATE: &str = "/webhook-certificate";

/// When an object with no `managedFields` is first applied, the API server assigns all its existing fields to this
/// manager.
pub(crate) const BEFORE_FIRST_APPLY: &str = "before-first-apply";
