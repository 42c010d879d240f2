//! The `router` binary, against a real API server and a real nginx.

#[path = "../src/api.rs"]
#[allow(dead_code, reason = "the tests need only the types")]
mod api;

use std::{net::Ipv4Addr, process::Command};

use api::{Route, RouteSpec, RouterConfig, RouterConfigSpec, Status};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use operator_testing::{
    ControlPlane, Process, Proxy, Requests, Signal, eventually, free_port, programs::Program, until,
};
use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
};

const ROUTER: &str = env!("CARGO_BIN_EXE_router");

struct Site {
    cluster: ControlPlane,
    proxy: Proxy,
    port: u16,
    routes: Api<Route>,
    routers: Api<RouterConfig>,
    config_maps: Api<ConfigMap>,
}

impl Site {
    /// A cluster with the RouterConfig `edge`.
    async fn new(garbage_collection: bool) -> Self {
        let cluster = ControlPlane::builder()
            .crds_of(ROUTER)
            .garbage_collection(garbage_collection)
            .start()
            .await
            .unwrap();
        let site = Self {
            proxy: cluster.proxy().await.unwrap(),
            port: free_port().unwrap(),
            routes: Api::default_namespaced(cluster.client()),
            routers: Api::default_namespaced(cluster.client()),
            config_maps: Api::default_namespaced(cluster.client()),
            cluster,
        };
        site.add_router("edge").await;
        site
    }

    async fn add_router(&self, name: &str) {
        let spec = RouterConfigSpec { listen: self.port, address: Some(Ipv4Addr::LOCALHOST), resolver: None };
        self.cluster.apply(&RouterConfig::new(name, spec)).await.unwrap();
    }

    fn start(&self) -> Process {
        let mut command = Command::new(ROUTER);
        command.env("KUBECONFIG", self.proxy.kubeconfig());
        self.cluster.spawn(command).unwrap()
    }

    /// Applies the Route, and waits until its `Accepted` has that reason.
    async fn add(&self, route: Route, reason: &str) {
        self.cluster.apply(&route).await.unwrap();
        self.shows(route.metadata.name.as_deref().unwrap(), reason).await;
    }

    async fn shows(&self, name: &str, reason: &str) {
        until(&format!("{name} shows {reason}"), async || {
            has_reason(&self.routes.get(name).await.unwrap().status, reason)
        })
        .await;
    }

    async fn router_shows(&self, name: &str, reason: &str) {
        until(&format!("{name} shows {reason}"), async || {
            has_reason(&self.routers.get(name).await.unwrap().status, reason)
        })
        .await;
    }

    async fn file_of(&self, router: &str) -> Option<String> {
        self.config_maps.get_opt(&format!("{router}-nginx")).await.unwrap()?.data?.remove("nginx.conf")
    }

    /// Starts nginx on the file of `edge`, exactly as it was published.
    async fn nginx(&self) -> Process {
        let folder = self.cluster.folder();
        std::fs::write(folder.join("nginx.conf"), self.file_of("edge").await.unwrap()).unwrap();
        let mut command = Command::new(Program::NGINX.find().await.unwrap());
        command.arg("-p").arg(folder).arg("-c").arg(folder.join("nginx.conf"));
        // Only under root does nginx look a user up, and its default group is not on every system.
        command.args(["-e", "stderr", "-g", "daemon off; master_process off; user root;"]);
        let nginx = self.cluster.spawn(command).unwrap();
        until("nginx listens", async || {
            assert!(nginx.status().is_none(), "nginx refused the file");
            TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).await.is_ok()
        })
        .await;
        nginx
    }

    async fn fetch(&self, host: &str, path: &str) -> String {
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).await.unwrap();
        stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: {host}\r\n\r\n").as_bytes()).await.unwrap();
        let mut reply = String::new();
        stream.read_to_string(&mut reply).await.unwrap();
        let (head, body) = reply.split_once("\r\n\r\n").unwrap();
        match head.split(' ').nth(1).unwrap() {
            "200" => body.to_owned(),
            code => code.to_owned(),
        }
    }
}

fn has_reason(status: &Option<Status>, reason: &str) -> bool {
    let expected = if matches!(reason, "Accepted" | "Published") { "True" } else { "False" };
    status
        .iter()
        .flat_map(|status| status.conditions.iter())
        .any(|found| found.reason == reason && found.status == expected)
}

fn route(name: &str, host: &str, path: &str, backend: &str) -> Route {
    let spec = RouteSpec {
        router_config_name: "edge".into(),
        host: host.into(),
        path: path.into(),
        backend: backend.into(),
    };
    Route::new(name, spec)
}

/// Starts a server that answers with its name and the request's path, and returns its port.
async fn backend(name: &'static str) -> u16 {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            let mut lines = BufReader::new(&mut stream).lines();
            let request = lines.next_line().await.unwrap().unwrap();
            while lines.next_line().await.unwrap().is_some_and(|header| !header.is_empty()) {}
            let reply = format!("HTTP/1.0 200 OK\r\n\r\n{name} {}", request.split(' ').nth(1).unwrap());
            stream.write_all(reply.as_bytes()).await.unwrap();
        }
    });
    port
}

#[tokio::test]
async fn nginx_serves_the_file_and_no_route_can_break_it() {
    let site = Site::new(false).await;
    let (shop, api) =
        (format!("127.0.0.1:{}", backend("shop").await), format!("localhost:{}", backend("api").await));
    let longest_host = format!("{0}.{0}.{0}.{1}.test", "a".repeat(63), "b".repeat(56));
    let routes = [
        (route("shop", "shop.example.com", "/", &shop), "Accepted"),
        (route("api", "Shop.Example.com", "/api/", &api), "Accepted"),
        (route("wildcard", "*.example.com", "/only", &shop), "Accepted"),
        (route("long", &longest_host, &format!("/{}", "p".repeat(1023)), &shop), "Accepted"),
        (route("unresolved", "gone.example.org", "/", "nowhere.invalid:80"), "Accepted"),
        (route("bad-host", "a.example.com; include /etc/passwd", "/", &shop), "InvalidHost"),
        (route("bad-path", "a.example.com", "/ { return 200 injected; } location /x", &shop), "InvalidPath"),
        (route("bad-variable", "a.example.com", "/", "$injected:80"), "InvalidBackend"),
        (route("bad-address", "a.example.com", "/", "192.0.2.999:80"), "InvalidBackend"),
        (route("bad-port", "a.example.com", "/", "127.0.0.1:0"), "InvalidBackend"),
    ];
    site.cluster.apply_all(routes.iter().map(|(route, _)| route)).await.unwrap();
    let _router = site.start();
    for (route, reason) in &routes {
        site.shows(route.metadata.name.as_deref().unwrap(), reason).await;
    }
    assert!(!site.file_of("edge").await.unwrap().contains("a.example.com"));

    let _nginx = site.nginx().await;
    assert_eq!(site.fetch("shop.example.com", "/cart?id=1").await, "shop /cart?id=1");
    assert_eq!(site.fetch("shop.example.com", "/api/items").await, "api /api/items");
    assert_eq!(site.fetch("any.example.com", "/only").await, "shop /only");
    assert_eq!(site.fetch("any.example.com", "/").await, "404");
    assert_eq!(site.fetch("unknown.example.org", "/").await, "404");
    assert_eq!(site.fetch("gone.example.org", "/").await, "502");
}

#[tokio::test]
async fn the_older_route_keeps_its_host_and_path_until_it_leaves() {
    let site = Site::new(false).await;
    let _router = site.start();
    let mut older = route("z-older", "shop.example.com", "/", "192.0.2.1:80");
    site.add(older.clone(), "Accepted").await;
    site.add(route("a-newer", "SHOP.example.com", "/", "192.0.2.2:80"), "Conflict").await;
    assert!(!site.file_of("edge").await.unwrap().contains("192.0.2.2"));

    older.spec.router_config_name = "inner".into();
    site.add(older, "RouterNotFound").await;
    site.shows("a-newer", "Accepted").await;
    assert!(!site.file_of("edge").await.unwrap().contains("192.0.2.1"));
    site.add_router("inner").await;
    site.shows("z-older", "Accepted").await;
    assert!(site.file_of("inner").await.unwrap().contains("192.0.2.1"));
}

#[tokio::test]
async fn two_thousand_routes_cost_one_render_and_a_restart_costs_no_write() {
    let site = Site::new(false).await;
    let backend = format!("127.0.0.1:{}", backend("shop").await);
    let routes = (0..2000).map(|number| {
        route(&format!("route-{number}"), &format!("host-{number}.example.com"), "/shop", &backend)
    });
    site.cluster.apply_all(routes).await.unwrap();
    let router = site.start();
    let status_writes = || site.proxy.count(Requests::writes().to("routes"));
    for progress in (250..=2000).step_by(250) {
        until(&format!("{progress} statuses are written"), async || status_writes() >= progress).await;
    }
    router.signal(Signal::Terminate);
    assert!(router.exited().await.success());
    assert!(
        site.routes
            .list(&Default::default())
            .await
            .unwrap()
            .iter()
            .all(|route| has_reason(&route.status, "Accepted"))
    );
    assert_eq!((site.proxy.count(Requests::writes().to("configmaps")), status_writes()), (1, 2000));
    let _nginx = site.nginx().await;
    assert_eq!(site.fetch("host-1999.example.com", "/shop").await, "shop /shop");

    // This changes nothing in the file, and its status is the last that the first pass sets.
    site.cluster.apply(&route("z-invalid", "?", "/", &backend)).await.unwrap();
    let _router = site.start();
    site.shows("z-invalid", "InvalidHost").await;
    assert_eq!(
        site.proxy.count(Requests::writes().except("leases")),
        1 + 1 + 2001,
        "the file, the router, the Routes"
    );
}

#[tokio::test]
async fn a_file_that_is_too_large_is_reported_and_the_last_good_one_stays() {
    let site = Site::new(false).await;
    let router = site.start();
    site.add(route("served", "shop.example.com", "/", "192.0.2.1:80"), "Accepted").await;
    let last_good = site.file_of("edge").await;
    router.signal(Signal::Terminate);
    router.exited().await;

    let (name, path) = (format!("{0}.{0}.{0}.{1}", "a".repeat(63), "b".repeat(50)), "p".repeat(1000));
    let bulky = (0..700).map(|number| {
        route(
            &format!("bulky-{number}"),
            &format!("n{number}.{name}"),
            &format!("/{path}"),
            &format!("{name}:80"),
        )
    });
    site.cluster.apply_all(bulky).await.unwrap();
    let _router = site.start();
    site.router_shows("edge", "ConfigTooLarge").await;
    site.shows("bulky-0", "ConfigTooLarge").await;
    site.shows("served", "Accepted").await;
    assert_eq!(site.file_of("edge").await, last_good);

    for number in 1..100 {
        site.routes.delete(&format!("bulky-{number}"), &Default::default()).await.unwrap();
    }
    site.router_shows("edge", "Published").await;
    site.shows("bulky-0", "Accepted").await;
}

#[tokio::test]
async fn the_config_map_follows_its_router_and_nobody_elses_is_overwritten() {
    let site = Site::new(true).await;
    let config_map = |text| json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "edge-nginx"}, "data": {"nginx.conf": text}});
    site.cluster.apply(&config_map("mine")).await.unwrap();
    let _router = site.start();
    site.add(route("shop", "shop.example.com", "/", "192.0.2.1:80"), "ConfigNotPublished").await;
    assert_eq!(site.file_of("edge").await.unwrap(), "mine");

    site.config_maps.delete("edge-nginx", &Default::default()).await.unwrap();
    site.shows("shop", "Accepted").await;
    let published = eventually("the file is published", async || site.file_of("edge").await).await;
    site.cluster.apply(&config_map("edited")).await.unwrap();
    until("the edit is undone", async || site.file_of("edge").await.unwrap() == published).await;

    site.routers.delete("edge", &Default::default()).await.unwrap();
    site.shows("shop", "RouterNotFound").await;
    until("the ConfigMap is collected", async || site.file_of("edge").await.is_none()).await;
}
