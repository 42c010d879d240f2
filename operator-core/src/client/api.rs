//! The requests that the runtime sends to the API server, and the classification of their failures.

use std::{fmt, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::stream::BoxStream;
use kube::core::Status;
use serde_json::Value;

use super::refusal::{STRICT_DECODING, withhold_data};
use crate::types::{ClusterError, ErrorKind, KindInfo, ObjectKey, RefusedField, Source};

pub(crate) const READ_TIMEOUT: Duration = Duration::from_secs(60);

/// The remedy for a missing right. A subcommand that runs with a person's credentials replaces it.
pub(crate) const GRANT_TO_OPERATOR: &str = ". Grant that right to the operator's role";

/// Phrases with which Kubernetes and most CRDs say that a field cannot change. They decide only which remedy an error
/// suggests.
const IMMUTABLE: [&str; 5] =
    ["immutable", "may not change", "cannot change", "updates to", "may not be changed"];

#[derive(Clone, Debug)]
pub(crate) enum Call {
    Get,
    /// One page of a list. `after` is the previous page's `continue` token.
    List {
        source: Arc<Source>,
        limit: u32,
        after: Option<String>,
    },
    Create(Value),
    Replace(Value),
    Patch(Patch),
    PatchStatus(Patch),
    SetFinalizers(Patch),
    Delete(Value),
    /// The OpenAPI document of the kind's group and version.
    GetSchema,
}

#[derive(Clone, Debug)]
pub(crate) enum Patch {
    /// A forced server-side apply.
    Apply(Value),
    Merge(Value),
    Json(Value),
}

impl Call {
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Get => "get",
            Self::List { .. } => "list",
            Self::Create(_) => "create",
            Self::Replace(_) => "update",
            Self::Patch(Patch::Apply(_)) => "apply",
            Self::Patch(_) => "patch",
            Self::PatchStatus(_) => "set the status of",
            Self::SetFinalizers(_) => "set the finalizers of",
            Self::Delete(_) => "delete",
            Self::GetSchema => "read the schema of",
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub(crate) call: Call,
    pub(crate) kind: Arc<KindInfo>,
    /// For a list or a create, only the key's namespace is used.
    pub(crate) key: ObjectKey,
    pub(crate) manager: Option<Arc<str>>,
    pub(crate) is_dry_run: bool,
}

impl Request {
    pub(crate) fn new(call: Call, kind: &Arc<KindInfo>, key: &ObjectKey) -> Self {
        Self { call, kind: kind.clone(), key: key.clone(), manager: None, is_dry_run: false }
    }

    /// A request for one page of a list. `after` is the previous page's `continue` token.
    pub(crate) fn list(
        source: &Arc<Source>,
        namespace: Option<&str>,
        limit: u32,
        after: Option<String>,
    ) -> Self {
        let call = Call::List { source: source.clone(), limit, after };
        Self::new(call, &source.kind, &ObjectKey::new(namespace, ""))
    }

    pub(crate) fn error(&self, failure: &Failure) -> ClusterError {
        failure.to_error(format_args!("{} {} {}", self.call.name(), self.kind.kind, self.key), &self.kind)
    }
}

pub(crate) type BodyChunks = BoxStream<'static, Result<Bytes, Failure>>;

#[derive(Debug)]
pub(crate) enum Failure {
    Status(Box<Status>),
    /// The request never left this process.
    NotSent(ErrorKind, String),
    NoReply(String),
}

impl Failure {
    /// The failure for a reply that does not parse. serde_json's error is left out, because it can quote the body.
    pub(crate) fn undecodable_reply(_: serde_json::Error) -> Self {
        Self::NoReply("the reply is cut short, or not from a Kubernetes API server".into())
    }

    pub(crate) fn term_is_over() -> Self {
        Self::NotSent(ErrorKind::Cancelled, "this replica's term is over".into())
    }

    /// Whether the API server itself says that the object does not exist. Any proxy can send a 404.
    pub(crate) fn is_missing_object(&self) -> bool {
        let Some(status) = self.status() else { return false };
        let names_object = status.details.as_ref().is_some_and(|details| !details.name.is_empty());
        status.code == 404 && names_object && !is_denial(status)
    }

    pub(crate) fn code(&self) -> Option<u16> {
        self.status().map(|status| status.code)
    }

    /// Whether a write that failed in this way may have been stored, or may still be stored later.
    pub(crate) fn is_inconclusive(&self) -> bool {
        match self {
            Self::Status(status) => {
                // Schema checks and admission run before storage, so a write that fails there was not stored.
                status.code >= 500
                    && !is_schema_error(status)
                    && !is_denial(status)
                    && !status.message.contains("failed calling webhook")
            }
            Self::NotSent(..) => false,
            Self::NoReply(_) => true,
        }
    }

    /// Whether the object may have changed, gone or been replaced since the write was planned.
    pub(crate) fn may_be_a_race(&self) -> bool {
        if self.status().is_some_and(is_denial) {
            return false;
        }
        // The server refuses a JSON Patch that no longer applies with a 422 that lists no cause.
        matches!(self.code(), Some(404 | 409))
            || (self.code() == Some(422) && self.causes().next().is_none())
            || self.causes().any(|cause| cause.field == "metadata.uid")
    }

    /// Whether a watch or a list cannot continue from its resource version, which is too old, or too new after an etcd
    /// restore.
    pub(crate) fn is_about_version(&self) -> bool {
        self.code() == Some(410) || self.causes().any(|cause| cause.reason == "ResourceVersionTooLarge")
    }

    /// Whether the server is still filling its own cache of the kind, as after a CRD's install.
    pub(crate) fn is_warming_up(&self) -> bool {
        self.status().is_some_and(|status| status.code == 429 && status.message.contains("(re)initializing"))
    }

    /// Whether the server itself is overloaded. A webhook, a disruption budget or a limit on Events can also answer
    /// 429, but such a refusal concerns only one request.
    pub(crate) fn is_throttling(&self) -> bool {
        let Some(status) = self.status().filter(|status| status.code == 429) else { return false };
        // EventRateLimit gives its reason after a colon.
        let message = status.message.to_lowercase();
        message.contains("too many requests")
            && !message.contains("too many requests: ")
            && !is_denial(status)
    }

    /// Whether RBAC has refused the request. A quota or an admission plugin also answers with 403.
    pub(crate) fn lacks_a_right(&self) -> bool {
        self.status().is_some_and(|status| status.code == 403 && status.message.contains(" cannot "))
    }

    pub(crate) fn is_forbidden(&self) -> bool {
        self.code() == Some(403)
    }

    /// Whether the server, or its etcd, is too old for streaming lists or has them switched off.
    pub(crate) fn refuses_streaming(&self) -> bool {
        self.code() == Some(422)
            || self.status().is_some_and(|status| status.message.contains("RequestWatchProgress"))
    }

    pub(crate) fn retry_after(&self) -> Option<Duration> {
        let seconds = self.status()?.details.as_ref()?.retry_after_seconds;
        (seconds > 0).then(|| Duration::from_secs(seconds.min(60).into()))
    }

    pub(crate) fn to_error(&self, action: impl fmt::Display, kind: &KindInfo) -> ClusterError {
        let status = match self {
            Self::Status(status) => status,
            Self::NotSent(error, reason) => return ClusterError::cannot(*error, action, reason),
            Self::NoReply(reason) => return ClusterError::cannot(ErrorKind::Unavailable, action, reason),
        };
        let says = |words| status.message.contains(words);
        let lacks_a_field = says("field not declared in schema") || says(STRICT_DECODING);
        let (error, remedy) = match status.code {
            _ if is_denial(status) => (ErrorKind::Denied, ""),
            401 => (ErrorKind::Forbidden, ". Check the credentials"),
            403 if says("attempting to grant RBAC permissions") => (
                ErrorKind::Forbidden,
                ". To let it grant them, add `escalate` to the field's `#[handle(...)]`",
            ),
            403 if self.lacks_a_right() => (ErrorKind::Forbidden, GRANT_TO_OPERATOR),
            403 => (ErrorKind::Forbidden, ""),
            404 => (ErrorKind::NotFound, ""),
            409 if status.is_already_exists() => (ErrorKind::AlreadyExists, ""),
            409 => (ErrorKind::Stale, ""),
            400 | 422 | 500 if lacks_a_field && kind.is_built_in() => {
                (ErrorKind::Invalid, ". Check the field's name, and that this release of Kubernetes has it")
            }
            400 | 422 | 500 if lacks_a_field => {
                (ErrorKind::Invalid, ". Check the field's name, and that the installed CRD has it")
            }
            400 | 405 | 406 | 413 | 415 | 422 => (ErrorKind::Invalid, ""),
            _ if !is_schema_error(status) => (ErrorKind::Unavailable, ""),
            _ if says("duplicate entries") => {
                (ErrorKind::Invalid, ". Give each entry of that list only once")
            }
            _ if says("quantities must match") => {
                (ErrorKind::Invalid, ". Write each quantity as in `500m` or `2Gi`")
            }
            _ if kind.is_built_in() => (ErrorKind::Invalid, ""),
            _ => (ErrorKind::Invalid, ". Check that the installed CRD matches the Rust type"),
        };
        let refused = self.causes().map(|cause| RefusedField {
            path: cause.field.clone(),
            reason: cause.reason.clone(),
            is_immutable: IMMUTABLE.iter().any(|words| cause.message.contains(words)),
        });
        // A webhook need not give a cause.
        let is_bare_denial = is_denial(status) && self.causes().next().is_none();
        let refused = refused.chain(is_bare_denial.then(RefusedField::default));
        let mut status = status.clone();
        withhold_data(&mut status, kind);
        // A colon is left at the end where a list has been withheld.
        let message = status.message.trim_end_matches(':');
        let mut error = ClusterError::cannot(error, action, format_args!("{message}{remedy}"));
        (error.code, error.refused) = (Some(status.code), refused.collect());
        error
    }

    fn status(&self) -> Option<&Status> {
        match self {
            Self::Status(status) => Some(status),
            Self::NotSent(..) | Self::NoReply(_) => None,
        }
    }

    fn causes(&self) -> impl Iterator<Item = &kube::core::response::StatusCause> {
        self.status().into_iter().flat_map(|status| &status.details).flat_map(|details| &details.causes)
    }
}

/// Whether an admission webhook or policy has refused the request. Both can choose any status code, so only the message
/// tells.
fn is_denial(status: &Status) -> bool {
    let message = &status.message;
    (message.starts_with("admission webhook \"") && message.contains("\" denied the request"))
        || (message.contains(" is forbidden: ValidatingAdmissionPolicy '")
            && message.contains("' denied request"))
}

/// Whether an apply does not fit the schema, or has a value that does not parse. The server refuses both with a 500.
fn is_schema_error(status: &Status) -> bool {
    status.message.contains("unable to convert unstructured object")
        || ["patch", "live"]
            .iter()
            .any(|side| status.message.starts_with(&format!("failed to create typed {side} object")))
}
