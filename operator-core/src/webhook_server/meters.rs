//! The metrics of the webhooks. Those that controller-runtime also has use its names.

pub(super) use prometheus_client::metrics::counter::Counter;
use prometheus_client::{
    metrics::{family::Family, gauge::Gauge, histogram::Histogram},
    registry::Registry,
};

use crate::env::Env;

const SECONDS: [f64; 12] = [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0];

type Label = (&'static str, String);

#[derive(Clone)]
pub(super) struct Meters {
    requests: Family<[Label; 2], Counter>,
    in_flight: Family<[Label; 1], Gauge>,
    latency: Family<[Label; 1], Histogram, fn() -> Histogram>,
    pub(super) admission_panics: Counter,
    pub(super) conversion_panics: Counter,
    pub(super) certificate_reads: Counter,
    pub(super) certificate_errors: Counter,
    pub(super) certificate_expiry: Gauge,
}

/// The metrics of one webhook path. Their series exist before the first request.
pub(super) struct PathMeters {
    path: String,
    requests: Family<[Label; 2], Counter>,
    in_flight: Gauge,
    latency: Histogram,
}

/// Counts a request as in flight until this is dropped, and then records its latency.
pub(super) struct InFlight<'a>(&'a PathMeters, std::time::Instant, &'a Env);

impl Meters {
    pub(super) fn new(registry: &mut Registry) -> Self {
        let all = Self {
            requests: Family::default(),
            in_flight: Family::default(),
            latency: Family::new_with_constructor(|| Histogram::new(SECONDS)),
            admission_panics: Counter::default(),
            conversion_panics: Counter::default(),
            certificate_reads: Counter::default(),
            certificate_errors: Counter::default(),
            certificate_expiry: Gauge::default(),
        };
        registry.register(
            "controller_runtime_webhook_requests",
            "Requests to a webhook, by HTTP status",
            all.requests.clone(),
        );
        registry.register(
            "controller_runtime_webhook_requests_in_flight",
            "Requests that a webhook is answering",
            all.in_flight.clone(),
        );
        registry.register(
            "controller_runtime_webhook_latency_seconds",
            "How long a webhook took to answer",
            all.latency.clone(),
        );
        for (name, help, counter) in [
            ("controller_runtime_webhook_panics", "Admission hooks that panicked", &all.admission_panics),
            (
                "controller_runtime_conversion_webhook_panics",
                "Conversions that panicked",
                &all.conversion_panics,
            ),
            ("certwatcher_read_certificate", "Certificates that were loaded", &all.certificate_reads),
            (
                "certwatcher_read_certificate_errors",
                "Failures to load, store or publish a certificate",
                &all.certificate_errors,
            ),
        ] {
            registry.register(name, help, counter.clone());
        }
        registry.register(
            "operator_webhook_certificate_expiry_timestamp_seconds",
            "When the certificate that is served expires, since 1970",
            all.certificate_expiry.clone(),
        );
        all
    }

    pub(super) fn of(&self, path: &str) -> PathMeters {
        let label = [("webhook", path.to_owned())];
        let (in_flight, latency) =
            (self.in_flight.get_or_create_owned(&label), self.latency.get_or_create_owned(&label));
        let meters = PathMeters { path: path.into(), requests: self.requests.clone(), in_flight, latency };
        [200, 500].into_iter().for_each(|code| drop(meters.answered_with(code)));
        meters
    }
}

impl PathMeters {
    pub(super) fn begin<'a>(&'a self, env: &'a Env) -> InFlight<'a> {
        self.in_flight.inc();
        InFlight(self, env.now(), env)
    }

    pub(super) fn answered_with(&self, code: u16) -> Counter {
        self.requests.get_or_create_owned(&[("code", code.to_string()), ("webhook", self.path.clone())])
    }
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.0.in_flight.dec();
        self.0.latency.observe((self.2.now() - self.1).as_secs_f64());
    }
}
