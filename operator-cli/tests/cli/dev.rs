//! `dev`, on the examples of this workspace and on a project that is being edited.

use std::{
    fs::File,
    path::Path,
    process::{Child, Command},
};

use k8s_openapi::api::{core::v1::ConfigMap, rbac::v1::ClusterRole};
use kube::{Api, Client, Config, config::Kubeconfig};
use operator_testing::{Cluster, eventually, until};
use serde_json::json;

use crate::support::*;

fn dev(arguments: &[&str]) -> Command {
    cli(checkout(), &[&["dev", "--once"], arguments].concat())
}

fn folder_with(name: &str, content: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(name), content).unwrap();
    folder
}

#[tokio::test]
async fn once_shows_what_the_operator_made_of_its_samples() {
    let shown = succeeds(dev(&["--package", "router"])).await;
    assert_has(
        &shown,
        &["True Accepted", "False InvalidBackend", "edge-nginx", "server_name shop.example.com;"],
    );
    assert!(!shown.contains("extension-apiserver-authentication"), "{shown}");
}

#[tokio::test]
async fn once_starts_a_member_and_settles_in_it_too() {
    let outcome = run(dev(&["--package", "fleet", "--member", "east"]), "").await;
    assert!(outcome.is_success, "{}", outcome.said);
    assert_has(&outcome.said, &["the member east", "apply ConfigMap default/motd in the cluster east"]);
    assert_has(&outcome.printed, &["READY", "True"]);
}

#[tokio::test]
async fn once_fails_with_the_reason_if_the_samples_do_not_settle() {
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
    let command = dev(&["--package", "router", "--samples", samples.path().to_str().unwrap()]);
    fails(command, &["not settled:\n- routing waits for routes.router.example.com"]).await;
}

#[tokio::test]
async fn a_mistake_is_named_with_its_remedy() {
    let config =
        "{apiVersion: router.example.com/v1, kind: RouterConfig, metadata: {name: edge}, spec: {lisen: 80}}";
    let folders = [
        folder_with("route.yaml", "kind: Route\nspec: {}\nkind: Route\n"),
        folder_with("typo.yaml", &format!("---\n# a typo\n{config}")),
        folder_with("twins.yaml", &format!("{config}\n---\n{config}")),
    ];
    let [unparsable, refused, twins] = folders.each_ref().map(|folder| folder.path().to_str().unwrap());
    let cases: [(&[&str], &[&str]); 6] = [
        (&[], &["Pass --package with one of", "router"]),
        (&["--package", "rooter"], &["no package \"rooter\"", "router"]),
        (&["--package", "router", "--samples", unparsable], &["route.yaml", "line 3"]),
        (&["--package", "router", "--samples", refused], &["typo.yaml, line 3", "lisen"]),
        (
            &["--package", "router", "--samples", twins],
            &["twins.yaml, line 1 and", "line 3 are the same object"],
        ),
        (&["--package", "router", "--", "--no-such-flag"], &["--no-such-flag", "does not start"]),
    ];
    for (arguments, expected) in cases {
        fails(dev(arguments), expected).await;
    }
}

#[tokio::test]
async fn a_named_cluster_gets_the_crds_and_samples_and_keeps_them() {
    let cluster = Cluster::builder().local().start().await.unwrap();
    cluster
        .apply(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "mine"}}))
        .await
        .unwrap();
    let mut config: serde_json::Value =
        serde_json::from_slice(&std::fs::read(cluster.kubeconfig()).unwrap()).unwrap();
    let mut context = config["contexts"][0].clone();
    (context["name"], context["context"]["namespace"]) = (json!("second"), json!("mine"));
    config["contexts"].as_array_mut().unwrap().push(context);
    let file = cluster.folder().join("named");
    std::fs::write(&file, config.to_string()).unwrap();

    let on =
        |context| dev(&["--package", "router", "--kubeconfig", file.to_str().unwrap(), "--context", context]);
    fails(on("third"), &["no context \"third\". Choose one of: test, second"]).await;
    assert_has(&succeeds(on("second")).await, &["mine shop", "True Accepted"]);
    assert!(cluster.has::<ConfigMap>("mine/edge-nginx").await.unwrap());
    let roles = cluster.list::<ClusterRole>().await.unwrap();
    assert!(!json!(roles).to_string().contains("router.example.com"));
}

/// A running `dev` command, whose output goes to a file.
struct Running(Child, tempfile::NamedTempFile);

impl Running {
    fn start(mut command: Command) -> Self {
        let log = tempfile::NamedTempFile::new().unwrap();
        let file = File::options().append(true).open(log.path()).unwrap();
        Self(command.stdout(file.try_clone().unwrap()).stderr(file).spawn().unwrap(), log)
    }

    fn log(&self) -> String {
        std::fs::read_to_string(self.1.path()).unwrap()
    }

    /// Waits until the output contains `text`. The wait has no time limit while cargo is building, because the build
    /// can be blocked by the builds of other tests.
    async fn says(&mut self, text: &str) {
        let is_building = |log: String| {
            log.lines()
                .last()
                .is_none_or(|line| line.starts_with("    Blocking") || line.starts_with("   Compiling"))
        };
        loop {
            let spoken = self.log();
            assert!(self.0.try_wait().unwrap().is_none(), "it has ended:\n{spoken}");
            if spoken.contains(text) {
                return;
            } else if is_building(spoken.clone()) {
                tokio::time::sleep(std::time::Duration::from_millis(100)).await;
            } else {
                until(&format!("it goes on to say {text:?} after:\n{spoken}"), async || self.log() != spoken)
                    .await;
            }
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[tokio::test]
async fn it_follows_edits_on_one_cluster_outlives_mistakes_and_ctrl_c_cleans_up() {
    const CONTROLLER: &str = "src/controllers/backup.rs";
    let project = Project::new("edited-shop", &["--kind", "Backup"]).await;
    let mut dev = Running::start(project.cli(&["dev"]));
    dev.says("export KUBECONFIG=").await;
    let kubeconfig = dev
        .log()
        .split_once("export KUBECONFIG=")
        .unwrap()
        .1
        .lines()
        .next()
        .unwrap()
        .trim_matches('\'')
        .to_owned();
    let config = Kubeconfig::read_from(&kubeconfig).unwrap();
    let mut config = Config::from_custom_kubeconfig(config, &Default::default()).await.unwrap();
    config.proxy_url = None;
    let client = Client::try_from(config).unwrap();
    let pages = Api::<ConfigMap>::default_namespaced(client.clone());
    pages.delete("first-backup", &Default::default()).await.unwrap();
    dev.says("settled (writes so far: 3)").await;
    assert_eq!(dev.log().matches("message of first-backup: Hello").count(), 1, "a table that is unchanged");
    let status_page = dev.log().split_once("the status page: ").unwrap().1.lines().next().unwrap().to_owned();
    let uid = pages.get("first-backup").await.unwrap().metadata.uid;

    project.edit(CONTROLLER, "spec.message.clone()", "spec.mesage.clone()");
    dev.says("does not build").await;
    project.edit("samples/backup.yaml", "Hello", "Bye");
    dev.says("message of first-backup: Bye").await;

    project.edit(
        CONTROLLER,
        "spec.mesage.clone()",
        "spec.colour.clone().ok_or(Error::fatal(\"no colour\"))?",
    );
    project.edit(
        "src/api/backup.rs",
        "pub message: String,",
        "pub message: String,\n    pub colour: Option<String>,",
    );
    dev.says("the operator stopped").await;
    project.edit("samples/backup.yaml", "message: Bye", "message: Bye\n  colour: teal");
    dev.says("message of first-backup: teal").await;
    assert_eq!(pages.get("first-backup").await.unwrap().metadata.uid, uid);
    assert_has(
        &page(&format!("{status_page}status.json")).unwrap(),
        &["apply ConfigMap default/first-backup"],
    );

    rustix::process::kill_process(rustix::process::Pid::from_child(&dev.0), rustix::process::Signal::INT)
        .unwrap();
    assert!(eventually("it exits", async || dev.0.try_wait().unwrap()).await.success(), "{}", dev.log());
    assert!(!Path::new(&kubeconfig).parent().unwrap().exists());
    assert!(client.apiserver_version().await.is_err());
}

#[tokio::test]
async fn on_the_users_cluster_it_removes_the_webhooks_that_it_has_registered() {
    let cluster = Cluster::builder().local().start().await.unwrap();
    let address = format!("127.0.0.1:{}", operator_testing::free_port().unwrap());
    let flags = [format!("--webhook-url=https://{address}"), format!("--webhook-bind-address={address}")];
    let kubeconfig = cluster.kubeconfig().to_str().unwrap();
    let arguments =
        ["dev", "--once", "--package=password", "--kubeconfig", kubeconfig, "--", &flags[0], &flags[1]];
    succeeds(cli(checkout(), &arguments)).await;
    let password = json!({"apiVersion": "password.example.com/v1", "kind": "Password", "metadata": {"name": "later"}, "spec": {}});
    eventually("a Password can be written", async || cluster.apply(&password).await.ok()).await;
}
