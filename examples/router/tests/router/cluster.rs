//! The `router` binary, against a real API server and a real nginx.

use std::{net::Ipv4Addr, process::Command, time::Duration};

use k8s_openapi::api::core::v1::ConfigMap;
use operator_testing::{
    Binary, Cluster, ClusterBuilder, Process, Replica, Requests, free_port, programs::Program, until,
};
use router::api::{Route, RouterConfig};
use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
};

use crate::{file_in, reason, route, router};

const ROUTER: &str = env!("CARGO_BIN_EXE_router");

struct Site {
    cluster: Cluster,
    port: u16,
}

impl Site {
    /// Starts a cluster that has the RouterConfig `edge`.
    async fn on(setup: ClusterBuilder) -> Self {
        let port = free_port().unwrap();
        let setup = setup
            .crds_of(Binary::new(ROUTER))
            .object(&router("edge", port))
            .patience(Duration::from_mins(10));
        Self { cluster: setup.start().await.unwrap(), port }
    }

    async fn start(&self) -> Replica {
        self.cluster.run(Binary::new(ROUTER)).await.unwrap()
    }

    async fn add(&self, route: Route, reason: &str) {
        self.cluster.apply(&route).await.unwrap();
        self.shows(route.metadata.name.as_deref().unwrap(), reason).await;
    }

    /// Waits until the operator has settled, and asserts that the Route's `Accepted` condition has the reason
    /// `expected`.
    async fn shows(&self, name: &str, expected: &str) {
        self.cluster.settle().await.unwrap();
        assert_eq!(reason(&self.cluster.get::<Route>(name).await.unwrap().status), expected, "{name}");
    }

    async fn router_reason(&self) -> String {
        reason(&self.cluster.get::<RouterConfig>("edge").await.unwrap().status)
    }

    async fn file_of(&self, router: &str) -> Option<String> {
        self.cluster.api().get_opt(&format!("{router}-nginx")).await.unwrap().map(file_in)
    }

    /// Starts nginx with the configuration file that the operator published for `edge`, unchanged.
    async fn nginx(&self) -> Process {
        let folder = self.cluster.folder();
        std::fs::write(folder.join("nginx.conf"), self.file_of("edge").await.unwrap()).unwrap();
        let mut command = Command::new(Program::new("nginx", "nginx").find().await.unwrap());
        command.arg("-p").arg(folder).arg("-c").arg(folder.join("nginx.conf"));
        // nginx looks up its user only when run as root. Name the user, because nginx's default group does not exist on
        // every system.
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
    let site = Site::on(Cluster::builder()).await;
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
    site.start().await;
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
    let site = Site::on(Cluster::builder()).await;
    site.start().await;
    let mut older = route("z-older", "shop.example.com", "/", "192.0.2.1:80");
    site.add(older.clone(), "Accepted").await;
    site.add(route("a-newer", "SHOP.example.com", "/", "192.0.2.2:80"), "Conflict").await;
    assert!(!site.file_of("edge").await.unwrap().contains("192.0.2.2"));

    older.spec.router_config_name = "inner".into();
    site.add(older, "RouterNotFound").await;
    site.shows("a-newer", "Accepted").await;
    assert!(!site.file_of("edge").await.unwrap().contains("192.0.2.1"));
    site.cluster.apply(&router("inner", 8080)).await.unwrap();
    site.shows("z-older", "Accepted").await;
    assert!(site.file_of("inner").await.unwrap().contains("192.0.2.1"));
}

#[tokio::test]
async fn two_thousand_routes_cost_one_render_and_a_restart_costs_no_write() {
    let site = Site::on(Cluster::builder()).await;
    let backend = format!("127.0.0.1:{}", backend("shop").await);
    let routes = (0..2000).map(|number| {
        route(&format!("route-{number}"), &format!("host-{number}.example.com"), "/shop", &backend)
    });
    site.cluster.apply_all(routes).await.unwrap();
    for _ in ["start", "restart"] {
        let router = site.start().await;
        site.cluster.settle().await.unwrap();
        let writes = ["configmaps", "routerconfigs", "routes"]
            .map(|kind| site.cluster.count(Requests::writes().to(kind)));
        assert_eq!(writes, [1, 1, 2000]);
        router.stop().await.unwrap();
    }
    assert!(
        site.cluster.list::<Route>().await.unwrap().iter().all(|route| reason(&route.status) == "Accepted")
    );
    let _nginx = site.nginx().await;
    assert_eq!(site.fetch("host-1999.example.com", "/shop").await, "shop /shop");
}

#[tokio::test]
async fn a_file_that_is_too_large_is_reported_and_the_last_good_one_stays() {
    let site = Site::on(Cluster::builder()).await;
    let router = site.start().await;
    site.add(route("served", "shop.example.com", "/", "192.0.2.1:80"), "Accepted").await;
    let last_good = site.file_of("edge").await;
    router.stop().await.unwrap();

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
    site.start().await;
    site.shows("bulky-0", "ConfigTooLarge").await;
    assert_eq!(site.router_reason().await, "ConfigTooLarge");
    site.shows("served", "Accepted").await;
    assert_eq!(site.file_of("edge").await, last_good);

    for number in 1..100 {
        site.cluster.delete::<Route>(&format!("bulky-{number}")).await.unwrap();
    }
    site.shows("bulky-0", "Accepted").await;
    assert_eq!(site.router_reason().await, "Published");
}

#[tokio::test]
async fn the_config_map_follows_its_router_and_nobody_elses_is_overwritten() {
    let site = Site::on(Cluster::builder().garbage_collection(true)).await;
    let config_map = |text| json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "edge-nginx"}, "data": {"nginx.conf": text}});
    site.cluster.apply(&config_map("mine")).await.unwrap();
    site.start().await;
    site.add(route("shop", "shop.example.com", "/", "192.0.2.1:80"), "ConfigNotPublished").await;
    assert_eq!(site.file_of("edge").await.unwrap(), "mine");

    site.cluster.delete::<ConfigMap>("edge-nginx").await.unwrap();
    site.shows("shop", "Accepted").await;
    let published = site.file_of("edge").await.unwrap();
    site.cluster.apply(&config_map("edited")).await.unwrap();
    site.cluster.settle().await.unwrap();
    assert_eq!(site.file_of("edge").await.unwrap(), published);

    site.cluster.delete::<RouterConfig>("edge").await.unwrap();
    site.shows("shop", "RouterNotFound").await;
    assert_eq!(site.file_of("edge").await, None);
}

#[tokio::test]
async fn a_route_that_does_not_decode_after_a_restart_no_longer_says_that_it_is_accepted()
-> operator_testing::Result {
    let mut lax = json!(<Route as kube::CustomResourceExt>::crd());
    lax["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]["path"] =
        json!({"x-kubernetes-int-or-string": true});
    let setup = Cluster::builder().object(&lax).object(&router("edge", 8080)).object(&route(
        "a",
        "a.example.com",
        "/",
        "192.0.2.1:80",
    ));
    let cluster = setup.operator(Binary::new(ROUTER)).start().await?;
    cluster.settle().await?;
    cluster.leader().await?.stop().await?;
    let broken = kube::api::Patch::Merge(json!({"spec": {"path": 7}}));
    let routes = kube::Api::<kube::api::DynamicObject>::default_namespaced_with(
        cluster.client(),
        &kube::api::ApiResource::erase::<Route>(&()),
    );
    routes.patch("a", &Default::default(), &broken).await?;
    cluster.run(Binary::new(ROUTER)).await?;
    cluster.settle().await?;
    assert_eq!(reason(&serde_json::from_value(routes.get("a").await?.data["status"].take())?), "Undecodable");
    assert!(!file_in(cluster.get("edge-nginx").await?).contains("a.example.com"));
    Ok(())
}

#[tokio::test]
async fn a_config_that_a_policy_denies_is_reported_and_is_published_once_it_is_allowed()
-> operator_testing::Result {
    let cluster = Cluster::builder().local().operator(Binary::new(ROUTER)).start().await?;
    let rules =
        json!([{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["*"], "resources": ["configmaps"]}]);
    let policy = |kind: &str, spec| json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": {"name": "freeze"}, "spec": spec});
    let denial = json!({"matchConstraints": {"resourceRules": rules}, "validations": [{"expression": "false", "reason": "Invalid"}]});
    cluster.apply(&policy("ValidatingAdmissionPolicy", denial)).await?;
    let binding = |action| {
        policy(
            "ValidatingAdmissionPolicyBinding",
            json!({"policyName": "freeze", "validationActions": [action]}),
        )
    };
    cluster.apply(&binding("Deny")).await?;
    let probe = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"generateName": "probe-"}});
    until("the policy holds", async || cluster.apply(&probe).await.is_err()).await;

    cluster.apply(&router("edge", 8080)).await?;
    cluster.wait_for("edge", |router: &RouterConfig| reason(&router.status) == "ConfigNotPublished").await?;
    cluster.apply(&binding("Audit")).await?;
    cluster.wait_for("edge", |router: &RouterConfig| reason(&router.status) == "Published").await.map(drop)
}
