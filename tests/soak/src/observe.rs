//! Observes a cluster whose API server is restarted from time to time. This uses kube's own watcher, so that the checks
//! do not depend on the framework's caches.

use std::{convert::Infallible, fmt::Debug, pin::pin, time::Duration};

use anyhow::Result;
use futures::StreamExt;
use k8s_openapi::NamespaceResourceScope;
use kube::runtime::watcher::{self, Event, watcher};
use operator_core::Kind;
use operator_testing::Cluster;
use tokio::time::{Instant, sleep};

const PAUSE: Duration = Duration::from_millis(200);
const PATIENCE: Duration = Duration::from_mins(2);

/// What must hold of every version of the objects of one kind.
pub trait Invariant {
    type Object: Kind<Scope = NamespaceResourceScope> + Clone + Debug;

    fn saw(&mut self, object: &Self::Object) -> Result<()>;

    fn lost(&mut self, object: &Self::Object) -> Result<()>;

    /// Called after each list with all the objects that exist, because deletions may have been missed. `saw` is then
    /// called for each object.
    fn keep_only(&mut self, objects: &[Self::Object]) -> Result<()>;
}

/// Checks `invariant` on every version of every object that the watch delivers. Returns only when the invariant is
/// broken.
pub async fn every_version<I: Invariant>(cluster: &Cluster, invariant: &mut I) -> Result<Infallible> {
    let (mut events, mut list) =
        (pin!(watcher(cluster.api::<I::Object>(), watcher::Config::default())), Vec::new());
    loop {
        match events.next().await {
            Some(Ok(Event::Apply(object))) => invariant.saw(&object)?,
            Some(Ok(Event::Delete(object))) => invariant.lost(&object)?,
            Some(Ok(Event::Init)) => list.clear(),
            Some(Ok(Event::InitApply(object))) => list.push(object),
            Some(Ok(Event::InitDone)) => {
                invariant.keep_only(&list)?;
                list.iter().try_for_each(|object| invariant.saw(object))?;
            }
            Some(Err(_)) | None => sleep(PAUSE).await,
        }
    }
}

/// Repeats `attempt` until it succeeds or two minutes have passed, so that it survives an outage of the API server.
pub async fn retry<T>(mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match attempt().await {
            Err(_) if Instant::now() < deadline => sleep(PAUSE).await,
            result => return result,
        }
    }
}
