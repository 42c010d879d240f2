//! The settings of an [`Operator`] for its metrics, probes and status page.

use std::net::SocketAddr;

use k8s_openapi::api::{authentication::v1::TokenReview, authorization::v1::SubjectAccessReview};

use super::Operator;
use crate::{
    observe::probes::{Check, Probe, is_built_in},
    types::{Action, KindInfo, Need, Result, Verb, names},
};

impl Operator {
    /// Where to serve `/metrics`. By default the metrics are not served.
    pub fn metrics_bind_address(mut self, address: impl Into<SocketAddr>) -> Self {
        self.observing.metrics = address.into().into();
        self
    }

    /// Sets whether the metrics are served over TLS, and only to callers whom Kubernetes allows to `get` the URL
    /// `/metrics`. The default is false. This needs the cargo feature `secure-metrics`.
    pub fn metrics_secure(mut self, metrics_secure: bool) -> Self {
        self.observing.metrics_secure = metrics_secure;
        self
    }

    /// Where to serve `/healthz` and `/readyz`. By default the probes are not served.
    pub fn health_probe_bind_address(mut self, address: impl Into<SocketAddr>) -> Self {
        self.observing.probes = address.into().into();
        self
    }

    /// Where to serve the status page. By default it is not served. The page has no authentication, so keep it on
    /// loopback.
    pub fn status_bind_address(mut self, address: impl Into<SocketAddr>) -> Self {
        self.observing.status = address.into().into();
        self
    }

    /// Calls `text` on each scrape and appends the result, which must be in Prometheus's text format, to `/metrics`.
    /// Use this for an existing registry. For a new metric, a [`Counter`](crate::Counter) field takes less code.
    pub fn more_metrics(mut self, text: impl Fn() -> String + Send + Sync + 'static) -> Self {
        self.observing.more_metrics.push(Box::new(text));
        self
    }

    /// Makes `/readyz` fail while `check` fails. Each probe calls `check` on its own thread, with a three-second
    /// timeout.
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

    /// Like [`readiness_check`](Self::readiness_check), for `/healthz`. The check should fail only for problems that a
    /// restart would cure.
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

    pub(super) fn metrics_needs(&self) -> Vec<Need> {
        let reviews = [KindInfo::of::<TokenReview>(), KindInfo::of::<SubjectAccessReview>()];
        let needs = reviews.map(|kind| Need::Anywhere(kind, Action::on_object(&[Verb::Create])));
        if self.observing.metrics_secure { needs.into() } else { Vec::new() }
    }

    pub(super) fn metrics_problem(&self) -> Option<String> {
        let problem = match self.observing.metrics_secure {
            true if !cfg!(feature = "secure-metrics") => {
                "this program is built without secure metrics. Give operator-core the feature `secure-metrics` in Cargo.toml"
            }
            false if self.observing.metrics_cert_dir.is_some() => {
                "--metrics-cert-dir needs --metrics-secure. Pass both, or neither"
            }
            _ => return None,
        };
        Some(problem.into())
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
