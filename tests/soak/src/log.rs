//! Closes or fills a replica's standard error. The soak writes the wanted state into a file, and the replica polls that
//! file and redirects its own standard error.

use std::{
    env, fs,
    io::{self, Write},
    os::fd::AsFd,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use rustix::stdio::dup2_stderr;

/// The environment variable that names the folder of the state files.
pub const FOLDER: &str = "SOAK_LOG_FOLDER";

pub const OPEN: &str = "open";
/// Standard error is a pipe whose reading end is closed.
pub const CLOSED: &str = "closed";
/// Standard error is a full pipe that nothing reads.
pub const FULL: &str = "full";

const POLLING: Duration = Duration::from_millis(50);

/// Asks the replica with this process id to put its log into `state`, and waits until the replica has done so.
pub async fn set(folder: &Path, process: u32, state: &str) -> io::Result<()> {
    let file = folder.join(process.to_string());
    fs::write(file.with_extension("new"), state)
        .and_then(|()| fs::rename(file.with_extension("new"), &file))?;
    operator_testing::until("the replica has changed its log", async || !file.exists()).await;
    Ok(())
}

/// Runs in a replica. Starts a thread that polls the replica's state file, and redirects standard error as the file
/// says.
pub fn obey() {
    let file = PathBuf::from(env::var_os(FOLDER).unwrap_or_default()).join(std::process::id().to_string());
    thread::spawn(move || follow(&file));
}

fn follow(file: &Path) -> io::Result<()> {
    let (usual, mut unread) = (io::stderr().as_fd().try_clone_to_owned()?, Vec::new());
    loop {
        thread::sleep(POLLING);
        let Ok(state) = fs::read_to_string(file) else { continue };
        let (reader, mut writer) = io::pipe()?;
        dup2_stderr(if state == OPEN { usual.as_fd() } else { writer.as_fd() })?;
        unread.clear();
        if state == FULL {
            unread.push(reader);
            thread::spawn(move || while writer.write_all(&[b'.'; 4096]).is_ok() {});
        }
        fs::remove_file(file)?;
    }
}
