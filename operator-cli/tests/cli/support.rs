//! Helpers that run the CLI, cargo and kubectl, and that create projects to run them in.

use std::{
    collections::BTreeMap,
    fs,
    io::Write,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use cargo_metadata::Message;
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::Api;
use operator_testing::{Cluster, programs::Program};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const HELM: Program = Program::new("helm", "kubernetes-helm");

pub fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// Returns a command whose cargo builds reuse the workspace's target folder. `KUBECONFIG` names a file that is not a
/// kubeconfig, so any run that reads the user's kubeconfig fails.
pub fn command(program: impl AsRef<std::ffi::OsStr>, folder: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(program);
    command.args(arguments).current_dir(folder).env("KUBECONFIG", checkout().join("Cargo.toml"));
    command.env("CARGO_TARGET_DIR", Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap());
    operator_testing::hide_own_package(&mut command);
    command
}

pub fn cli(folder: &Path, arguments: &[&str]) -> Command {
    command(env!("CARGO_BIN_EXE_cargo-operator"), folder, &[&["operator"], arguments].concat())
}

/// The result of running a program: `printed` is its standard output, and `said` is its standard error.
pub struct Outcome {
    pub is_success: bool,
    pub printed: String,
    pub said: String,
}

/// Runs `command` on a blocking thread. The test's own thread must stay free, because the cluster's proxy runs there.
pub async fn run(mut command: Command, input: &str) -> Outcome {
    let input = input.to_owned();
    let finish = move || {
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
        child.wait_with_output().unwrap()
    };
    let output = tokio::task::spawn_blocking(finish).await.unwrap();
    let [printed, said] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Outcome { is_success: output.status.success(), printed, said }
}

/// Runs `command`, asserts that it succeeds, and returns its standard output.
pub async fn succeeds(command: Command) -> String {
    let title = format!("{:?}", Vec::from_iter(command.get_args()));
    let Outcome { is_success, printed, said } = run(command, "").await;
    assert!(is_success, "{title} failed:\n{printed}\n{said}");
    printed
}

pub async fn fails(command: Command, parts: &[&str]) {
    let title = format!("{:?}", Vec::from_iter(command.get_args()));
    let Outcome { is_success, printed, said } = run(command, "").await;
    assert!(!is_success, "{title} did not fail:\n{printed}\n{said}");
    assert_has(&(printed + &said), parts);
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    let squeezed = Vec::from_iter(text.split(' ').filter(|word| !word.is_empty())).join(" ");
    for part in parts {
        assert!(squeezed.contains(part), "{part:?} is not in:\n{text}");
    }
}

pub async fn tool(program: Program, cluster: &Cluster, arguments: &[&str]) -> Command {
    let mut command = command(program.find().await.unwrap(), cluster.folder(), arguments);
    command.env("KUBECONFIG", cluster.kubeconfig()).env("HOME", cluster.folder());
    command
}

/// Applies `yaml` with kubectl. A warning, such as for a Pod that breaks the `restricted` policy, fails the test.
pub async fn apply(cluster: &Cluster, yaml: &str, flags: &[&str]) {
    let arguments = [
        "apply",
        "--server-side",
        "--force-conflicts",
        "--validate=strict",
        "--warnings-as-errors",
        "-f",
        "-",
    ];
    let outcome = run(tool(Program::KUBECTL, cluster, &[&arguments, flags].concat()).await, yaml).await;
    assert!(outcome.is_success, "{}", outcome.said);
}

/// Fetches a page from loopback, and returns its body if the status code means success.
pub fn page(url: &str) -> Option<String> {
    let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
    agent.get(url).call().ok()?.body_mut().read_to_string().ok()
}

/// Fetches secure metrics from loopback. The error is the status code.
pub async fn secure_metrics(address: &str, token: Option<&str>) -> Result<String, u16> {
    let mut config = kube::Config::new(format!("https://{address}").parse().unwrap());
    (config.accept_invalid_certs, config.auth_info.token) = (true, token.map(Into::into));
    let request = http::Request::get("/metrics").body(Vec::new().into()).unwrap();
    let reply = kube::Client::try_from(config).unwrap().send(request).await.unwrap();
    let (code, body) = (reply.status().as_u16(), reply.into_body().collect_bytes().await.unwrap());
    if code == 200 { Ok(String::from_utf8(body.into()).unwrap()) } else { Err(code) }
}

/// Asks for a ServiceAccount's token, with this `spec` in the TokenRequest.
pub async fn token_of(cluster: &Cluster, namespace: &str, account: &str, spec: Value) -> String {
    let (accounts, request) =
        (Api::<ServiceAccount>::namespaced(cluster.client(), namespace), json!({"spec": spec}));
    let reply: Value =
        accounts.create_subresource("token", account, &Default::default(), &request).await.unwrap();
    reply["status"]["token"].as_str().unwrap().into()
}

/// Unpacks Debian packages into `folder`, which needs no root. `fetch` is a shell script that downloads them with
/// `apt`. Returns what the programs have said.
pub async fn unpack_from_debian(folder: &Path, fetch: &str) -> String {
    fs::create_dir_all(folder.join("lists/partial")).unwrap();
    let script = format!(
        r#"
        set -e
        apt() {{ apt-get -q -o Dir::State::Lists="$PWD/lists" -o Dir::Cache="$PWD" -o APT::Sandbox::User="$(id -un)" "$@"; }}
        {fetch}
        for package in ./*.deb; do dpkg-deb --extract "$package" .; done
        rm -rf lists ./*.deb ./*.bin ./*.list
        "#
    );
    run(command("sh", folder, &["-c", &script]), "").await.said
}

/// Builds the binary of the package `name` in `folder` or its workspace. Panics on any compiler warning.
///
/// An example is built with only the features that it asks for: `password` with `webhooks`, and the others with none.
pub async fn build(folder: &Path, name: &str) -> PathBuf {
    let messages =
        succeeds(command(env!("CARGO"), folder, &["build", "--package", name, "--message-format=json"]))
            .await;
    let mut binary = None;
    for message in Message::parse_stream(messages.as_bytes()) {
        match message.unwrap() {
            Message::CompilerMessage(warning) => panic!("{warning}"),
            Message::CompilerArtifact(artifact) => binary = artifact.executable.or(binary),
            _ => {}
        }
    }
    binary.unwrap().into()
}

/// A project created by `new`, outside the checkout. Each test must use a different project name, because the projects
/// share a target folder.
pub struct Project {
    pub folder: PathBuf,
    _parent: TempDir,
}

impl Project {
    /// Creates a project whose dependencies have the same cargo features as the workspace's, so that they are not built
    /// again. `tests/install.rs` covers a project that has only its own features.
    pub async fn new(name: &str, flags: &[&str]) -> Self {
        Self::with_no_group(name, &[&["--group", "shop.example.com"], flags].concat()).await
    }

    pub async fn with_no_group(name: &str, flags: &[&str]) -> Self {
        let (parent, path) = (tempfile::tempdir().unwrap(), checkout().to_str().unwrap());
        succeeds(cli(parent.path(), &[&["new", name, "--path", path], flags].concat())).await;
        let project = Self::made_in(parent, name);
        let shared = format!(
            "[dependencies]\noperator-shared-build.path = {:?}\n",
            checkout().join("tests/shared-build")
        );
        project.edit("Cargo.toml", "[dependencies]\n", &shared);
        project
    }

    /// Wraps an existing project, and copies in the workspace's `Cargo.lock` so that the project uses the dependency
    /// versions that are already built.
    pub fn made_in(parent: TempDir, name: &str) -> Self {
        let folder = parent.path().join(name);
        fs::copy(checkout().join("Cargo.lock"), folder.join("Cargo.lock")).unwrap();
        Self { folder, _parent: parent }
    }

    pub fn cli(&self, arguments: &[&str]) -> Command {
        cli(&self.folder, arguments)
    }

    /// Runs rustfmt, clippy and the tests, as the project's CI would. Returns the names of the tests that passed.
    pub async fn check(&self) -> Vec<String> {
        let cargo =
            async |arguments: &[&str]| succeeds(command(env!("CARGO"), &self.folder, arguments)).await;
        cargo(&["fmt", "--check"]).await;
        cargo(&["clippy", "--all-targets", "--", "-D", "warnings"]).await;
        let results = cargo(&["test"]).await;
        results
            .lines()
            .filter_map(|line| Some(line.strip_prefix("test ")?.strip_suffix(" ... ok")?.to_owned()))
            .collect()
    }

    pub fn read(&self, file: &str) -> String {
        fs::read_to_string(self.folder.join(file)).unwrap()
    }

    pub fn write(&self, file: &str, text: &str) {
        fs::create_dir_all(self.folder.join(file).parent().unwrap()).unwrap();
        fs::write(self.folder.join(file), text).unwrap();
    }

    #[track_caller]
    pub fn edit(&self, file: &str, old: &str, new: &str) {
        assert!(self.read(file).contains(old), "{file} has no {old:?}");
        self.write(file, &self.read(file).replacen(old, new, 1));
    }

    pub fn files(&self) -> BTreeMap<PathBuf, Vec<u8>> {
        let entries = walkdir::WalkDir::new(&self.folder).into_iter().map(Result::unwrap);
        entries.map(|entry| (entry.path().to_owned(), fs::read(entry.path()).unwrap_or_default())).collect()
    }
}
