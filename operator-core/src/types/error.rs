//! The catch-all error that hooks return.

use std::{error::Error as StdError, fmt, time::Duration};

use super::{
    cluster_error::{ClusterError, NotReady},
    seal::Seal,
};

/// What a hook returns.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a hook failed, and what the runtime should do about it.
///
/// `?` converts any `std::error::Error + Send + Sync`, an `anyhow::Error` or a string into this type. The hook is then
/// retried with backoff, unless the error is marked [permanent](Self::permanent) or [fatal](Self::fatal).
///
/// ```
/// use operator_core::prelude::*;
///
/// fn port(text: &str) -> Result<u16> {
///     // The same text will never parse, so there is no point in retrying.
///     text.parse().permanent()
/// }
/// assert!(port("http").is_err_and(|error| error.is_permanent()));
/// ```
// It must never implement `std::error::Error`: that would overlap with its `From`.
pub struct Error {
    severity: Severity,
    pub(crate) reason: Option<Box<str>>,
    pub(crate) retry_after: Option<Duration>,
    source: Box<dyn StdError + Send + Sync>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Severity {
    Transient,
    Permanent,
    Fatal,
}

impl Error {
    /// Marks an error as permanent. The hook is not retried until something that it read changes, or its `every`
    /// interval has passed. In an init hook, a permanent error is fatal.
    pub fn permanent(error: impl Into<Self>) -> Self {
        Self { severity: Severity::Permanent, ..error.into() }
    }

    /// Marks an error as fatal. The operator releases its lock and exits with a failure.
    pub fn fatal(error: impl Into<Self>) -> Self {
        Self { severity: Severity::Fatal, ..error.into() }
    }

    /// Ends the run to wait for something, as in `Error::waiting("the Secret tls")`. Waiting is not failing: no error
    /// is logged, and there is no backoff.
    ///
    /// The hook runs again when something that it read changes. If no cache shows what it waits for, add
    /// [`retry_after`](Self::retry_after). To wait for a child, use [`Ready`](crate::Ready).
    pub fn waiting(what: impl fmt::Display) -> Self {
        ClusterError::waiting(what).into()
    }

    /// Says what the hook was doing, so that the error reads "`context`: cause". The error keeps its marks.
    #[must_use]
    pub fn in_context(self, context: impl fmt::Display) -> Self {
        Self { source: Box::new(WithContext { context: context.to_string(), source: self.source }), ..self }
    }

    /// Sets the reason that the hook's condition shows instead of `ReconcileFailed`. Write the reason in CamelCase.
    #[must_use]
    pub fn with_reason(self, reason: impl Into<String>) -> Self {
        Self { reason: Some(reason.into().into()), ..self }
    }

    /// Retries after `delay` instead of the usual backoff, for example when a server has said how long to wait. If
    /// `delay` is zero, the usual backoff applies. A change to an object can still run the hook sooner.
    #[must_use]
    pub fn retry_after(self, delay: Duration) -> Self {
        Self { retry_after: Some(delay), ..self }
    }

    /// Whether the error is marked permanent.
    pub fn is_permanent(&self) -> bool {
        self.severity == Severity::Permanent
    }

    /// Whether the error is marked fatal.
    pub fn is_fatal(&self) -> bool {
        self.severity == Severity::Fatal
    }

    /// The first error of type `E` among this one and its sources.
    pub fn downcast_ref<E: StdError + 'static>(&self) -> Option<&E> {
        sources(self.source.as_ref()).find_map(|error| error.downcast_ref())
    }

    pub(crate) fn severity(&self) -> Severity {
        self.severity
    }

    /// Whether the error says that something is not ready, unless the hook has marked it as permanent or fatal.
    pub(crate) fn not_ready(&self) -> Option<NotReady> {
        self.downcast_ref().copied().filter(|_| self.severity == Severity::Transient)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{context}")]
struct WithContext {
    context: String,
    source: Box<dyn StdError + Send + Sync>,
}

impl<E: Into<Box<dyn StdError + Send + Sync>>> From<E> for Error {
    fn from(error: E) -> Self {
        Self { severity: Severity::Transient, reason: None, retry_after: None, source: error.into() }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&describe(self.source.as_ref()))
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} ({:?})", self.severity)
    }
}

/// Marks the error of a `Result` as permanent or fatal, or gives it context.
pub trait ResultExt<T>: Sized {
    #[doc(hidden)]
    const SEAL: Seal;

    /// Applies [`Error::permanent`] to the error.
    fn permanent(self) -> Result<T>;

    /// Applies [`Error::fatal`] to the error.
    fn fatal(self) -> Result<T>;

    /// Applies [`Error::in_context`] to the error.
    fn in_context(self, context: impl fmt::Display) -> Result<T>;
}

impl<T, E: Into<Error>> ResultExt<T> for Result<T, E> {
    const SEAL: Seal = Seal;

    fn permanent(self) -> Result<T> {
        self.map_err(Error::permanent)
    }

    fn fatal(self) -> Result<T> {
        self.map_err(Error::fatal)
    }

    fn in_context(self, context: impl fmt::Display) -> Result<T> {
        self.map_err(|error| error.into().in_context(context))
    }
}

/// `error`, then each of its sources.
pub(crate) fn sources<'a>(
    error: &'a (dyn StdError + 'static),
) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    std::iter::successors(Some(error), |&error| error.source()).take(32)
}

/// Formats `error` and its sources on one line. A source is left out if the line already contains its message.
pub(crate) fn describe(error: &(dyn StdError + 'static)) -> String {
    let mut line = String::new();
    for message in sources(error).map(ToString::to_string) {
        if !line.contains(&message) {
            line.push_str(if line.is_empty() { "" } else { ": " });
            line.push_str(&message);
        }
    }
    // The rest of serde's message quotes the value, which could come from a Secret. Match on the text, because a
    // wrapper can hide the type of kube's error.
    match line.split_once("Error deserializing response") {
        Some((context, _)) => format!("{context}the reply does not fit the Rust type"),
        None => line,
    }
}

#[cfg(test)]
mod tests {
    use anyhow::Context;

    use super::*;

    fn through_question_mark<E>(error: E) -> Result<()>
    where
        Error: From<E>,
    {
        Ok(Err(error)?)
    }

    #[test]
    fn errors_of_the_usual_types_pass_through_the_question_mark() {
        let boxed: Box<dyn StdError + Send + Sync> = "boxed".into();
        let with_context = Err::<(), _>(std::io::Error::other("disk")).context("saving").unwrap_err();
        let messages = [
            through_question_mark("text"),
            through_question_mark(String::from("owned")),
            through_question_mark(boxed),
            through_question_mark(std::io::Error::other("io")),
            through_question_mark(with_context),
        ]
        .map(|result| result.unwrap_err().to_string());
        assert_eq!(messages, ["text", "owned", "boxed", "io", "saving: disk"]);
    }

    #[test]
    fn context_comes_before_the_cause_and_keeps_the_marks() {
        let error =
            Err::<(), _>(Error::permanent(std::io::Error::other("disk"))).in_context("saving").unwrap_err();
        assert_eq!(error.to_string(), "saving: disk");
        assert!(error.is_permanent() && error.downcast_ref::<std::io::Error>().is_some());
    }

    #[test]
    fn waiting_is_recognised_inside_anyhow_unless_the_hook_marks_it() {
        let wrapped = || anyhow::Error::from(ClusterError::waiting("Job a"));
        let error = Error::from(wrapped());
        assert_eq!((error.not_ready(), &*error.to_string()), (Some(NotReady::Waiting), "waiting for Job a"));
        assert_eq!(Error::permanent(wrapped()).not_ready(), None);
    }

    #[test]
    fn a_mark_survives_the_question_mark() {
        assert!(through_question_mark(Error::permanent("no")).unwrap_err().is_permanent());
        assert!(through_question_mark(Error::fatal("no")).unwrap_err().is_fatal());
    }
}
