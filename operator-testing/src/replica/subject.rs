//! The operator under test, in each of the forms that a test can give it.

use std::{
    ffi::OsString,
    fmt,
    path::PathBuf,
    process::{Command, Stdio},
    sync::Arc,
};

use operator_core::{
    Operator,
    inspection::{self, Description, PROTOCOL, Release},
};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::Value;

use crate::error::{Context, Error, Result};

/// An operator to test. It is made from one of these:
///
/// - a function that returns an [`Operator`], which then runs in the test's process;
/// - an `Operator`, which can be started only once, and so cannot fail over or be used in a sweep;
/// - a [`Binary`].
#[derive(Clone)]
pub struct Subject(pub(super) Form);

#[derive(Clone)]
pub(super) enum Form {
    InProcess(Arc<Maker>),
    Binary(Binary),
}

pub(super) struct Maker {
    make: Option<Box<dyn Fn() -> Operator + Send + Sync>>,
    /// The `Operator` that `describe` has already made. The next replica runs it.
    next: Mutex<Option<Operator>>,
}

impl<F: Fn() -> Operator + Send + Sync + 'static> From<F> for Subject {
    fn from(make: F) -> Self {
        Self(Form::InProcess(Arc::new(Maker { make: Some(Box::new(make)), next: Mutex::default() })))
    }
}

impl From<Operator> for Subject {
    fn from(operator: Operator) -> Self {
        Self(Form::InProcess(Arc::new(Maker { make: None, next: Mutex::new(Some(operator)) })))
    }
}

impl From<Binary> for Subject {
    fn from(binary: Binary) -> Self {
        Self(Form::Binary(binary))
    }
}

impl Maker {
    pub(super) fn take(&self) -> Result<Operator> {
        let next = self.next.lock().take().or_else(|| Some(self.make.as_ref()?()));
        next.ok_or_else(|| {
            Error(
                "an `Operator` runs only once. Pass a function that makes one, as in `|| Operator::new(..)`"
                    .into(),
            )
        })
    }
}

impl Subject {
    /// Makes an operator for a simulation, which starts it many times and in this process.
    pub(crate) fn make_in_memory(&self) -> Result<Operator> {
        match &self.0 {
            Form::InProcess(maker) if maker.make.is_some() => maker.take(),
            _ => Err(Error(
                "a simulation starts the operator many times, inside the test's process. Pass a function that makes \
                 the `Operator`, as in `|| Operator::new(..)`"
                    .into(),
            )),
        }
    }

    /// Returns the operator's description. `namespace` is the default namespace that the replica's kubeconfig will
    /// have.
    pub(crate) async fn describe(&self, namespace: &str) -> Result<Description> {
        match &self.0 {
            Form::InProcess(maker) => {
                let operator = maker.take()?;
                let description = inspection::describe(&operator, namespace).cannot("run the operator");
                *maker.next.lock() = Some(operator);
                description
            }
            Form::Binary(binary) => binary.describe(namespace).await,
        }
    }
}

impl fmt::Debug for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Form::InProcess(_) => f.write_str("Subject"),
            Form::Binary(binary) => binary.fmt(f),
        }
    }
}

/// An operator's program, whose `main` calls [`Operator::main`].
///
/// ```
/// use operator_testing::Binary;
///
/// // In a file of `tests/`, the path is `env!("CARGO_BIN_EXE_ipam")`.
/// let ipam = Binary::new("target/debug/ipam").args(["--log-level", "debug"]);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Binary {
    path: PathBuf,
    arguments: Vec<OsString>,
    variables: Vec<(OsString, OsString)>,
    pub(super) inherits_output: bool,
}

/// The variables that a developer's shell may have set for another cluster, and that a child must not inherit.
const FOREIGN_VARIABLES: [&str; 3] = ["KUBECONFIG", "KUBE_CONTEXT", "POD_NAMESPACE"];

impl Binary {
    /// The program at `path`.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), arguments: Vec::new(), variables: Vec::new(), inherits_output: false }
    }

    /// Adds command-line arguments for the program.
    pub fn args(mut self, arguments: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.arguments.extend(arguments.into_iter().map(Into::into));
        self
    }

    /// Sets an environment variable for the program. If you set `KUBECONFIG`, the operator's requests bypass the proxy,
    /// so they are not counted and get no faults.
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    /// For `cargo operator dev`: lets the program write to this process's output, instead of capturing its log.
    #[doc(hidden)]
    pub fn inherit_output(self) -> Self {
        Self { inherits_output: true, ..self }
    }

    /// Builds the command. `flags` come before the user's arguments, so that a flag of the user's cannot take one of
    /// them as its value.
    pub(super) fn command(&self, flags: impl IntoIterator<Item = String>) -> Command {
        let mut command = Command::new(&self.path);
        command.args(flags).args(&self.arguments).envs(self.variables.iter().cloned());
        command
    }

    async fn describe(&self, namespace: &str) -> Result<Description> {
        let mut command = self.command([format!("--describe-for-tests={namespace}")]);
        aim(&mut command, None);
        let mut command = tokio::process::Command::from(command);
        let (path, output) = (self.path.display(), command.stdin(Stdio::null()).kill_on_drop(true).output());
        let output = tokio::time::timeout(crate::wait::PATIENCE, output).await;
        let output =
            output.cannot(format_args!("get an answer from {path}"))?.cannot(format_args!("run {path}"))?;
        let [printed, said] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        if !output.status.success() {
            return Err(Error(format!("{path} does not start ({}): {}", output.status, said.trim())));
        }
        // The description is the last line, because the operator's `main` may print something of its own first.
        let description: Value =
            serde_json::from_str(printed.lines().last().unwrap_or_default()).unwrap_or_default();
        if let Ok(Release { protocol, version }) = Release::deserialize(&description["release"])
            && protocol != PROTOCOL
        {
            return Err(Error(format!(
                "{path} is built on operator-core {version}, and this tool on {}. Install the release of \
                 operator-cli, or depend on that of operator-testing, that matches the operator's",
                env!("CARGO_PKG_VERSION")
            )));
        }
        serde_json::from_value(description).map_err(|_| {
            Error(format!("{path} did not run as an operator. Its `main` must call `Operator::main`. It printed:\n{printed}"))
        })
    }
}

/// Sets `KUBECONFIG` to `kubeconfig`, and removes the other `FOREIGN_VARIABLES`. A variable that `command` sets
/// explicitly is left unchanged.
pub(crate) fn aim(command: &mut Command, kubeconfig: Option<&std::path::Path>) {
    for name in FOREIGN_VARIABLES {
        if !command.get_envs().any(|(set, _)| set == name) {
            match kubeconfig.filter(|_| name == "KUBECONFIG") {
                Some(kubeconfig) => command.env(name, kubeconfig),
                None => command.env_remove(name),
            };
        }
    }
}
