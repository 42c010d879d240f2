//! Runs etcd and kube-apiserver on loopback. Only one test at a time uses a control plane.
//!
//! A control plane is not tied to an async runtime, so that one test after another can use it: see [`pool`].

mod credentials;
mod etcd;
pub(crate) mod pool;
pub(crate) mod servers;
mod wipe;

use std::{
    path::{Path, PathBuf},
    process::Command,
    sync::atomic::{AtomicBool, Ordering},
};

use kube::Client;
use serde_json::Value;

use self::{
    credentials::Credentials,
    servers::{Choices, Servers},
};
use crate::{
    error::{Context, Result},
    kubeconfig::Access,
    objects::Objects,
    process::{Process, Signal},
    sandbox::{Sandbox, random_hex},
};

/// The options and CRDs of a control plane. A control plane is reused only by a test that has an equal recipe.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Recipe {
    pub(crate) choices: Choices,
    pub(crate) crds: Vec<Value>,
}

/// A copy of etcd's data at one moment. The copy is removed when its cluster is dropped.
#[derive(Debug)]
pub struct Backup(PathBuf);

/// A running control plane. Its processes are killed and its folder is removed when it is dropped, or when this process
/// dies in any way.
pub(crate) struct ControlPlane {
    recipe: Recipe,
    /// Whether the servers have been restarted or frozen, after which no other test may reuse the control plane.
    is_spent: AtomicBool,
    _collector: Option<Process>,
    servers: Servers,
    credentials: Credentials,
    /// Dropped last, because the processes run in the sandbox's process group and use its folder.
    sandbox: Sandbox,
}

impl ControlPlane {
    async fn start(recipe: Recipe) -> Result<Self> {
        let sandbox = Sandbox::new()?;
        let credentials = Credentials::generate(&sandbox)?;
        let servers = Servers::start(&sandbox, &credentials, &recipe.choices).await?;
        let objects = Objects::new(Client::try_from(servers.access.config().await?).cannot("make a client")?);
        for crd in &recipe.crds {
            objects.apply(crd).await?;
        }
        let mut collector = None;
        if recipe.choices.garbage_collection {
            collector =
                Some(servers::start_garbage_collector(&sandbox, &servers.access, &recipe.choices).await?);
        }
        Ok(Self {
            recipe,
            is_spent: AtomicBool::new(false),
            _collector: collector,
            servers,
            credentials,
            sandbox,
        })
    }

    pub(crate) fn access(&self) -> &Access {
        &self.servers.access
    }

    pub(crate) async fn plant(&self, resource: &str, objects: impl Iterator<Item = Value>) -> Result {
        etcd::plant(&self.servers, resource, objects).await
    }

    pub(crate) async fn restart(&self) -> Result {
        self.halt();
        self.servers.launch(&self.sandbox, &self.credentials).await
    }

    pub(crate) async fn back_up(&self) -> Result<Backup> {
        let backup = self.sandbox.folder().join(format!("backup-{}", random_hex::<4>()?));
        self.halt();
        copy_folder(&self.servers.data, &backup)?;
        self.restart().await.map(|()| Backup(backup))
    }

    pub(crate) async fn restore(&self, Backup(backup): &Backup) -> Result {
        self.halt();
        std::fs::remove_dir_all(&self.servers.data).cannot("remove etcd's data")?;
        copy_folder(backup, &self.servers.data)?;
        self.restart().await
    }

    pub(crate) fn signal(&self, signal: Signal) {
        self.is_spent.store(true, Ordering::Relaxed);
        self.servers.signal(signal);
    }

    fn halt(&self) {
        self.is_spent.store(true, Ordering::Relaxed);
        self.servers.halt();
    }
}

fn copy_folder(from: &Path, to: &Path) -> Result {
    let status = Command::new("cp").arg("-Rp").args([from, to]).status().cannot("run cp")?;
    status.success().then_some(()).ok_or(status).cannot("copy etcd's data")
}
