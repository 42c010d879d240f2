//! The wrapper around a hook's calls to outside systems.

use std::fmt;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::live::LiveCx;
use crate::{
    client::Failure,
    telemetry::RunEvent,
    types::{ClusterError, Error, ErrorKind, LONGEST_DELAY, Result},
};

/// Under test, an operator announces each call to the proxy in front of its API server, so that the test can inject a
/// fault there. It gets this path with the call's name appended before the call, and with `?end=` and the first reply
/// after it.
pub const OUTSIDE_PATH: &str = "/operator-testing/outside/";

/// The words by which a refusal from the test's proxy differs from that of an API server, which lacks the path.
pub const OUTSIDE_REFUSAL: &str = "injected by the test";

impl LiveCx {
    /// Makes a call to a system outside Kubernetes, such as a cloud's API. `name` says what the call does, as in
    /// `put record`, and comes before the message of its error.
    ///
    /// The call is not started during `plan`, or if this replica may no longer hold the lock. It shows on the status
    /// page, and tests can inject faults into it. Pass a future that has not begun its work, as one from an `async fn`
    /// has not.
    ///
    /// ```
    /// use operator_core::prelude::*;
    ///
    /// # async fn put_record(_: &str) -> std::io::Result<()> { Ok(()) }
    /// async fn publish(cx: &Cx, host: &str) -> Result<()> {
    ///     cx.outside("put record", put_record(host)).await
    /// }
    /// ```
    pub async fn outside<T, E: Into<Error>>(
        &self,
        name: impl fmt::Display,
        call: impl IntoFuture<Output = Result<T, E>>,
    ) -> Result<T> {
        let name = name.to_string();
        let wrapped = async {
            if let Some(overlay) = &self.api().overlay {
                return Err(overlay.withhold(format_args!("make the outside call `{name}`")).into());
            }
            let ticket = self.tell_test(&name, None).await?;
            if !self.holds_lock() {
                return Err(ClusterError::new(ErrorKind::Cancelled, "this replica's term is over").into());
            }
            #[cfg(feature = "simulation")]
            if self.env().machine().is_some_and(|machine| machine.freezes_before_call()) {
                tokio::task::yield_now().await;
            }
            self.note(|| RunEvent::Called(name.clone()));
            let result = call.await.map_err(Into::into);
            if ticket.is_some() {
                self.tell_test(&name, ticket).await?;
            }
            result
        };
        wrapped.await.map_err(|error: Error| error.in_context(&name))
    }

    /// Announces the start of a call, or with the `ticket` from its start, its end. Does nothing outside a test.
    async fn tell_test(&self, name: &str, ticket: Option<String>) -> Result<Option<String>> {
        if self.term().telemetry().observer.is_none() || (ticket.is_none() && !self.holds_lock()) {
            return Ok(None);
        }
        let end = ticket.map(|ticket| format!("?end={ticket}")).unwrap_or_default();
        let path = format!("{OUTSIDE_PATH}{}{end}", utf8_percent_encode(name, NON_ALPHANUMERIC));
        let request = http::Request::get(path).body(kube::client::Body::empty());
        match Box::pin(self.term().home().api().exchange(request, LONGEST_DELAY)).await {
            Ok(ticket) => Ok(Some(ticket)),
            Err(Failure::Status(status)) if status.message.contains(OUTSIDE_REFUSAL) => {
                Err(status.message.into())
            }
            Err(Failure::NoReply(_)) => Err(format!("a lost reply, {OUTSIDE_REFUSAL}").into()),
            Err(_) => Ok(None),
        }
    }
}
