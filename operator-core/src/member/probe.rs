//! Asks a member cluster again and again for its `kube-system`, whose UID identifies the cluster.

use std::{convert::Infallible, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::Namespace;
use kube::api::ObjectMeta;
use serde::Deserialize;
use tokio::time::sleep;

use crate::{
    client::{ApiClient, Call, Failure, Request},
    types::{Action, Backoff, ErrorKind, KindInfo, Need, ObjectKey, Verb, View, names},
};

const IDENTIFYING_NAMESPACE: &str = "kube-system";
const INTERVAL: Duration = Duration::from_secs(10);

/// How long a probe may take, unless the cluster is known to be slower.
pub(crate) const PROBE_TIMEOUT: Duration = Duration::from_secs(4);

/// How long a probe of a cluster that has not been answering may take. A cluster that is only slow passes this.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(30);

/// The time before the probe that confirms a change. One lost probe is no outage. And a server that was frozen first
/// gets time to work off the requests that were waiting for it, so that they cannot overtake newer ones.
const CONFIRMATION_DELAY: Duration = Duration::from_millis(500);

const DURING_OUTAGE: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(5));

/// What a probe has found. Each reason is a sentence about the member, which it calls "it".
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Reachability {
    /// The cluster with this UID has answered.
    Reached(Arc<str>),
    Unreachable(Arc<str>),
    Unauthorized(Arc<str>),
}

/// The right that a probe needs.
pub(crate) fn need() -> Need {
    Need::Within(
        View::named(KindInfo::of::<Namespace>(), IDENTIFYING_NAMESPACE),
        Action::on_object(&[Verb::Get]),
    )
}

pub(crate) async fn probe(api: &ApiClient, timeout: Duration) -> Reachability {
    #[derive(Deserialize)]
    struct WithMetadata {
        metadata: ObjectMeta,
    }
    let request =
        Request::new(Call::Get, &KindInfo::of::<Namespace>(), &ObjectKey::new(None, IDENTIFYING_NAMESPACE));
    let reply = api.send(&request, timeout).await;
    let uid = reply
        .map(|reply| serde_json::from_str(&reply).ok().and_then(|WithMetadata { metadata }| metadata.uid));
    let unreachable =
        |reason: &str| Reachability::Unreachable(format!("it does not answer: {reason}").into());
    match uid {
        // The UID is stored in annotations at home, so a member must not choose just any text.
        Ok(Some(uid)) if names::is_label(&uid) => Reachability::Reached(uid.into()),
        Ok(_) => unreachable("the reply is not from a Kubernetes API server"),
        Err(Failure::NotSent(ErrorKind::Forbidden, reason)) => {
            Reachability::Unauthorized(format!("it has no credentials: {reason}").into())
        }
        Err(Failure::NotSent(_, reason) | Failure::NoReply(reason)) => unreachable(&reason),
        Err(Failure::Status(status)) => match status.code {
            401 => Reachability::Unauthorized("it refuses the credentials. Renew them".into()),
            403 => Reachability::Unauthorized(
                "it forbids reading the namespace kube-system. Grant the roles that `rbac --member` prints"
                    .into(),
            ),
            code => unreachable(&format!("the server replies with the status {code}")),
        },
    }
}

/// Probes for ever, and calls `report` with the first finding and with each change.
pub(crate) async fn keep_probing(api: ApiClient, report: impl Fn(Reachability)) -> Infallible {
    let (mut reported, mut timeout, mut failures) = (None, PROBE_TIMEOUT, 0);
    let is_outage = |finding: Option<&Reachability>| matches!(finding, Some(Reachability::Unreachable(_)));
    loop {
        let (mut began, mut found) = (api.env.now(), probe(&api, timeout).await);
        if is_outage(Some(&found)) != is_outage(reported.as_ref()) {
            sleep(CONFIRMATION_DELAY).await;
            (began, found) = (api.env.now(), probe(&api, timeout).await);
        }
        let took = api.env.now() - began;
        let (is_reached, is_down) = (matches!(found, Reachability::Reached(_)), is_outage(Some(&found)));
        timeout = if is_down { LONGEST_TIMEOUT } else { (took * 3).clamp(PROBE_TIMEOUT, LONGEST_TIMEOUT) };
        failures = if is_reached { 0 } else { failures + 1 };
        // An outage keeps its first reason. Each new one would be written to the status of every owner.
        if reported.as_ref() != Some(&found) && !(is_down && is_outage(reported.as_ref())) {
            report(reported.insert(found).clone());
        }
        sleep(if is_reached { INTERVAL } else { DURING_OUTAGE.delay(failures) }).await;
    }
}
