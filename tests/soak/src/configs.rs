//! The workload for router. Each RouterConfig has lasting Routes, whose backend addresses only increase, and other
//! Routes that are created and deleted. The invariant is that every version of its config has all the lasting Routes,
//! and that none of their backends goes back to an earlier address.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    net::{Ipv4Addr, SocketAddrV4},
};

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use operator_testing::Cluster;
use router::api::{Route, RouteSpec, RouterConfig, RouterConfigSpec};

use crate::observe::{Invariant, retry};

const ROUTERS: [&str; 3] = ["north", "south", "west"];
/// The number of lasting Routes for each RouterConfig. The same number of other Routes are created and deleted.
const LASTING: usize = 30;

fn host(router: &str, number: usize) -> String {
    format!("h{number}.{router}.example.com")
}

/// Returns a Route whose backend address encodes `serial`. Nothing connects to that address.
fn route(router: &str, number: usize, serial: u32) -> Route {
    let backend = SocketAddrV4::new(Ipv4Addr::from(0x7f00_0001 + serial), 9).to_string();
    let spec = RouteSpec {
        router_config_name: router.into(),
        host: host(router, number),
        path: "/".into(),
        backend,
    };
    Route::new(&format!("{router}-{number}"), spec)
}

pub async fn prepare(cluster: &Cluster) -> Result<()> {
    for router in ROUTERS {
        cluster.apply_all((0..LASTING).map(|number| route(router, number, 0))).await?;
        cluster
            .apply(&RouterConfig::new(
                router,
                RouterConfigSpec { listen: 8080, address: None, resolver: None },
            ))
            .await?;
    }
    Ok(())
}

/// `serial` must be larger each time.
pub async fn change(cluster: &Cluster, rng: &mut Rng, serial: u32) -> Result<()> {
    let number = rng.usize(..LASTING * 2);
    let route = route(ROUTERS[rng.usize(..ROUTERS.len())], number, serial);
    retry(async || match number >= LASTING && cluster.has::<Route>(&route.name_any()).await? {
        true => Ok(cluster.delete::<Route>(&route.name_any()).await?),
        false => Ok(cluster.apply(&route).await.map(drop)?),
    })
    .await
}

/// Checks that the configs have exactly the Routes that exist, and that each Route's status says that it is accepted.
pub async fn check_converged(cluster: &Cluster) -> Result<()> {
    let mut published = BTreeMap::new();
    for router in ROUTERS {
        published.extend(backends_in(&cluster.get::<ConfigMap>(&format!("{router}-nginx")).await?)?);
    }
    for route in cluster.list::<Route>().await? {
        let (name, backend) = (route.name_any(), published.remove(&route.spec.host));
        ensure!(backend == Some(route.spec.backend.parse()?), "the config has {backend:?} for {name}");
        let accepted = route.status.as_ref().and_then(|status| status.conditions.get("Accepted"));
        let is_current = accepted
            .is_some_and(|it| it.status == "True" && it.observed_generation == route.metadata.generation);
        ensure!(is_current, "{name} shows {accepted:?}");
    }
    ensure!(published.is_empty(), "the configs still have {published:?}");
    Ok(())
}

/// Returns the backend of each host in the config.
fn backends_in(config: &ConfigMap) -> Result<BTreeMap<String, SocketAddrV4>> {
    let text =
        config.data.as_ref().and_then(|data| data.get("nginx.conf")).context("it has no nginx.conf")?;
    ensure!(text.matches('{').count() == text.matches('}').count(), "it is cut off");
    let server = |rest: &str| {
        let backend = rest.split_once("proxy_pass http://")?.1.split_once(';')?.0.parse().ok()?;
        Some((rest.split_once(';')?.0.to_owned(), backend))
    };
    text.split("server_name ").skip(1).map(|rest| server(rest).context("a server has no backend")).collect()
}

#[derive(Default)]
pub struct Configs {
    /// The newest backend seen for each lasting Route, keyed by host.
    newest: HashMap<String, SocketAddrV4>,
    versions: usize,
}

impl Invariant for Configs {
    type Object = ConfigMap;

    fn saw(&mut self, config: &ConfigMap) -> Result<()> {
        let name = config.name_any();
        let Some(router) = name.strip_suffix("-nginx") else { return Ok(()) };
        let backends = backends_in(config).context(name.clone())?;
        for host in (0..LASTING).map(|number| host(router, number)) {
            let backend = *backends.get(&host).with_context(|| format!("{name} lacks {host}"))?;
            let before = self.newest.insert(host.clone(), backend);
            ensure!(before <= Some(backend), "in {name}, {host} went back from {before:?} to {backend}");
        }
        self.versions += 1;
        Ok(())
    }

    fn lost(&mut self, config: &ConfigMap) -> Result<()> {
        bail!("{} was deleted", config.name_any())
    }

    fn keep_only(&mut self, configs: &[ConfigMap]) -> Result<()> {
        let count = configs.iter().filter(|config| config.name_any().ends_with("-nginx")).count();
        ensure!(count == ROUTERS.len(), "only {count} configs are left");
        Ok(())
    }
}

impl fmt::Display for Configs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} configs were published, and none was partial or older than the last", self.versions)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(routes: usize, serial: u32) -> ConfigMap {
        let server = |RouteSpec { host, backend, .. }| {
            format!("server {{ server_name {host}; location / {{ proxy_pass http://{backend}; }} }}")
        };
        let text = String::from_iter((0..routes).map(|number| server(route("north", number, serial).spec)));
        let mut config = ConfigMap { data: Some([("nginx.conf".into(), text)].into()), ..Default::default() };
        config.metadata.name = Some("north-nginx".into());
        config
    }

    #[test]
    fn a_config_that_is_partial_or_steps_back_is_caught() -> Result<()> {
        let mut configs = Configs::default();
        configs.saw(&config(LASTING + 1, 300))?;
        assert!(configs.saw(&config(LASTING - 1, 300)).unwrap_err().to_string().contains("lacks h29.north"));
        assert!(configs.saw(&config(LASTING, 299)).unwrap_err().to_string().contains("went back"));
        Ok(())
    }
}
