//! A private folder and a process group, which are both cleaned up when this process ends, even if it is killed.
//!
//! No destructor runs after SIGKILL, but the kernel does close pipes. A shell therefore leads the process group and
//! reads from a pipe that this process holds. When the pipe closes, the shell kills its group. A second shell reads
//! from a pipe that the first shell holds, and removes the folder when that pipe closes. Neither shell stores a process
//! id, which could be reused by an unrelated process.

use std::{
    fs::{DirBuilder, File},
    io::Write,
    net::{Ipv4Addr, TcpListener},
    os::unix::{
        fs::{DirBuilderExt, OpenOptionsExt},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicUsize, Ordering},
};

use crate::{
    error::{Context, Result},
    process::{Body, Process},
};

const KILL_GROUP: &str = "trap '' HUP INT TERM; read -r _; kill -s KILL 0";
/// The script tries three times, because a killed process can still finish a write into the folder.
const REMOVE_FOLDER: &str =
    r#"trap '' HUP INT TERM; read -r _; for _ in 1 2 3; do rm -rf -- "$1" && exit; sleep 1; done"#;

pub(crate) struct Sandbox {
    folder: PathBuf,
    leader: Child,
    janitor: Child,
    logs: AtomicUsize,
}

impl Sandbox {
    pub(crate) fn new() -> Result<Self> {
        let temporary = std::path::absolute(std::env::temp_dir()).cannot("find the temporary folder")?;
        let folder = temporary.join(format!("operator-testing-{}", random_hex::<8>()?));
        let mut leader =
            shell(KILL_GROUP).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().cannot("run /bin/sh")?;
        let pipe = leader.stdout.take().map_or_else(Stdio::null, Stdio::from);
        let janitor = shell(REMOVE_FOLDER).arg(&folder).stdin(pipe).spawn().cannot("run /bin/sh")?;
        let sandbox = Self { folder, leader, janitor, logs: AtomicUsize::new(0) };
        DirBuilder::new()
            .mode(0o700)
            .create(&sandbox.folder)
            .cannot(format_args!("create {}", sandbox.folder.display()))?;
        Ok(sandbox)
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    /// Writes a file that only this user can read.
    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result<PathBuf> {
        let (path, mut file) = self.create(name)?;
        file.write_all(content.as_ref()).cannot(format_args!("write {}", path.display()))?;
        Ok(path)
    }

    /// Starts `command` in the sandbox's process group, and sends its output to a log file in the sandbox's folder.
    pub(crate) fn spawn(&self, mut command: Command) -> Result<Process> {
        let name =
            Path::new(command.get_program()).file_name().unwrap_or_default().to_string_lossy().into_owned();
        command.stdin(Stdio::null());
        self.spawn_as(name, command, Some(self.new_log()?))
    }

    /// Starts `command` in the process group. If `log` is `None`, the output goes wherever `command` sends it.
    pub(crate) fn spawn_as(&self, name: String, mut command: Command, log: Option<File>) -> Result<Process> {
        if let Some(log) = &log {
            command
                .stdout(log.try_clone().cannot("open a log")?)
                .stderr(log.try_clone().cannot("open a log")?);
        }
        let child = command.process_group(self.leader.id().cast_signed()).spawn();
        let child = child.cannot(format_args!("run {}", command.get_program().display()))?;
        Ok(Process::new(name, Body::Child(child.into()), log))
    }

    /// Creates a log file that is open for both writing and reading.
    pub(crate) fn new_log(&self) -> Result<File> {
        Ok(self.create(&format!("{}.log", self.logs.fetch_add(1, Ordering::Relaxed)))?.1)
    }

    fn create(&self, name: &str) -> Result<(PathBuf, File)> {
        let path = self.folder.join(name);
        let file = File::options().read(true).write(true).create(true).truncate(true).mode(0o600).open(&path);
        Ok((path.clone(), file.cannot(format_args!("create {}", path.display()))?))
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        // `wait` first closes the group leader's standard input, which makes that shell kill the group.
        let _ = self.leader.wait();
        let _ = self.janitor.wait();
    }
}

/// Returns a shell command that runs in its own process group, so that neither Ctrl-C nor a test runner's kill reaches
/// it.
fn shell(script: &str) -> Command {
    let mut shell = Command::new("/bin/sh");
    let mut path = std::env::var_os("PATH").unwrap_or_default();
    path.push(":/usr/bin:/bin");
    shell.args(["-c", script, "sh"]).env("PATH", path).process_group(0);
    shell.stdout(Stdio::null()).stderr(Stdio::null());
    shell
}

pub(crate) fn random_hex<const BYTES: usize>() -> Result<String> {
    let mut bytes = [0; BYTES];
    getrandom::getrandom(&mut bytes).cannot("get random numbers")?;
    Ok(hex::encode(bytes))
}

/// Returns a loopback port that is free now, for a server that cannot be told to choose its own port.
///
/// The port is below the ephemeral range, which the kernel uses for outgoing connections and for port 0. The kernel
/// therefore does not give the port to another socket before the server binds it.
pub fn free_port() -> Result<u16> {
    let mut refusal = Ok(());
    for _ in 0..100 {
        let port = 10_000 + u16::from_str_radix(&random_hex::<2>()?, 16).unwrap_or_default() % 22_000;
        refusal = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).map(drop);
        if refusal.is_ok() {
            return Ok(port);
        }
    }
    refusal.map(|()| 0).cannot("find a free loopback port")
}
