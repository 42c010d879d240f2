//! Tests the `router` operator with no cluster, on a real cluster, and under faults.

mod cluster;
mod faults;
mod harness;
#[path = "../../../plan_check.rs"]
mod plan_check;
mod upgrade;

use std::net::Ipv4Addr;

use k8s_openapi::api::core::v1::ConfigMap;
use router::api::{Route, RouteSpec, RouterConfig, RouterConfigSpec, Status};

fn router(name: &str, listen: u16) -> RouterConfig {
    RouterConfig::new(name, RouterConfigSpec { listen, address: Some(Ipv4Addr::LOCALHOST), resolver: None })
}

/// Builds a Route that belongs to the RouterConfig `edge`.
fn route(name: &str, host: &str, path: &str, backend: &str) -> Route {
    Route::new(
        name,
        RouteSpec {
            router_config_name: "edge".into(),
            host: host.into(),
            path: path.into(),
            backend: backend.into(),
        },
    )
}

/// Returns the reason of the status's only condition. Asserts that the condition is true exactly if the reason means
/// success.
fn reason(status: &Option<Status>) -> String {
    let Some(condition) = status.iter().flat_map(|status| status.conditions.iter()).next() else {
        return String::new();
    };
    assert_eq!(condition.status == "True", matches!(&*condition.reason, "Accepted" | "Published"));
    condition.reason.clone()
}

fn file_in(config_map: ConfigMap) -> String {
    config_map.data.unwrap().remove("nginx.conf").unwrap()
}
