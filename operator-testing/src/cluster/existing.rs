//! Runs a test on an existing cluster, and cleans up afterwards.
//!
//! An operator sees the whole cluster, so the tests on one machine use the cluster one at a time. Each test removes the
//! objects that it and its operator created, and nothing else.

use std::{
    fs::{File, TryLockError},
    hash::{DefaultHasher, Hash, Hasher},
    io::Write as _,
    path::Path,
};

use kube::{
    Api, Client,
    api::{ApiResource, DeleteParams, DynamicObject, Patch, Preconditions},
};
use serde_json::json;
use tokio::time::Instant;

use super::writes::{Journal, Write, WriteLog};
use crate::{
    error::{Context, Error, Result},
    kubeconfig::Access,
    naming::Address,
    wait::{PATIENCE, pause, poll},
};

/// The prefix of the name of the namespace that each test gets.
pub(super) const NAMESPACE_PREFIX: &str = "operator-test-";

pub(super) struct Visit {
    pub(super) access: Access,
    writes: Journal,
    /// The file lock that keeps other tests off the cluster. It is released after the cleanup.
    _turn: File,
}

impl Visit {
    /// Waits until no other test is using the cluster. If `kubeconfig` is `None`, the user's default kubeconfig is
    /// used.
    pub(super) async fn begin(kubeconfig: Option<&Path>, writes: &mut WriteLog) -> Result<Self> {
        let access = Access::of_context(kubeconfig, None)?;
        access
            .check_reachable()
            .await
            .map_err(|Error(error)| Error(error + ", or unset USE_EXISTING_CLUSTER"))?;
        let server = access.server();

        let mut hasher = DefaultHasher::new();
        server.hash(&mut hasher);
        let user = rustix::process::getuid().as_raw();
        let path =
            std::env::temp_dir().join(format!("operator-testing-{user}-{:016x}.lock", hasher.finish()));
        let turn = File::options()
            .create(true)
            .append(true)
            .open(&path)
            .cannot(format_args!("open {}", path.display()))?;
        let began = Instant::now();
        let mut notice =
            Some(format!("operator-testing: waiting for another `Cluster` to finish with {server}"));
        while let Err(error) = turn.try_lock() {
            if let TryLockError::Error(error) = error {
                return Err(error).cannot(format_args!("lock {}", path.display()));
            } else if let Some(notice) = notice.take_if(|_| began.elapsed() > PATIENCE / 4) {
                let _ = writeln!(std::io::stderr(), "{notice}");
            }
            tokio::time::sleep(pause(began, Instant::now())).await;
        }
        Ok(Self { access, writes: writes.journal(), _turn: turn })
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        let (access, writes) = (&self.access, self.writes.lock().clone());
        // Clean up on a new thread and runtime, because this `drop` may be blocking the only thread of the test's
        // runtime.
        let clean = || {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()
                .cannot("start a runtime")?;
            runtime.block_on(remove_what_was_created(access, &writes))
        };
        if let Ok(Err(error)) = std::thread::scope(|scope| scope.spawn(clean).join()) {
            eprintln!("operator-testing: {error}");
        }
    }
}

/// Deletes the newest object first, so that objects are deleted before their CRDs and namespaces.
async fn remove_what_was_created(access: &Access, writes: &[Write]) -> Result {
    let client = Client::try_from(access.config().await?).cannot("make a client")?;
    let mut left = Vec::new();
    for write in writes.iter().rev() {
        let Some(uid) = &write.created else { continue };
        if let Err(error) = remove(&client, write, uid).await {
            left.push(format!("\n- {} {}: {error}", write.address.plural, write.address.key()));
        }
    }
    left.is_empty().then_some(()).ok_or(left.concat()).cannot("remove these from the existing cluster")
}

async fn remove(client: &Client, Write { api_version, address, .. }: &Write, uid: &str) -> Result {
    let Address { group, plural, namespace, name } = address.clone();
    let version = api_version.rsplit('/').next().unwrap_or_default().to_owned();
    let (is_namespace, is_crd) = (plural == "namespaces", plural == "customresourcedefinitions");
    let resource =
        ApiResource { group, version, api_version: api_version.clone(), kind: String::new(), plural };
    let api: Api<DynamicObject> = match namespace {
        Some(namespace) => Api::namespaced_with(client.clone(), &namespace, &resource),
        None => Api::all_with(client.clone(), &resource),
    };
    let ours = Preconditions { uid: Some(uid.into()), resource_version: None };
    match api.delete(&name, &DeleteParams::background().preconditions(ours)).await {
        Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => return Ok(()),
        // Do not wait for the test's namespace to go. The namespace controller is slow, and no later test uses the same
        // name.
        Ok(_) if is_namespace && name.starts_with(NAMESPACE_PREFIX) => return Ok(()),
        result => drop(result?),
    }
    let is_gone = async || match api.get_metadata_opt(&name).await {
        Ok(Some(found)) if found.metadata.uid.as_deref() == Some(uid) => {
            // The operator has stopped, so nothing else would remove the object's finalizers.
            let patch = Patch::Merge(json!({"metadata": {"uid": uid, "finalizers": null}}));
            if !is_crd && !is_namespace {
                let _ = api.patch_metadata(&name, &Default::default(), &patch).await;
            }
            None
        }
        found => Some(found.map(drop).map_err(Error::from)),
    };
    poll(PATIENCE / 2, is_gone).await.unwrap_or_else(|| Err(Error("it does not go".into())))
}
