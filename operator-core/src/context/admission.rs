//! The context of a webhook. A webhook belongs to no term, so nothing can be written through its context.

use std::{fmt, sync::Arc};

use k8s_openapi::api::authentication::v1::UserInfo;
use parking_lot::Mutex;

use super::reader::{AnyCx, CacheCx, Reader};
use crate::{cache::Caches, client::ApiClient, types::Operation};

/// The context of a `#[validate]` or a `#[mutate]` hook. It describes the request and its user, and collects the hook's
/// denials and warnings.
///
/// A [`Cache`](crate::Cache) or an [`Index`](crate::Index) can be read through it. No handle writes through it.
///
/// ```
/// use k8s_openapi::api::core::v1::Service;
/// use operator_core::prelude::*;
///
/// #[derive(Controller)]
/// struct Teams;
///
/// #[hooks]
/// impl Teams {
///     #[mutate(operations = [create])]
///     async fn assign(&self, _: &AdmissionCx, service: &mut Service) -> Result<()> {
///         service.labels_mut().entry("team".into()).or_insert("platform".into());
///         Ok(())
///     }
///
///     #[validate]
///     async fn keep(&self, cx: &AdmissionCx, new: &Service, old: Option<&Service>) -> Result<()> {
///         if old.is_some_and(|old| old.labels().get("team") != new.labels().get("team")) {
///             cx.deny("metadata.labels.team", "it cannot change");
///         }
///         Ok(())
///     }
/// }
/// ```
pub struct AdmissionCx {
    pub(crate) caches: Arc<Caches>,
    pub(crate) api: ApiClient,
    pub(crate) operation: Operation,
    pub(crate) subresource: Option<String>,
    pub(crate) user: UserInfo,
    pub(crate) is_dry_run: bool,
    pub(crate) notes: Mutex<AdmissionNotes>,
}

#[derive(Default)]
pub(crate) struct AdmissionNotes {
    /// Each denial, as the path of a field and a reason.
    pub(crate) denials: Vec<(String, String)>,
    pub(crate) warnings: Vec<String>,
    /// Whether the hook has called `user`. If so, its answer may depend on the user and not only on the object.
    pub(crate) depends_on_user: bool,
}

impl AdmissionCx {
    /// Refuses the write, whatever the hook does afterwards. The user sees the reason of every call.
    ///
    /// `field` is a path such as `spec.ports[0].name`, or empty if no one field is at fault.
    pub fn deny(&self, field: impl Into<String>, reason: impl Into<String>) {
        self.notes.lock().denials.push((field.into(), reason.into()));
    }

    /// Adds a line that kubectl prints as a warning. A warning does not refuse the write.
    pub fn warn(&self, warning: impl Into<String>) {
        // The API server drops a warning that has a control character.
        let warning = warning.into().replace(char::is_control, " ");
        self.notes.lock().warnings.push(warning);
    }

    /// The operation on the object. A patch or an apply is reported as a create or an update.
    pub fn operation(&self) -> Operation {
        self.operation
    }

    /// The subresource that is written, if it is one of the hook's `subresources`.
    pub fn subresource(&self) -> Option<&str> {
        self.subresource.as_deref()
    }

    /// The user who sent the request.
    pub fn user(&self) -> &UserInfo {
        self.notes.lock().depends_on_user = true;
        &self.user
    }

    /// Whether nothing will be stored, as with `kubectl apply --dry-run=server`.
    pub fn is_dry_run(&self) -> bool {
        self.is_dry_run
    }

    /// The operator's own namespace.
    pub fn operator_namespace(&self) -> &str {
        &self.caches.namespaces.own
    }
}

impl AnyCx for AdmissionCx {
    fn reader(&self) -> Reader<'_> {
        Reader { caches: &self.caches, api: &self.api, run: None }
    }
}

impl CacheCx for AdmissionCx {}

impl fmt::Debug for AdmissionCx {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AdmissionCx").field("operation", &self.operation).finish_non_exhaustive()
    }
}
