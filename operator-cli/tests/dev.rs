//! `cargo operator dev`, on the examples of this workspace.

use std::{
    fs::File,
    path::Path,
    process::{Child, Command, Output},
};

use kube::{Client, Config, config::Kubeconfig};
use operator_testing::eventually;

/// The user's kubeconfig is one that would fail any run that read it.
fn dev(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_cargo-operator"));
    command.args(["operator", "dev"]).args(arguments);
    command.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/..")).env("KUBECONFIG", "Cargo.toml");
    command
}

fn finished(mut command: Command) -> (bool, String, String) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let squeezed = String::from_utf8(stdout)
        .unwrap()
        .split(' ')
        .filter(|word| !word.is_empty())
        .collect::<Vec<_>>()
        .join(" ");
    (status.success(), squeezed, String::from_utf8(stderr).unwrap())
}

fn folder_with(name: &str, content: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(name), content).unwrap();
    folder
}

#[test]
fn once_shows_what_the_operator_made_of_its_samples() {
    let (succeeded, shown, log) = finished(dev(&["--package", "router", "--once"]));
    assert!(succeeded, "{log}");
    for expected in ["True Accepted", "False InvalidBackend", "edge-nginx", "server_name shop.example.com;"] {
        assert!(shown.contains(expected), "{expected:?} is not in:\n{shown}");
    }
    assert!(!shown.contains("extension-apiserver-authentication"), "{shown}");
}

#[test]
fn once_fails_with_the_reason_if_the_samples_do_not_settle() {
    let samples = folder_with(
        "unserved.yaml",
        r#"
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: routes.router.example.com}
spec:
  group: router.example.com
  names: {kind: Route, plural: routes}
  scope: Namespaced
  versions: [{name: v2, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}},
             {name: v1, served: false, storage: false, schema: {openAPIV3Schema: {type: object}}}]
"#,
    );
    let mut command = dev(&["--package", "router", "--once", "--samples"]);
    command.arg(samples.path());
    let (succeeded, _, log) = finished(command);
    assert!(
        !succeeded && log.contains("not settled:\n- routing waits for routes.router.example.com"),
        "{log}"
    );
}

#[test]
fn a_mistake_is_named_with_its_remedy() {
    let unparsable = folder_with("route.yaml", "kind: Route\nspec: {}\nkind: Route\n");
    let refused = folder_with(
        "typo.yaml",
        "{apiVersion: router.example.com/v1, kind: RouterConfig, metadata: {name: edge}, spec: {lisen: 80}}",
    );
    let [unparsable, refused] = [&unparsable, &refused].map(|folder| folder.path().to_str().unwrap());
    let cases: [(&[&str], &[&str]); 5] = [
        (&[], &["Pass --package with one of", "router"]),
        (&["--package", "rooter"], &["no package \"rooter\"", "router"]),
        (&["--package", "router", "--samples", unparsable], &["route.yaml", "line 3"]),
        (&["--package", "router", "--samples", refused], &["typo.yaml", "lisen"]),
        (&["--package", "router", "--", "--no-such-flag"], &["--no-such-flag", "does not start"]),
    ];
    for (arguments, expected) in cases {
        let (succeeded, _, log) = finished(dev(&[&["--once"], arguments].concat()));
        assert!(!succeeded && expected.iter().all(|text| log.contains(text)), "{arguments:?} gave:\n{log}");
    }
}

struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[tokio::test]
async fn it_says_how_to_reach_the_cluster_and_ctrl_c_cleans_up() {
    // Waits for the build, which no deadline of a test would fit.
    finished(dev(&["--package", "ipam", "--once", "--", "--help"]));
    let folder = tempfile::tempdir().unwrap();
    let log_file = folder.path().join("log");
    let file = File::create(&log_file).unwrap();
    let mut command = dev(&["--package", "ipam"]);
    let mut running = Running(command.stdout(file.try_clone().unwrap()).stderr(file).spawn().unwrap());
    let log = || std::fs::read_to_string(&log_file).unwrap();
    let kubeconfig = eventually("it prints the kubeconfig", async || {
        Some(log().split_once("export KUBECONFIG='")?.1.split_once('\'')?.0.to_owned())
    })
    .await;
    assert!(log().contains("192.0.2.2") && log().contains("PoolFull"), "{}", log());

    let config = Kubeconfig::read_from(&kubeconfig).unwrap();
    let mut config = Config::from_custom_kubeconfig(config, &Default::default()).await.unwrap();
    config.proxy_url = None;
    let client = Client::try_from(config).unwrap();
    let delete = http::Request::delete("/apis/ipam.example.com/v1/namespaces/default/claims/laptop");
    client.request_text(delete.body(Vec::new()).unwrap()).await.unwrap();
    eventually("it shows the cluster again", async || {
        (log().matches("dev: settled").count() == 2).then_some(())
    })
    .await;

    rustix::process::kill_process(rustix::process::Pid::from_child(&running.0), rustix::process::Signal::INT)
        .unwrap();
    assert!(eventually("it exits", async || running.0.try_wait().unwrap()).await.success(), "{}", log());
    assert!(!Path::new(&kubeconfig).parent().unwrap().exists());
    assert!(client.apiserver_version().await.is_err());
}
