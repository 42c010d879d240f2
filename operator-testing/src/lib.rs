//! A real Kubernetes control plane, for the tests of an operator.
//!
//! A [`ControlPlane`] is etcd and kube-apiserver on free loopback ports. It finds or installs the
//! [`programs`] by itself, and leaves nothing behind, even if the test process is killed.
//!
//! ```no_run
//! use k8s_openapi::api::core::v1::ConfigMap;
//! use operator_testing::{ControlPlane, eventually};
//!
//! # async fn example() -> Result<(), operator_testing::Error> {
//! let cluster = ControlPlane::start().await?;
//! let operator = cluster.spawn(std::process::Command::new("target/debug/directory"))?;
//!
//! let configs = kube::Api::<ConfigMap>::default_namespaced(cluster.client());
//! eventually("the directory is published", async || configs.get("directory").await.ok()).await;
//! # Ok(())
//! # }
//! ```
//!
//! A [`Proxy`] between an operator and the control plane counts its requests and injects faults.
//!
//! It runs on Linux and macOS.

mod error;
pub mod manifests;
mod process;
pub mod programs;
mod sandbox;
mod tls;
mod wait;

mod control_plane;
mod proxy;

pub use crate::{
    control_plane::{Backup, ControlPlane, ControlPlaneBuilder},
    error::Error,
    process::{Process, Signal},
    proxy::{
        Proxy,
        faults::{ActiveFault, Fault},
        requests::{Request, Requests, Verb},
    },
    sandbox::free_port,
    wait::{eventually, until},
};
