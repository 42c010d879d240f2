//! `router` with no cluster, on a real one, and under every fault.

mod cluster;
mod harness;
mod sweep;

use std::net::Ipv4Addr;

use k8s_openapi::api::core::v1::ConfigMap;
use router::api::{Route, RouteSpec, RouterConfig, RouterConfigSpec, Status};

fn router(name: &str, listen: u16) -> RouterConfig {
    RouterConfig::new(name, RouterConfigSpec { listen, address: Some(Ipv4Addr::LOCALHOST), resolver: None })
}

/// One of the RouterConfig `edge`.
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

/// That of its one condition, which must be true just if all is well.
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
