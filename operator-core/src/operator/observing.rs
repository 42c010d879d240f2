//! The settings of an [`Operator`] for its metrics, probes and status page.

use std::net::SocketAddr;

use super::Operator;
use crate::{
    observe::probes::{Check, Probe, is_built_in},
    types::{Result, names},
};

impl Operator {
    /// Where to serve `/metrics`. By default that is nowhere.
    pub fn metrics_bind_address(mut self, address: impl Into<SocketAddr>) -> Self {
        self.observing.metrics = address.into().into();
        self
    }

    /// Where to serve `/healthz` and `/readyz`. By default that is nowhere.
    pub fn health_probe_bind_address(mut self, address: impl Into<SocketAddr>) -> Self {
        self.observing.probes = address.into().into();
        self
    }

    /// Where to serve the status page. By default that is nowhere. It asks for no password, so keep it on loopback.
    pub fn status_bind_address(mut self, address: impl Into<SocketAddr>) -> Self {
        self.observing.status = address.into().into();
        self
    }

    /// Adds to `/metrics` what `text` gives on each scrape, in Prometheus's text format. It is for a registry that
    /// you have already. Otherwise a [`Counter`](crate::Counter) field is shorter.
    pub fn more_metrics(mut self, text: impl Fn() -> String + Send + Sync + 'static) -> Self {
        self.observing.more_metrics.push(Box::new(text));
        self
    }

    /// Makes `/readyz` fail while `check` does. It is called on each probe, on a thread of its own, and has three seconds.
    ///
    /// ```
    /// use operator_core::prelude::*;
    ///
    /// let operator = Operator::new("dns").readiness_check("zones", || async {
    ///     std::fs::metadata("/etc/zones")?;
    ///     Ok(())
    /// });
    /// ```
    pub fn readiness_check<Answer>(
        self,
        name: impl Into<String>,
        check: impl Fn() -> Answer + Send + Sync + 'static,
    ) -> Self
    where
        Answer: Future<Output = Result<()>> + Send + 'static,
    {
        self.with_check(Check::new(Probe::Readiness, name.into(), check))
    }

    /// As [`readiness_check`](Self::readiness_check), for `/healthz`. It should fail only for what a restart would cure.
    pub fn liveness_check<Answer>(
        self,
        name: impl Into<String>,
        check: impl Fn() -> Answer + Send + Sync + 'static,
    ) -> Self
    where
        Answer: Future<Output = Result<()>> + Send + 'static,
    {
        self.with_check(Check::new(Probe::Liveness, name.into(), check))
    }

    fn with_check(mut self, check: Check) -> Self {
        let (name, checks) = (&check.name, &mut self.observing.checks);
        if !names::is_label(name) {
            self.declarations
                .problems
                .push(format!("a check cannot be called {name:?}. {}", names::LABEL_RULE));
        } else if is_built_in(name)
            || checks.iter().any(|other| (other.probe, &other.name) == (check.probe, name))
        {
            self.declarations
                .problems
                .push(format!("there is a check called {name:?} already. Rename yours"));
        }
        checks.push(check);
        self
    }
}
