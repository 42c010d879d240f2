//! A Kubernetes operator framework in which the short code is the correct code.
//!
//! A controller is a struct whose fields say what it may touch, and whose marked methods are its
//! hooks. The runtime elects a leader, brings the caches up to date, runs init, and then reconciles.
//!
//! ```no_run
//! use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Service};
//! use operator_core::prelude::*;
//!
//! /// Keeps a ConfigMap in each namespace that lists its Services.
//! #[derive(Controller)]
//! struct Directory {
//!     services: Cache<Service>,
//!     configs: Owned<ConfigMap>,
//! }
//!
//! #[hooks]
//! impl Directory {
//!     #[reconcile]
//!     async fn publish(&self, cx: &Cx, namespace: &Namespace) -> Result<()> {
//!         // Reading subscribes: a change to a Service there runs this again.
//!         let services = self.services.list_in(cx, namespace.name_any())?.all()?;
//!         let names: Vec<_> = services.iter().map(|service| service.name_any()).collect();
//!
//!         let mut directory = ConfigMap::default();
//!         directory.metadata.name = Some("directory".into());
//!         directory.metadata.namespace = Some(namespace.name_any());
//!         directory.data = Some([("services".into(), names.join("\n"))].into());
//!         self.configs.apply(cx, namespace, directory).await?;
//!         Ok(())
//!     }
//! }
//!
//! fn main() -> ExitCode {
//!     Operator::new("directory").controller::<Directory>().main()
//! }
//! ```
//!
//! # Where to look
//!
//! - The fields of a controller: [`Cache`], [`Index`] and [`Watches`] read; [`Owned`], [`OwnedSet`],
//!   [`StatusWriter`], [`Writer`], [`Events`] and [`Raw`] write; [`Waker`], [`Flags`] and [`Given`] bring things in;
//!   [`Counter`], [`Gauge`] and [`Histogram`] measure.
//! - Waiting for children, and rolling their Pods: [`Ready`] and [`RestartingOn`].
//! - Other clusters: [`Members`] and [`MemberSource`].
//! - Its hooks, and their options: [`macro@hooks`].
//! - What a hook is given and returns: [`Cx`], [`Group`], [`Gone`], [`Error`].
//! - Webhooks, with the feature `webhooks`: [`macro@validate`], [`macro@mutate`], [`AdmissionCx`] and [`Operator::crd_version`].
//! - Metrics behind authentication, with the feature `secure-metrics`: [`Operator::metrics_secure`].
//! - Running it: [`Operator`], and [`election`] for its lock.
//! - The same without macros: [`trait@Controller`] and [`Hooks`].

#![warn(clippy::unwrap_used, clippy::expect_used)]
// What webhooks declare is always compiled, and what serves them is not.
#![cfg_attr(not(feature = "webhooks"), allow(dead_code, unused_imports))]
// Tests may read the real clock and spawn tasks without an `Env`.
#![cfg_attr(test, allow(clippy::disallowed_methods, clippy::disallowed_types))]

// The modules, in reading order. Each uses only those in the paragraphs above its own, which `tests/layers.rs` checks.
mod env;
mod manifest;
mod tls;
mod types;

mod diff;

mod cache;
mod fence;

mod queue;
mod readiness;
mod telemetry;

mod client;

pub mod election;
mod events;
mod reflector;

mod cluster;
mod install;
mod member;
mod sharding;

mod term;

mod context;

mod write;

mod webhook;

mod declare;

mod handle;

mod controller;

mod runtime;

mod observe;

mod webhook_server;

mod operator;

#[doc(hidden)]
pub mod inspection;

mod cli;

#[cfg(test)]
mod testing;

pub use operator_macros::{
    Controller, finalize, hooks, mutate, on_elected, on_gone, on_init, reconcile, reconcile_all, validate,
    while_leading, while_running,
};

#[cfg(feature = "webhooks")]
pub use crate::controller::{Mutate, Validate, admission::AdmissionHook};
pub use crate::{
    context::{
        admission::AdmissionCx,
        cached::Cx,
        live::LiveCx,
        reader::{AnyCx, CacheCx},
    },
    controller::{
        Cleanup, Controller, Finalize, HookResult, Hooks, OnGone, Reconcile, ReconcileAll, WhileLeading,
        WhileRunning,
        access::{Access, Exclusive, ReadOnly, Shared},
        gone::Gone,
        group::{Group, GroupIter},
        options::{FinalizeHook, GoneHook, GroupHook, InitHook, ReconcileHook, TaskHook},
        registry::Registry,
    },
    declare::{Fields, Handle, NoOptions},
    handle::{
        cache::{Cache, CacheOptions},
        events::Events,
        group_key::{GroupKey, GroupKeys},
        index::{Index, IndexOptions},
        listing::{Listing, Undecodable},
        manifests::Manifests,
        members::{Members, PerMember},
        metrics::{Counter, Gauge, Histogram, MetricOptions},
        owned::{Owned, OwnedOptions},
        owned_set::{OwnedSet, OwnedSetOptions},
        raw::{Raw, RawOptions},
        ready::Ready,
        restarts::{ConfigSource, RestartingOn},
        status::{StatusWriter, WithStatus},
        values::{Flags, Given},
        waker::Waker,
        watch::{Subscription, Watch, WatchEvent, WatchState},
        watches::{WatchSpec, Watches, WatchesOptions},
        writer::{Writer, WriterOptions},
    },
    install::variants::merge_variants,
    member::{
        Member,
        kubeconfig::KubeconfigFeature,
        source::{MemberConfig, MemberSource},
    },
    operator::{Operator, RunError},
    readiness::Readiness,
    telemetry::log_queue::log_writer,
    types::{
        cause::{Cause, ChangedObject},
        cluster_error::{ClusterError, ErrorKind},
        conditions::Conditions,
        error::{Error, Result, ResultExt},
        key::{IntoKey, Key},
        kind::{AsObject, ClusterScoped, Kind, Namespaced},
        operation::Operation,
        part::Part,
        selectors::parse_label_selector,
        shard::Shard,
        verb::Verb,
    },
};

/// What nearly every operator needs, for `use operator_core::prelude::*`.
pub mod prelude {
    #[doc(no_inline)]
    pub use std::process::ExitCode;

    #[doc(no_inline)]
    pub use kube::{Resource as _, ResourceExt as _};

    #[doc(no_inline)]
    pub use crate::{
        AdmissionCx, Cache, Cleanup, Conditions, Controller, Cx, Error, Events, Flags, Given, Gone, Group,
        Index, Key, LiveCx, Manifests, Members, Operator, Owned, OwnedSet, Raw, Ready as _,
        RestartingOn as _, Result, ResultExt as _, StatusWriter, Waker, Watches, Writer, finalize, hooks,
        mutate, on_elected, on_gone, on_init, reconcile, reconcile_all, validate, while_leading,
        while_running,
    };
}
