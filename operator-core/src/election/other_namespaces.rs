//! Finds a lock of the same name in another namespace, so that a copy of the operator on a laptop never leads at the
//! same time as a deployed copy.

use std::{sync::Arc, time::Duration};

use futures::TryStreamExt;
use k8s_openapi::{api::coordination::v1::Lease, jiff::Timestamp};
use kube::core::ObjectList;

use crate::{
    cache::Parser,
    client::{ApiClient, Event, Failure, READ_TIMEOUT, Request, Start},
    types::{KindInfo, Source, Version},
};

const REWATCH_DELAY: Duration = Duration::from_secs(1);

/// The Leases that have one name, in all namespaces.
pub(crate) struct SameNameLocks {
    api: ApiClient,
    source: Arc<Source>,
}

impl SameNameLocks {
    pub(crate) fn new(api: ApiClient, name: &str) -> Self {
        Self { api, source: Source::named(KindInfo::of::<Lease>(), name).into() }
    }

    /// Chooses the namespace of the lock to compete for. An existing lock outside `own` is preferred, because a
    /// deployed copy looks only in its own namespace.
    ///
    /// Returns an error if a copy leads in another namespace. This process has a different own namespace, and so cannot
    /// be a standby for that copy.
    pub(crate) async fn choose(&self, own: &str) -> Result<String, String> {
        let (leases, _) = self.list().await.map_err(|failure| {
            let error = failure.to_error("look for the lock in other namespaces", &self.source.kind);
            format!("{error}. Pass --namespace to say where it is")
        })?;
        let others = leases.iter().filter(|lease| namespace_of(lease) != own);
        let chosen = others.max_by_key(|lease| renewed(lease)).map_or(own, namespace_of);
        rival_among(&leases, own, self.api.env.wall_time()).map_or(Ok(chosen.to_owned()), Err)
    }

    /// Waits until a lock outside `chosen` is taken or renewed, and returns an error message that says so.
    pub(crate) async fn rival(&self, chosen: &str) -> String {
        loop {
            if let Ok(Some(rival)) = self.watch_for_rival(chosen).await {
                return rival;
            }
            tokio::time::sleep(REWATCH_DELAY).await;
        }
    }

    async fn watch_for_rival(&self, chosen: &str) -> Result<Option<String>, Failure> {
        let (leases, version) = self.list().await?;
        if let Some(rival) = rival_among(&leases, chosen, self.api.env.wall_time()) {
            return Ok(Some(rival));
        }
        let parser = Arc::new(Parser::new(""));
        let mut events = self
            .api
            .watch(&self.source, None, Start::After(&version), parser, self.api.watch_timeout())
            .await?;
        while let Some(event) = events.try_next().await? {
            if let Event::Put(lease) = event
                && lease.field::<String>(&["spec", "holderIdentity"]).is_some_and(|holder| !holder.is_empty())
                && let Some(namespace) = lease.key.namespace().filter(|namespace| *namespace != chosen)
            {
                return Ok(Some(refusal(namespace)));
            }
        }
        Ok(None)
    }

    async fn list(&self) -> Result<(Vec<Lease>, Version), Failure> {
        let request = Request::list(&self.source, None, 0, None);
        let list: ObjectList<Lease> = serde_json::from_str(&self.api.send(&request, READ_TIMEOUT).await?)
            .map_err(Failure::undecodable_reply)?;
        Ok((list.items, list.metadata.resource_version.unwrap_or_default().as_str().into()))
    }
}

fn rival_among(leases: &[Lease], chosen: &str, now: Timestamp) -> Option<String> {
    let rival = leases.iter().find(|lease| namespace_of(lease) != chosen && is_live(lease, now))?;
    Some(refusal(namespace_of(rival)))
}

fn refusal(namespace: &str) -> String {
    format!(
        "another copy of this operator leads in the namespace {namespace}, and the two must not both lead. To stand by \
         for it, pass --namespace {namespace}. If the two watch different namespaces, pass --namespace for this one's own"
    )
}

fn namespace_of(lease: &Lease) -> &str {
    lease.metadata.namespace.as_deref().unwrap_or_default()
}

fn renewed(lease: &Lease) -> Option<Timestamp> {
    Some(lease.spec.as_ref()?.renew_time.as_ref()?.0)
}

/// Whether the Lease has a holder and has not expired, by this machine's clock. If the clock is wrong, the watch still
/// detects a rival at its next renewal.
pub(crate) fn is_live(lease: &Lease, now: Timestamp) -> bool {
    let Some(spec) = &lease.spec else { return false };
    let duration = i64::from(spec.lease_duration_seconds.unwrap_or_default());
    spec.holder_identity.as_ref().is_some_and(|holder| !holder.is_empty())
        && renewed(lease).is_some_and(|at| now.duration_since(at).as_secs() < duration)
}
