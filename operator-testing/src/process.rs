//! A program that runs beside a control plane.

use std::{
    fs::File,
    os::unix::fs::FileExt,
    process::{Child, ExitStatus},
};

use parking_lot::Mutex;
use rustix::process::{Pid, kill_process};

use crate::wait::eventually;

/// What can be done to a [`Process`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Signal {
    /// SIGTERM.
    Terminate,
    /// SIGINT, as from Ctrl-C.
    Interrupt,
    /// SIGKILL.
    Kill,
    /// SIGSTOP.
    Freeze,
    /// SIGCONT.
    Thaw,
}

/// A running program. It is killed when this is dropped, and shows the end of its log if that is
/// because a test failed.
#[derive(Debug)]
pub struct Process {
    name: String,
    child: Mutex<Child>,
    log: Option<File>,
    pub(crate) shows_log_on_panic: bool,
}

impl Process {
    pub(crate) fn new(name: String, child: Child, log: Option<File>) -> Self {
        Self { name, child: Mutex::new(child), log, shows_log_on_panic: true }
    }

    /// The process id.
    pub fn id(&self) -> u32 {
        self.child.lock().id()
    }

    /// Sends `signal`, unless the process has ended.
    pub fn signal(&self, signal: Signal) {
        let signal = match signal {
            Signal::Terminate => rustix::process::Signal::TERM,
            Signal::Interrupt => rustix::process::Signal::INT,
            Signal::Kill => rustix::process::Signal::KILL,
            Signal::Freeze => rustix::process::Signal::STOP,
            Signal::Thaw => rustix::process::Signal::CONT,
        };
        // Until it is reaped, which the lock prevents, the id cannot be reused.
        let mut child = self.child.lock();
        if matches!(child.try_wait(), Ok(None)) {
            let _ = kill_process(Pid::from_child(&child), signal);
        }
    }

    /// How the process ended, or `None` while it runs.
    pub fn status(&self) -> Option<ExitStatus> {
        self.child.lock().try_wait().ok().flatten()
    }

    /// Waits for the process to end. It panics as [`eventually`] does.
    pub async fn exited(&self) -> ExitStatus {
        eventually(&format!("{} exits", self.name), async || self.status()).await
    }

    /// All that it has written to standard output and standard error.
    pub fn log(&self) -> String {
        let Some(log) = &self.log else { return String::new() };
        let mut bytes = vec![0; log.metadata().map_or(0, |metadata| metadata.len() as usize)];
        let _ = log.read_exact_at(&mut bytes, 0);
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// Waits until the log holds `text`.
    ///
    /// # Panics
    ///
    /// If the process ends without writing it, or as [`eventually`] does.
    pub async fn logged(&self, text: &str) {
        eventually(&format!("{} logs {text:?}", self.name), async || {
            let status = self.status();
            let is_logged = self.log().contains(text);
            assert!(
                is_logged || status.is_none(),
                "{} ended ({status:?}) without logging {text:?}",
                self.name
            );
            is_logged.then_some(())
        })
        .await;
    }

    pub(crate) fn log_tail(&self) -> String {
        let log = self.log();
        let lines: Vec<_> = log.lines().collect();
        let tail = lines.get(lines.len().saturating_sub(40)..).unwrap_or_default();
        format!("the log of {} (process {}) ends with:\n{}", self.name, self.id(), tail.join("\n"))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let child = self.child.get_mut();
        let _ = child.kill();
        let _ = child.wait();
        if std::thread::panicking() && self.shows_log_on_panic {
            eprintln!("{}", self.log_tail());
        }
    }
}
