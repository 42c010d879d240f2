//! Looking at a cluster whose API server comes and goes. It uses kube's own watcher, and nothing of the framework's.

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

    /// After a gap, these are all that exist. Each is then seen.
    fn keep_only(&mut self, objects: &[Self::Object]) -> Result<()>;
}

/// Returns only when `invariant` is broken.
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

/// Tries again through an outage.
pub async fn retry<T>(mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match attempt().await {
            Err(_) if Instant::now() < deadline => sleep(PAUSE).await,
            result => return result,
        }
    }
}
