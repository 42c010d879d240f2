//! An operator accepts any kubeconfig that kubectl accepts, with the same meaning, and keeps working when its
//! credentials change.

use std::{
    ffi::OsString,
    os::unix::fs::PermissionsExt,
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use operator_testing::programs::Program;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
};

use crate::support::*;

/// Starts a proxy that tunnels every CONNECT to the cluster, whatever host the request names. Returns the proxy's
/// address and a count of its connections.
async fn tunnel(site: &Site) -> (String, Arc<AtomicUsize>) {
    let (listener, uses) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::new(AtomicUsize::new(0)));
    let (address, server, count) = (
        listener.local_addr().unwrap().to_string(),
        site.config().cluster_url.authority().unwrap().to_string(),
        uses.clone(),
    );
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            count.fetch_add(1, Relaxed);
            let server = server.clone();
            tokio::spawn(async move {
                let (mut client, mut line) = (BufReader::new(client), String::new());
                while !line.ends_with("\r\n\r\n") && client.read_line(&mut line).await? > 0 {}
                client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
                tokio::io::copy_bidirectional(&mut client, &mut TcpStream::connect(server).await?).await
            });
        }
    });
    (address, uses)
}

#[tokio::test]
async fn each_kubeconfig_works_or_fails_as_it_does_for_kubectl_and_takes_the_same_way() {
    let site = Site::on(local().crds_of(subject())).await;
    let ((proxy, uses), clean, none) = (tunnel(&site).await, site.kubeconfig_json(), || json!({}));
    let [token, authority] = ["/users/0/user/token", "/clusters/0/cluster/certificate-authority-data"]
        .map(|pointer| clean.pointer(pointer).unwrap().as_str().unwrap());
    let wrapped = Vec::from_iter(authority.as_bytes().chunks(64).map(String::from_utf8_lossy)).join("\n");
    let token_file = site.file(format!("{token}\n"));
    // Only the proxy can reach this name.
    let far = site.kubeconfig_with(
        json!({"server": "https://cluster.invalid", "tls-server-name": "127.0.0.1"}),
        none(),
    );
    let plain: Value = std::fs::read_to_string(front(&site, |_| None).await).unwrap().parse().unwrap();
    let plain = plain["clusters"][0]["cluster"]["server"].as_str().unwrap().trim_start_matches("http://");
    let no_context = site.file("apiVersion: v1\nkind: Config\ncurrent-context: \"\"\n");
    let own = || site.kubeconfig().into();
    type Variables<'a> = &'a [(&'a str, &'a str)];
    let cases: [(&str, OsString, Variables, bool); 12] = [
        (
            "a proxy in the environment",
            far.clone().into(),
            &[("HTTPS_PROXY", &format!("http://{proxy}"))],
            true,
        ),
        (
            "a proxy with no scheme",
            far.clone().into(),
            &[("https_proxy", &proxy), ("NO_PROXY", ",example.com, 192.0.2.0/24,cluster.invalid:1,")],
            true,
        ),
        ("a proxy, and a server on loopback", own(), &[("HTTPS_PROXY", &proxy)], true),
        (
            "proxy-url",
            site.kubeconfig_with(json!({"proxy-url": format!("http://{proxy}")}), none()).into(),
            &[("NO_PROXY", "*")],
            true,
        ),
        (
            "an empty current context",
            std::env::join_paths([&no_context, site.kubeconfig()]).unwrap(),
            &[],
            true,
        ),
        (
            "a token file",
            site.kubeconfig_with(none(), json!({"token": null, "tokenFile": token_file})).into(),
            &[],
            true,
        ),
        (
            "a token file and an old token",
            site.kubeconfig_with(none(), json!({"token": "old", "tokenFile": token_file})).into(),
            &[],
            true,
        ),
        (
            "wrapped base64",
            site.kubeconfig_with(json!({"certificate-authority-data": wrapped}), none()).into(),
            &[],
            true,
        ),
        (
            "empty fields",
            site.kubeconfig_with(
                json!({"tls-server-name": "", "proxy-url": ""}),
                json!({"tokenFile": "", "as": ""}),
            )
            .into(),
            &[],
            true,
        ),
        (
            "no scheme",
            site.kubeconfig_with(json!({"server": plain, "certificate-authority-data": null}), none()).into(),
            &[],
            true,
        ),
        ("no URL", site.kubeconfig_with(json!({"server": "https://no url"}), none()).into(), &[], false),
        (
            "empty variables",
            own(),
            &[("LOG_FORMAT", ""), ("LEADER_ELECT", ""), ("KUBE_API_QPS", ""), ("METRICS_BIND_ADDRESS", "")],
            true,
        ),
    ];
    for (case, kubeconfig, variables, works) in cases {
        let mut kubectl = Command::new(Program::KUBECTL.find().await.unwrap());
        kubectl.args(["get", "--raw=/api/v1/namespaces"]);
        let mut operator = Command::new(SUBJECT);
        operator.arg("check");
        let mut outcomes = Vec::new();
        for mut command in [kubectl, operator] {
            for name in ["HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY"] {
                command.env_remove(name).env_remove(name.to_lowercase());
            }
            command.env("KUBECONFIG", &kubeconfig).envs(variables.iter().copied());
            let (before, process) = (uses.load(Relaxed), site.spawn(command).unwrap());
            let (code, log) = (process.exited().await.code(), process.log());
            assert_eq!(code, Some((!works).into()), "{case}: {log}");
            outcomes.push((uses.load(Relaxed) > before, log));
        }
        assert_eq!(outcomes[0].0, outcomes[1].0, "{case}: whether the proxy is used");
        assert!(works || outcomes[1].1.contains(kubeconfig.to_str().unwrap()), "{case}: {}", outcomes[1].1);
    }
}

#[tokio::test]
async fn a_server_that_is_overloaded_or_failing_at_the_start_is_asked_again() {
    let (site, codes) = (Site::new().await, Arc::new(Mutex::new(vec![429, 503, 500])));
    let kubeconfig = front(&site, move |_| codes.lock().pop().map(|code| refusal(code, "not now"))).await;
    let _operator = site.spawn_subject(&kubeconfig, &[]);
    site.widget("a", "served").await;
    site.shows("a", "served").await;
}

#[tokio::test]
async fn all_clients_share_a_plugins_token_which_is_asked_for_again_after_a_401_and_after_a_failure() {
    let (site, valid) = (Site::new().await, Arc::new(Mutex::new("first")));
    let (token, calls, accepted) = (site.file("first"), site.file(""), valid.clone());
    let plugin = site.file(format!(
        "#!/bin/sh\necho >>{calls:?}\nprintf '{{\"status\": {{\"token\": \"%s\"}}}}' \"$(cat {token:?})\"\ntest $(wc -l <{calls:?}) -ne 2\n"
    ));
    std::fs::set_permissions(&plugin, PermissionsExt::from_mode(0o700)).unwrap();
    let kubeconfig = front(&site, move |request| {
        let is_valid = request
            .headers()
            .get("authorization")
            .is_some_and(|value| *value == format!("Bearer {}", accepted.lock()));
        (!is_valid).then(|| refusal(401, "Unauthorized"))
    });
    let mut kubeconfig: Value = std::fs::read_to_string(kubeconfig.await).unwrap().parse().unwrap();
    kubeconfig["users"][0]["user"] =
        json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "sh", "args": [plugin]}});
    let operator = site.spawn_subject(&site.file(kubeconfig.to_string()), &[]);
    let count_calls = || std::fs::read(&calls).unwrap().len();
    site.widget("a", "one").await;
    site.shows("a", "one").await;
    assert_eq!(count_calls(), 1);

    std::fs::write(&token, "second").unwrap();
    *valid.lock() = "second";
    site.widget("a", "two").await;
    site.shows("a", "two").await;
    assert_eq!((count_calls(), operator.status()), (3, None));
    assert!(
        operator.log().contains("exec plugin") && !operator.log().contains("second\""),
        "{}",
        operator.log()
    );
}
