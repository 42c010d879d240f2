//! The error that handles return. Its message never holds the body of an object.

use std::fmt;

/// Why a read or a write through a handle failed.
///
/// The message says what failed, on which object, and what to do. To handle an error in code, match on
/// [`kind`](Self::kind).
///
/// ```
/// use k8s_openapi::api::core::v1::Secret;
/// use operator_core::{ErrorKind, prelude::*};
///
/// async fn claim(cx: &Cx, secrets: &Writer<Secret>, secret: Secret) -> Result<()> {
///     match secrets.create(cx, secret).await {
///         Err(error) if error.kind() == ErrorKind::AlreadyExists => Err(Error::permanent(error)),
///         other => Ok(other.map(drop)?),
///     }
/// }
/// ```
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct ClusterError {
    kind: ErrorKind,
    message: String,
    /// The HTTP status code, if the API server refused the request.
    pub(crate) code: Option<u16>,
    /// The causes that the API server gave for its refusal.
    pub(crate) refused: Box<[RefusedField]>,
    #[source]
    not_ready: Option<NotReady>,
}

/// Marks an error that says that something is not ready. The mark is the error's source, so the runtime finds it even
/// inside a wrapper that hides the error's type, such as `anyhow::Error`.
///
/// It prints as a word that the error's message already has, so that [`describe`](super::error::describe) omits it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum NotReady {
    #[error("waiting")]
    Waiting,
    #[error("failed")]
    Failed,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct RefusedField {
    /// The field's path, such as `spec.ports[1].name`. The path is empty if the refusal is about the whole object.
    pub(crate) path: String,
    /// Such as `FieldValueDuplicate`.
    pub(crate) reason: String,
    pub(crate) is_immutable: bool,
}

/// The kinds of [`ClusterError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The object, its namespace or its kind does not exist.
    NotFound,
    /// An object of that name exists already.
    AlreadyExists,
    /// The object was changed or deleted after the hook read it. The hook runs again automatically.
    Stale,
    /// The operator lacks an RBAC permission, or its credentials were refused.
    Forbidden,
    /// The request is not valid, and sending it again will not help.
    Invalid,
    /// An admission webhook or policy has refused the write. It may allow the same write later.
    Denied,
    /// An object does not decode into its Rust type.
    Undecodable,
    /// A child's name is taken by an object that the owner does not control, or a status write would drop entries that
    /// another controller has written.
    NotOwned,
    /// The object lies outside the namespaces that the operator watches.
    NotWatched,
    /// A [`Watch`](crate::Watch) has not finished its first list, or a member cluster is still connecting. The hook
    /// runs again when that is done.
    NotSynced,
    /// A [`Watch`](crate::Watch) was stopped.
    Stopped,
    /// The term is over or the run was cancelled, so the write was not sent.
    Cancelled,
    /// The API server failed, or did not answer in time. A write may still have been stored.
    Unavailable,
    /// An object is not [ready](crate::Ready) yet. A hook that passes this on waits, and has not failed.
    Waiting,
    /// An object that the hook waits for has failed, as a Job can. The hook runs again when that object changes.
    ChildFailed,
}

impl ClusterError {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), code: None, refused: Box::default(), not_ready: None }
    }

    /// An error in the form "waiting for `what`".
    pub(crate) fn waiting(what: impl fmt::Display) -> Self {
        Self {
            not_ready: Some(NotReady::Waiting),
            ..Self::new(ErrorKind::Waiting, format!("waiting for {what}"))
        }
    }

    /// Like [`waiting`](Self::waiting), for a member cluster that is expected in a moment. The wait is not shown on the
    /// hook's object.
    pub(crate) fn connecting(what: impl fmt::Display) -> Self {
        Self { kind: ErrorKind::NotSynced, ..Self::waiting(what) }
    }

    pub(crate) fn is_waiting(&self) -> bool {
        self.not_ready == Some(NotReady::Waiting)
    }

    pub(crate) fn child_failed(child: impl fmt::Display, reason: impl fmt::Display) -> Self {
        let message = format!("{child} has failed: {reason}");
        Self { not_ready: Some(NotReady::Failed), ..Self::new(ErrorKind::ChildFailed, message) }
    }

    /// Puts `context` before the message.
    pub(crate) fn within(self, context: impl fmt::Display) -> Self {
        Self { message: format!("{context}: {}", self.message), ..self }
    }

    /// An error in the form "cannot `action`: `reason`".
    pub(crate) fn cannot(kind: ErrorKind, action: impl fmt::Display, reason: impl fmt::Display) -> Self {
        Self::new(kind, format!("cannot {action}: {reason}"))
    }

    /// Adds a sentence to the message.
    pub(crate) fn and(self, sentence: impl fmt::Display) -> Self {
        Self { message: format!("{}. {sentence}", self.message.trim_end_matches('.')), ..self }
    }

    /// Whether the server refused a write because the resulting object would be invalid, or would not fit its schema.
    pub(crate) fn is_failed_validation(&self) -> bool {
        matches!(
            (self.kind, self.code),
            (ErrorKind::Invalid, Some(422 | 500)) | (ErrorKind::Denied, Some(422))
        )
    }

    /// What kind of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}
