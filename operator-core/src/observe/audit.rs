//! Checks the operator's RBAC rights in the background, so that a missing right is reported before it is needed.

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures::FutureExt;
use k8s_openapi::api::authorization::v1::SelfSubjectRulesReview;

use crate::{
    client::ApiClient,
    install::Rights,
    runtime::Health,
    telemetry::RequestMeter,
    types::{Backoff, KindInfo},
};

const RECHECK_BACKOFF: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(10));

/// Checks the rights at startup, after each refused request, and repeatedly while a right is missing.
pub(crate) async fn keep_checking(
    api: ApiClient,
    rights: Rights,
    meter: Arc<RequestMeter>,
    health: Arc<Health>,
    remedy: String,
) -> Infallible {
    let (mut rounds, mut has_warned) = (0u32, false);
    loop {
        let answer = api.lacking_by_rules(&rights).await;
        // If the review fails, keep the previous result, so that the failure does not make the operator unready.
        let known = health.missing_rights.lock().clone().unwrap_or_default();
        let missing = answer.as_ref().map_or(known.clone(), Rights::lines);
        match missing.len() {
            _ if missing == known => {}
            0 => tracing::info!("the operator now has all its rights"),
            _ => tracing::error!("the operator lacks these rights: {}. {remedy}", missing.join("; ")),
        }
        let is_transient =
            answer.as_ref().is_err_and(|failure| failure.code().is_none_or(|code| code >= 429));
        if let Some(failure) = answer.as_ref().err().filter(|_| !is_transient) {
            // The refused request was the review itself. Discard its notification, which would start another review.
            meter.refusals.notified().now_or_never();
            if !std::mem::replace(&mut has_warned, true) {
                let error = failure
                    .to_error("ask which rights the operator has", &KindInfo::of::<SelfSubjectRulesReview>());
                tracing::warn!("{error}. So a missing right shows only when it is used");
            }
        }
        let is_settled = missing.is_empty() && !is_transient;
        *health.missing_rights.lock() = Some(missing);
        rounds = rounds.saturating_add(1);
        tokio::time::sleep(RECHECK_BACKOFF.delay(rounds)).await;
        let began = api.env.now();
        if is_settled {
            meter.refusals.notified().await;
        }
        if api.env.now() - began > RECHECK_BACKOFF.longest {
            rounds = 0;
        }
    }
}
