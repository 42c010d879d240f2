//! The operator that is measured. Its init reads every object, as an allocator's does.

use std::{
    collections::HashSet,
    sync::atomic::{AtomicUsize, Ordering},
    time::UNIX_EPOCH,
};

use kube::CustomResource;
use operator_core::prelude::*;
use operator_testing::Binary;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What it prints before the time of a term's first reconcile, in microseconds of Unix time.
pub const FIRST_RECONCILE: &str = "first reconcile at ";
pub const PASS_IS_OVER: &str = "the first pass is over";
const VARIABLE: &str = "BENCH_STANDBY";

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(group = "bench.example.com", version = "v1", kind = "Route", namespaced)]
pub struct RouteSpec {
    host: String,
    path: String,
    backend: String,
}

impl Route {
    /// About 1.2 kB, once the server has added its metadata.
    pub fn numbered(number: usize) -> Self {
        let (host, backend) =
            (format!("host-{number}.example.com"), format!("service-{number}.shop.svc:8080"));
        let mut route =
            Self::new(&format!("route-{number}"), RouteSpec { host, path: "/api/".into(), backend });
        route.labels_mut().extend(
            ["name", "instance", "part-of"]
                .map(|label| (format!("app.kubernetes.io/{label}"), "shop".into())),
        );
        route.annotations_mut().insert("example.com/note".into(), "n".repeat(350));
        route
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Standby {
    Warm,
    Cold,
}

impl Standby {
    pub fn of_this_process() -> Option<Self> {
        std::env::var(VARIABLE).ok().map(|standby| if standby == "Warm" { Self::Warm } else { Self::Cold })
    }

    pub fn binary(self) -> std::io::Result<Binary> {
        Ok(Binary::new(std::env::current_exe()?).env(VARIABLE, format!("{self:?}")).env("RUST_LOG", "info"))
    }
}

#[derive(Controller)]
struct Routing {
    routes: Cache<Route>,
}

struct Hosts {
    known: HashSet<String>,
    reconciled: AtomicUsize,
}

#[hooks]
impl Routing {
    #[on_init]
    async fn index(&self, cx: &Cx) -> Result<Hosts> {
        let known = self.routes.list(cx).all()?.iter().map(|route| route.spec.host.clone()).collect();
        Ok(Hosts { known, reconciled: AtomicUsize::new(0) })
    }

    #[reconcile]
    async fn count(&self, _: &Cx, _: &Route, hosts: &Hosts) -> Result<()> {
        let reconciled = hosts.reconciled.fetch_add(1, Ordering::Relaxed) + 1;
        if reconciled == 1 {
            println!("{FIRST_RECONCILE}{}", UNIX_EPOCH.elapsed()?.as_micros());
        }
        if reconciled == hosts.known.len() {
            println!("{PASS_IS_OVER}");
        }
        Ok(())
    }
}

pub fn main(standby: Standby) -> ExitCode {
    Operator::new("bench").controller::<Routing>().warm_standby(standby == Standby::Warm).main()
}
