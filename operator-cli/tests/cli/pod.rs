//! Runs a new project's binary as the generated Deployment would, with no container engine. The test is the kubelet,
//! and bubblewrap makes the container.
//!
//! The Deployment's ports are not on loopback, so the test starts itself again in a network namespace of its own.

use std::{
    env, fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use k8s_openapi::{
    ByteString,
    api::{
        coordination::v1::{Lease, LeaseSpec},
        core::v1::{ConfigMap, Secret},
    },
};
use kube::Api;
use operator_testing::{Cluster, Process, eventually, manifests, programs::Program, until};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};

use crate::support::*;

const BWRAP: Program = Program::new("bwrap", "bubblewrap");
const NAME: &str = "pod-shop";
const NAMESPACE: &str = "pod-shop-system";
const ACCOUNT_FILES: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const POD: &str = "pod-shop-0";

/// Inside the network namespace, this variable names the project's folder.
const INSIDE: &str = "POD_TEST_PROJECT";

/// If this variable is set, the Dockerfile's build keeps its `--release`, which takes several minutes more.
const RELEASE: &str = "POD_TEST_RELEASE";

const BASE_IMAGE: &str = "distroless/cc-debian13:nonroot";
const BASE_PACKAGES: &str = "base-files ca-certificates gcc-14-base libc6 libgcc-s1 libgomp1 libssl3t64 libstdc++6 \
    libzstd1 media-types netbase tzdata zlib1g";

#[tokio::test]
async fn it_runs_as_its_deployment_and_its_dockerfile_say() {
    if let Some(project) = env::var_os(INSIDE) {
        return run_in_a_pod(project.as_ref()).await;
    }
    let project = Project::new(NAME, &["--kind", "Backup"]).await;
    succeeds(project.cli(&["add", "webhook", "--kind", "Backup"])).await;
    let mutation = "backup.spec.message = backup.spec.message.to_uppercase();\nlet labels";
    project.edit("src/controllers/backup_webhook.rs", "let labels", mutation);
    build_as_the_dockerfile_does(&project).await;
    unpack_the_base_image().await;
    // Nothing can be installed from inside.
    for program in [Program::ETCD, Program::KUBE_APISERVER, Program::KUBECTL] {
        program.find().await.unwrap();
    }

    let namespaces =
        "--unshare-user --uid 0 --gid 0 --cap-add ALL --unshare-net --die-with-parent --dev-bind / /";
    let mut inside = Command::new(BWRAP.find().await.unwrap());
    inside.args(namespaces.split(' ')).arg(env::current_exe().unwrap()).env(INSIDE, &project.folder);
    inside.args(["--exact", "pod::it_runs_as_its_deployment_and_its_dockerfile_say"]);
    assert_has(&succeeds(inside).await, &["1 passed"]);
}

fn instruction<'a>(dockerfile: &'a str, name: &str) -> &'a str {
    dockerfile.lines().filter_map(|line| line.strip_prefix(name)?.strip_prefix(' ')).next_back().unwrap()
}

/// Leaves the binary in the project's folder, as `manager`.
async fn build_as_the_dockerfile_does(project: &Project) {
    let dockerfile = project.read("Dockerfile").replace("\\\n", "");
    assert!(instruction(&dockerfile, "FROM").ends_with(BASE_IMAGE));
    let words =
        instruction(&dockerfile, "RUN").split_whitespace().filter(|word| !word.starts_with("--mount="));
    let mut steps = Vec::from_iter(words)
        .join(" ")
        .replace("target/", "\"$CARGO_TARGET_DIR\"/")
        .replace(" /manager", " manager");
    if env::var_os(RELEASE).is_some() {
        project.edit("Cargo.toml", "operator-shared-build", "# operator-shared-build");
    } else {
        steps = steps.replace(" --release", "").replace("/release/", "/debug/");
    }
    // A user's first build brings the lock file up to date.
    succeeds(command(env!("CARGO"), &project.folder, &["tree", "--depth=0"])).await;
    for ignored in project.read(".dockerignore").lines() {
        let _ = fs::remove_dir_all(project.folder.join(ignored));
    }
    succeeds(command("sh", &project.folder, &["-c", &steps])).await;
}

fn base_image() -> PathBuf {
    PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("cc-debian13")
}

/// Fetches the packages of Debian 13 from the mirror that this machine uses.
async fn unpack_the_base_image() {
    let (root, bundle) = (base_image(), base_image().join("etc/ssl/certs/ca-certificates.crt"));
    if bundle.exists() {
        return;
    }
    let fetch = format!(
        r#"
        mirror=$(apt-get update --print-uris | sed -n "s|^'\(.*/debian\)/dists/.*|\1|p" | head -n 1)
        echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" >trixie.list
        trixie() {{ apt -o Dir::Etc::SourceList="$PWD/trixie.list" -o Dir::Etc::SourceParts=- -o Dir::State::status=/dev/null "$@"; }}
        trixie update
        trixie download {BASE_PACKAGES}
        "#
    );
    let said = unpack_from_debian(&root, &fetch).await;
    let authorities = fs::read_dir(root.join("usr/share/ca-certificates/mozilla")).unwrap_or_else(|_| {
        panic!("cannot fetch the base image's packages. This test needs Debian's apt and keyring\n{said}")
    });
    // The mount points must exist, because the root is read-only. bubblewrap cannot follow Debian's link `/var/run`.
    let _ = fs::remove_file(root.join("var/run"));
    fs::create_dir_all(root.join(ACCOUNT_FILES.trim_start_matches('/'))).unwrap();
    fs::write(root.join("manager"), "").unwrap();
    fs::write(
        bundle,
        String::from_iter(authorities.map(|file| fs::read_to_string(file.unwrap().path()).unwrap())),
    )
    .unwrap();
}

struct Kubelet<'a> {
    cluster: &'a Cluster,
    project: &'a Path,
    pod: Value,
}

impl Kubelet<'_> {
    fn container(&self) -> &Value {
        &self.pod["spec"]["containers"][0]
    }

    fn port(&self, name: &Value) -> u64 {
        let mut ports = self.container()["ports"].as_array().unwrap().iter();
        ports.find(|port| port["name"] == *name).unwrap()["containerPort"].as_u64().unwrap()
    }

    /// Swaps in a new token, as a projected volume does. The token is valid for as long as the Secret `name` exists.
    async fn project_token(&self, name: &str) -> String {
        let secret =
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name, "namespace": NAMESPACE}});
        self.cluster.apply(&secret).await.unwrap();
        let binding = json!({"boundObjectRef": {"apiVersion": "v1", "kind": "Secret", "name": name}});
        let token = token_of(
            self.cluster,
            NAMESPACE,
            self.pod["spec"]["serviceAccountName"].as_str().unwrap(),
            binding,
        )
        .await;
        let kubeconfig: Value = fs::read_to_string(self.cluster.kubeconfig()).unwrap().parse().unwrap();
        let ByteString(authority) = serde_json::from_value(
            kubeconfig["clusters"][0]["cluster"]["certificate-authority-data"].clone(),
        )
        .unwrap();
        let volume = self.cluster.folder().join("serviceaccount");
        fs::create_dir_all(volume.join(name)).unwrap();
        for (file, content) in
            [("token", token.as_bytes()), ("ca.crt", &authority), ("namespace", NAMESPACE.as_bytes())]
        {
            fs::write(volume.join(name).join(file), content).unwrap();
            let _ = symlink(Path::new("..data").join(file), volume.join(file));
        }
        symlink(name, volume.join("..data_tmp")).unwrap();
        fs::rename(volume.join("..data_tmp"), volume.join("..data")).unwrap();
        token
    }

    /// Starts the image's entry point as process 1, with no capabilities and a read-only root.
    async fn start(&self) -> Process {
        let dockerfile = fs::read_to_string(self.project.join("Dockerfile")).unwrap();
        let (user, group) = instruction(&dockerfile, "USER").split_once(':').unwrap();
        let entry_point: Vec<String> = serde_json::from_str(instruction(&dockerfile, "ENTRYPOINT")).unwrap();
        let mut bwrap = Command::new(BWRAP.find().await.unwrap());
        bwrap.args("--unshare-user --unshare-pid --as-pid-1 --unshare-uts --cap-drop ALL --die-with-parent --clearenv".split(' '));
        bwrap
            .args(["--uid", user, "--gid", group, "--hostname", POD])
            .arg("--ro-bind")
            .arg(base_image())
            .arg("/");
        bwrap.args(["--proc", "/proc", "--dev", "/dev", "--chdir", "/"]);
        bwrap.arg("--ro-bind").arg(self.project.join("manager")).arg("/manager");
        bwrap.arg("--ro-bind").arg(self.cluster.folder().join("serviceaccount")).arg(ACCOUNT_FILES);

        let server = self.cluster.config().cluster_url;
        bwrap.args(["--setenv", "KUBERNETES_SERVICE_HOST", server.host().unwrap()]);
        bwrap.args(["--setenv", "KUBERNETES_SERVICE_PORT", server.port().unwrap().as_str()]);
        for variable in self.container()["env"].as_array().unwrap() {
            let field = variable["valueFrom"]["fieldRef"]["fieldPath"].as_str().unwrap().replace('.', "/");
            let value = self.pod.pointer(&format!("/{field}")).unwrap();
            bwrap.args(["--setenv", variable["name"].as_str().unwrap(), value.as_str().unwrap()]);
        }
        bwrap
            .args(entry_point)
            .args(self.container()["args"].as_array().unwrap().iter().filter_map(Value::as_str));
        self.cluster.spawn(bwrap).unwrap()
    }

    fn passes(&self, probe: &str) -> bool {
        let get = &self.container()[probe]["httpGet"];
        page(&format!("http://127.0.0.1:{}{}", self.port(&get["port"]), get["path"].as_str().unwrap()))
            .is_some()
    }

    /// Sends SIGTERM, and fails if the process outlasts what the `preStop` hook leaves of the grace period.
    async fn stop(&self, container: &Process) {
        let children = succeeds(command("pgrep", self.project, &["-P", &container.id().to_string()])).await;
        kill_process(Pid::from_raw(children.trim().parse().unwrap()).unwrap(), Signal::TERM).unwrap();
        let [grace, pre_stop] = [
            &self.pod["spec"]["terminationGracePeriodSeconds"],
            &self.container()["lifecycle"]["preStop"]["sleep"]["seconds"],
        ]
        .map(|seconds| Duration::from_secs(seconds.as_u64().unwrap()));
        let status = tokio::time::timeout(grace - pre_stop, container.exited())
            .await
            .expect("the kubelet would kill it");
        assert!(status.success(), "{}", container.log());
    }
}

/// Gives the webhooks' Service the type ExternalName, and forwards its port to the pod's. The API server still checks
/// the certificate against the Service's name.
async fn route_the_service(kubelet: &Kubelet<'_>, mut service: Value) {
    let (port, target) = (
        service["spec"]["ports"][0]["port"].clone(),
        kubelet.port(&service["spec"]["ports"][0]["targetPort"]),
    );
    let listener = TcpListener::bind(format!("127.0.0.1:{port}")).await.unwrap();
    tokio::spawn(async move {
        while let Ok((mut caller, _)) = listener.accept().await {
            if let Ok(mut pod) = TcpStream::connect(format!("127.0.0.1:{target}")).await {
                tokio::spawn(async move { tokio::io::copy_bidirectional(&mut caller, &mut pod).await });
            }
        }
    });
    service["spec"] = json!({"type": "ExternalName", "externalName": "localhost", "ports": [{"port": port}]});
    kubelet.cluster.apply(&service).await.unwrap();
}

async fn run_in_a_pod(project: &Path) {
    let yaml =
        succeeds(command(project.join("manager"), project, &["manifests", "--image=example.com/pod-shop:1"]))
            .await;
    let mut objects = manifests::parse(&yaml, NAME).unwrap();
    let position_of = |kind: &str| {
        objects.iter().position(|it| it["kind"] == kind && it["metadata"]["name"] == NAME).unwrap()
    };
    let (template, service) =
        (objects[position_of("Deployment")]["spec"]["template"].clone(), position_of("Service"));
    let service = objects.remove(service);
    let cluster = Cluster::builder().dedicated().start().await.unwrap();
    cluster.apply_all(&objects).await.unwrap();

    let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": template["metadata"], "spec": template["spec"]});
    (pod["metadata"]["name"], pod["metadata"]["namespace"]) = (json!(POD), json!(NAMESPACE));
    assert!(pod["spec"]["volumes"].is_null() && pod["spec"]["automountServiceAccountToken"].is_null());
    let pod = cluster.apply(&pod).await.unwrap();
    let kubelet = Kubelet { cluster: &cluster, project, pod };
    route_the_service(&kubelet, service).await;
    let first_token = kubelet.project_token("first").await;
    let container = kubelet.start().await;
    for probe in ["livenessProbe", "readinessProbe"] {
        until(&format!("its {probe} passes"), async || {
            assert!(container.status().is_none(), "{}", container.log());
            kubelet.passes(probe)
        })
        .await;
    }
    let leases = Api::<Lease>::namespaced(cluster.client(), NAMESPACE);
    let lock = async || leases.get_opt(NAME).await.unwrap().and_then(|lease| lease.spec).unwrap_or_default();
    let is_held =
        |lock: &LeaseSpec| lock.holder_identity.as_ref().is_some_and(|holder| holder.starts_with(POD));
    until("the pod leads", async || is_held(&lock().await)).await;
    let metrics = format!("127.0.0.1:{}", kubelet.port(&json!("metrics")));
    assert_eq!(secure_metrics(&metrics, Some(&first_token)).await, Err(403));

    let is_served = async |name: &str| {
        let backup = json!({"apiVersion": "shop.example.com/v1", "kind": "Backup", "metadata": {"name": name}, "spec": {"message": "hi"}});
        eventually("the webhooks answer", async || cluster.apply(&backup).await.ok()).await;
        let page = cluster.wait_for(&format!("{name}-backup"), |_: &ConfigMap| true).await.unwrap();
        assert_eq!(page.data.unwrap()["message"], "HI");
    };
    is_served("before").await;

    kubelet.project_token("second").await;
    Api::<Secret>::namespaced(cluster.client(), NAMESPACE)
        .delete("first", &Default::default())
        .await
        .unwrap();
    let mut revoked = cluster.config();
    revoked.auth_info.token = Some(first_token.into());
    let revoked = kube::Client::try_from(revoked).unwrap();
    until("the first token is refused", async || revoked.list_core_api_versions().await.is_err()).await;
    is_served("after").await;
    let renewed = lock().await.renew_time;
    until("the pod renews its lock", async || {
        Some(lock().await).is_some_and(|lock| is_held(&lock) && lock.renew_time != renewed)
    })
    .await;

    kubelet.stop(&container).await;
    assert!(!is_held(&lock().await), "the lock was not released");
}
