//! The probes. `/healthz` fails only for problems that a restart would cure. `/readyz` fails while this replica lacks a
//! cache or a right that it needs. Neither fails because of an outage of the API server.

use std::{
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use futures::future::{BoxFuture, FutureExt, join_all};
use http::StatusCode;
use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::watch};

use super::{
    ProcessView,
    server::{Page, PageHandler, PageRequest},
};
use crate::{
    cache::{Origin, Presence},
    env::Env,
    runtime::failure::attempt,
    types::{ErrorKind, Result},
};

/// Shorter than the timeout that `manifests` sets on the kubelet's probes.
const CHECK_TIMEOUT: Duration = Duration::from_secs(3);

/// A Service sends nothing to a pod that is not ready, so at a cold start these checks could wait for ever on the
/// operator's own webhooks. They are skipped once an API request has failed because those webhooks were unreachable.
const MAY_NEED_WEBHOOKS: [&str; 3] = ["role", "caches", "first-pass"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Probe {
    Liveness,
    Readiness,
}

/// A liveness or readiness check that the user has added.
pub(crate) struct Check {
    pub(crate) probe: Probe,
    pub(crate) name: String,
    ask: Arc<dyn Fn() -> BoxFuture<'static, Result<()>> + Send + Sync>,
}

impl Check {
    pub(crate) fn new<Answer>(
        probe: Probe,
        name: String,
        ask: impl Fn() -> Answer + Send + Sync + 'static,
    ) -> Self
    where
        Answer: Future<Output = Result<()>> + Send + 'static,
    {
        Self { probe, name, ask: Arc::new(move || Box::pin(ask())) }
    }
}

/// The latest call of a user's check. The channel holds `None` until the call returns.
type LastCall = Mutex<Option<watch::Receiver<Option<Result<(), String>>>>>;

/// A built-in check's probe, its name, and a function that returns the reasons why it fails, if any.
type BuiltInCheck = (Probe, &'static str, fn(&Probes) -> Vec<String>);

const BUILT_IN: [BuiltInCheck; 7] = [
    (Probe::Liveness, "hooks", |probes| probes.view.stuck_hooks()),
    (Probe::Liveness, "supervisor", Probes::stalled_supervisor),
    (Probe::Readiness, "role", |probes| {
        let (health, shards) = (&probes.view.health, probes.view.health.shards.borrow());
        let reasons = [
            (!health.has_role()).then_some("it neither leads nor stands by yet"),
            (shards.wanted > 0 && shards.member.is_none()).then_some("it has no Lease for its shards yet"),
        ];
        reasons.into_iter().flatten().map(str::to_owned).collect()
    }),
    (Probe::Readiness, "caches", |probes| probes.view.unlisted_caches()),
    (Probe::Readiness, "rights", |probes| {
        let mut missing =
            probes.view.missing_rights().unwrap_or_else(|| vec!["they are not checked yet".into()]);
        // Ignore namespaces whose watch is denied, as after their deletion. An unready pod would leave the Service, and
        // the webhooks would fail for all the other namespaces too.
        for namespace in probes.view.caches.denied_namespaces() {
            missing.retain(|right| !right.ends_with(&format!("in the namespace {namespace}")));
        }
        missing
    }),
    (Probe::Readiness, "first-pass", |probes| probes.view.unproven_hooks()),
    (Probe::Readiness, "webhooks", |probes| Vec::from_iter(probes.view.missing_certificate())),
];

pub(crate) fn is_built_in(name: &str) -> bool {
    BUILT_IN.iter().any(|(_, known, _)| *known == name)
}

pub(super) struct Probes {
    view: Arc<ProcessView>,
    checks: Vec<(Check, LastCall)>,
    supervisor: Handle,
    /// When the pending ping task was spawned on the supervisor's runtime. The task clears this when it runs.
    pinged_at: Arc<Mutex<Option<Instant>>>,
}

impl Probes {
    pub(super) fn pages(view: Arc<ProcessView>, checks: Vec<Check>, supervisor: Handle) -> PageHandler {
        let checks = checks.into_iter().map(|check| (check, LastCall::default())).collect();
        let probes = Arc::new(Self { view, checks, supervisor, pinged_at: Arc::default() });
        Arc::new(move |request| Box::pin(probes.clone().page(request)))
    }

    /// As in Kubernetes, `/readyz/NAME` runs a single check, and `?exclude=NAME` skips a check.
    async fn page(self: Arc<Self>, request: PageRequest) -> Page {
        let path = request.head.uri.path().trim_matches('/');
        let (title, only) = path.split_once('/').map_or((path, None), |(title, only)| (title, Some(only)));
        let probe = match title {
            "healthz" => Probe::Liveness,
            "readyz" => Probe::Readiness,
            _ => return Page::not_found("/healthz and /readyz"),
        };
        let excluded = Vec::from_iter(request.parameters("exclude"));
        let is_wanted = |of: Probe, name: &str| {
            of == probe && only.is_none_or(|only| only == name) && !excluded.iter().any(|other| other == name)
        };
        let built_in = BUILT_IN.iter().filter(|(of, name, _)| is_wanted(*of, name));
        let mut results = Vec::from_iter(built_in.map(|(_, name, reasons)| {
            (*name, if self.view.waives(name) { Vec::new() } else { reasons(&self) })
        }));
        let checks = self.checks.iter().filter(|(check, _)| is_wanted(check.probe, &check.name));
        let calls = Vec::from_iter(checks.map(|(check, last)| {
            run_check(&self.view.env, check, last).map(|reason| (check.name.as_str(), Vec::from_iter(reason)))
        }));
        results.extend(join_all(calls).await);
        let own = self.checks.iter().map(|(check, _)| (check.probe, check.name.as_str()));
        let all = BUILT_IN.iter().map(|(of, name, _)| (*of, *name)).chain(own);
        let names = Vec::from_iter(all.filter_map(|(of, name)| (of == probe).then_some(name)));
        if results.is_empty() && only.is_some() {
            return Page::not_found(&format!("these checks under /{title}: {}", names.join(", ")));
        }

        let has_passed = results.iter().all(|(_, reasons)| reasons.is_empty());
        if has_passed && request.parameters("verbose").next().is_none() {
            return Page::plain(StatusCode::OK, "ok");
        }
        let line = |(name, reasons): &(&str, Vec<String>)| match reasons.is_empty() {
            true => format!("[+]{name} ok\n"),
            false => format!("[-]{name} failed: {}\n", reasons.join("; ")),
        };
        let (status, word) = if has_passed {
            (StatusCode::OK, "passed")
        } else {
            (StatusCode::INTERNAL_SERVER_ERROR, "failed")
        };
        let left_out = excluded.iter().map(|name| match names.contains(&name.as_str()) {
            true => format!("[+]{name} excluded: ok\n"),
            false => format!("warn: there is no check {name:?} to exclude\n"),
        });
        let watch_errors = self.view.failing_watches().filter(|_| probe == Probe::Readiness && has_passed);
        let warnings = watch_errors.map(|error| format!("warn: {error}\n"));
        let lines = String::from_iter(results.iter().map(line).chain(left_out).chain(warnings));
        Page::plain(status, format!("{lines}{title} check {word}\n"))
    }

    /// Detects a blocked supervisor thread. Each probe spawns a ping task there, or checks how long the previous ping
    /// has waited. A periodic heartbeat would wake an idle process.
    fn stalled_supervisor(&self) -> Vec<String> {
        let mut pinged_at = self.pinged_at.lock();
        let Some(silence) = pinged_at.map(|then| self.view.env.now() - then) else {
            let pong = self.pinged_at.clone();
            *pinged_at = Some(self.view.env.now());
            self.view.env.spawn_on(&self.supervisor, async move { *pong.lock() = None });
            return Vec::new();
        };
        let reason = "the thread of the watches is blocked, perhaps in a `Deserialize` or a function that groups objects";
        Vec::from_iter(
            (silence > (self.view.grace_period * 3).max(Duration::from_secs(3))).then(|| reason.into()),
        )
    }
}

/// Runs a user's check, and returns the reason if it fails. Each call has its own thread, in case the check blocks.
/// Overlapping probes share one call.
async fn run_check(env: &Env, check: &Check, last: &LastCall) -> Option<String> {
    let call = || {
        let ((answer, answered), ask, runtime) = (watch::channel(None), check.ask.clone(), Handle::current());
        env.spawn_blocking(move || {
            let result = runtime.block_on(attempt(CHECK_TIMEOUT, async { ask().await }));
            answer.send_replace(Some(result.map_err(|failure| format!("it {failure}"))));
        });
        answered
    };
    let mut answered = {
        let mut last = last.lock();
        last.take_if(|answered| answered.borrow().is_some());
        last.get_or_insert_with(call).clone()
    };
    match tokio::time::timeout(CHECK_TIMEOUT, answered.wait_for(Option::is_some)).await {
        Ok(Ok(answer)) => answer.clone()?.err(),
        Ok(Err(_)) | Err(_) => Some(format!("it gave no answer in {CHECK_TIMEOUT:?}")),
    }
}

impl ProcessView {
    pub(super) fn stuck_hooks(&self) -> Vec<String> {
        let is_overdue = |deadline: Instant| self.env.now() - deadline > self.grace_period;
        let overdue =
            self.telemetry.running().into_iter().filter(|run| run.deadline.lock().is_some_and(is_overdue));
        let reasons = overdue.take(3).map(|run| {
            format!(
                "{}, {} is past its timeout and cannot be stopped, since a hook blocks its thread",
                run.subject.controller, run.title
            )
        });
        let hung = self
            .health
            .is_hung()
            .then(|| "a hook of the last term blocks its thread, and cannot be stopped".into());
        hung.into_iter().chain(reasons).collect()
    }

    pub(super) fn missing_rights(&self) -> Option<Vec<String>> {
        let missing = self.health.missing_rights.lock();
        Some(missing.as_ref()?.iter().map(|right| format!("it lacks {right}")).collect())
    }

    fn waives(&self, check: &str) -> bool {
        MAY_NEED_WEBHOOKS.contains(&check)
            && self.webhooks.as_ref().is_some_and(|serving| serving.requests.has_failed_for_own_webhooks())
    }

    fn missing_certificate(&self) -> Option<String> {
        let state = self.webhooks.as_ref()?.certificate.lock().clone();
        (!state.is_loaded).then(|| state.last_error.unwrap_or_else(|| "they have no certificate yet".into()))
    }

    fn failing_watches(&self) -> impl Iterator<Item = String> {
        let informers =
            self.caches.held_informers().into_iter().filter(|informer| informer.origin == Origin::Declared);
        informers.filter_map(|informer| Some(informer.state.borrow().last_error.as_ref()?.to_string()))
    }

    fn unlisted_caches(&self) -> Vec<String> {
        let informers =
            self.caches.held_informers().into_iter().filter(|informer| informer.origin == Origin::Declared);
        let denied = self.caches.denied_namespaces();
        let problems = informers
            .filter(|informer| informer.scope.as_ref().is_none_or(|name| !denied.contains(name)))
            .filter_map(|informer| {
                let state = informer.state.borrow();
                let is_listed = state.presence != Presence::Unknown;
                match &state.last_error {
                    Some(error) if !is_listed || error.kind() == ErrorKind::Forbidden => {
                        Some(error.to_string())
                    }
                    _ => (!is_listed).then(|| format!("{informer} is not listed yet")),
                }
            });
        problems.collect()
    }

    fn unproven_hooks(&self) -> Vec<String> {
        let drivers = self.health.active_drivers();
        let gating = self.specs.iter().filter(|spec| spec.queues.iter().any(|queue| queue.gates_readiness));
        let reasons = gating.filter_map(|spec| {
            // A sharded controller has a driver for each shard.
            let (name, own) =
                (spec.name, Vec::from_iter(drivers.iter().filter(|driver| Arc::ptr_eq(&driver.spec, spec))));
            let unproven = own.iter().filter(|driver| !driver.has_passed_first_pass.load(Ordering::Relaxed));
            let keys = unproven
                .map(|driver| driver.term().queues().schedule(|scheduler| driver.unproven_keys(scheduler)));
            match keys.reduce(|sum, keys| sum + keys) {
                None => (own.is_empty() && spec.every_replica).then(|| format!("{name} has not started")),
                Some(0) => Some(format!("{name} has not started")),
                Some(keys) => Some(format!("{name} has {keys} keys that have yet to succeed")),
            }
        });
        reasons.collect()
    }
}
