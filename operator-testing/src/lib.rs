//! Tools for testing an operator, including for the bugs that appear only after a crash or a failover.
//!
//! | Tool | Runs the operator | Takes |
//! |---|---|---|
//! | [`Harness`] | with no cluster, step by step | milliseconds |
//! | [`Cluster`] | on a real etcd and kube-apiserver, with optional [faults](Fault) | seconds |
//! | [`Sweep`] | on real clusters, injecting each fault at each of its writes | 1 to 3 s for each case |
//! | [`Simulation`] | as several replicas in memory, with random faults and task orders | milliseconds for each case |
//!
//! ```test_harness,no_run
//! use k8s_openapi::api::core::v1::ConfigMap;
//! use operator_testing::{Cluster, Result};
//!
//! # fn operator() -> operator_core::Operator { operator_core::Operator::new("directory") }
//! #[tokio::test]
//! async fn the_directory_is_published() -> Result {
//!     let cluster = Cluster::start(operator).await?;
//!     cluster.settle().await?;
//!     assert!(cluster.has::<ConfigMap>("directory").await?);
//!     Ok(())
//! }
//! ```
//!
//! [`check_conversions`] checks that converting between two versions of a kind loses no field.
//!
//! The crate finds or installs the [`programs`] that it needs, such as etcd. It runs on Linux and macOS.

// The modules, in reading order.
mod error;
mod naming;
mod wait;

mod cargo;
mod logs;
pub mod manifests;
mod process;
pub mod programs;
mod sandbox;
mod tls;

mod control_plane;
#[doc(hidden)]
pub mod external_crds;
mod kubeconfig;
mod objects;
mod statuses;

mod model;
mod proxy;
mod replica;

mod checks;
mod cluster;
mod harness;
mod modelled_server;
mod round_trip;
mod sweep;

mod simulation;

#[doc(no_inline)]
pub use operator_core::Verb;

#[doc(hidden)]
pub use crate::{cargo::hide_own_package, modelled_server::ModelledServer};
pub use crate::{
    cluster::{Cluster, builder::ClusterBuilder, members::MemberCluster},
    control_plane::Backup,
    error::{Error, Result},
    harness::{Harness, runs::Runs},
    process::{Process, Signal},
    proxy::{
        faults::{ActiveFault, Fault},
        requests::{Request, Requests},
    },
    replica::{
        Replica,
        subject::{Binary, Subject},
    },
    round_trip::{check_conversions, check_round_trip},
    sandbox::free_port,
    simulation::Simulation,
    sweep::{Sweep, coverage::Coverage, state::State},
    wait::{eventually, until},
};
