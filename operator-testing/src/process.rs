//! A program that runs alongside a cluster: a child process, an operator on threads of the test's process, or a
//! simulated replica.

use std::{
    fs::File,
    os::unix::fs::FileExt,
    process::{Child, ExitStatus},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
};

use parking_lot::Mutex;
use rustix::process::{Pid, kill_process};
use tokio_util::sync::CancellationToken;

use crate::{simulation::node::Node, wait::eventually};

/// A signal that can be sent to a [`Process`].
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

/// A running program. Dropping this value kills the program. If the test is panicking, the drop also prints the end of
/// the program's log.
#[derive(Debug)]
pub struct Process {
    name: String,
    body: Body,
    log: Option<File>,
    is_frozen: AtomicBool,
    is_meant_to_end: AtomicBool,
    pub(crate) shows_log_on_panic: bool,
}

#[derive(Debug)]
pub(crate) enum Body {
    Child(Mutex<Child>),
    Threads(Arc<Threads>),
    Simulated(Arc<Node>),
}

/// No method can panic halfway through a change to a simulated replica.
impl std::panic::UnwindSafe for Process {}

/// Raw Unix wait statuses for exit code 0, exit code 1, and death by SIGKILL.
pub(crate) const SUCCESS: i32 = 0;
pub(crate) const FAILURE: i32 = 1 << 8;
pub(crate) const KILLED: i32 = 9;

/// Stands in for signals and the exit status, for an operator that runs on threads instead of in a child process.
#[derive(Debug, Default)]
pub(crate) struct Threads {
    pub(crate) terminate: CancellationToken,
    pub(crate) kill: CancellationToken,
    pub(crate) status: OnceLock<ExitStatus>,
}

impl Process {
    pub(crate) fn new(name: String, body: Body, log: Option<File>) -> Self {
        let (is_frozen, is_meant_to_end) = Default::default();
        Self { name, body, log, is_frozen, is_meant_to_end, shows_log_on_panic: true }
    }

    /// The process id. For an operator that runs inside the test's process, this is the id of the test's process.
    pub fn id(&self) -> u32 {
        match &self.body {
            Body::Child(child) => child.lock().id(),
            Body::Threads(_) | Body::Simulated(_) => std::process::id(),
        }
    }

    /// Sends `signal`, unless the process has ended.
    ///
    /// # Panics
    ///
    /// Panics if `signal` is `Freeze` or `Thaw` and the operator runs inside the test's process on a real cluster.
    #[track_caller]
    pub fn signal(&self, signal: Signal) {
        use rustix::process::Signal as Unix;
        match signal {
            Signal::Freeze | Signal::Thaw => self.is_frozen.store(signal == Signal::Freeze, Ordering::SeqCst),
            _ => self.is_meant_to_end.store(true, Ordering::SeqCst),
        }
        match (&self.body, signal) {
            (Body::Simulated(node), _) => node.signal(signal),
            (Body::Threads(threads), Signal::Terminate | Signal::Interrupt) => threads.terminate.cancel(),
            (Body::Threads(threads), Signal::Kill) => threads.kill.cancel(),
            (Body::Threads(_), _) => {
                panic!("{} runs in this process, and cannot freeze. Run it as a `Binary`", self.name)
            }
            (Body::Child(child), _) => {
                let signal = match signal {
                    Signal::Terminate => Unix::TERM,
                    Signal::Interrupt => Unix::INT,
                    Signal::Kill => Unix::KILL,
                    Signal::Freeze => Unix::STOP,
                    Signal::Thaw => Unix::CONT,
                };
                // The process id cannot be reused until the child is reaped, and holding the mutex prevents reaping.
                let mut child = child.lock();
                if matches!(child.try_wait(), Ok(None)) {
                    let _ = kill_process(Pid::from_child(&child), signal);
                }
            }
        }
    }

    /// How the process ended, or `None` while it runs.
    pub fn status(&self) -> Option<ExitStatus> {
        match &self.body {
            Body::Child(child) => child.lock().try_wait().ok().flatten(),
            Body::Threads(threads) => threads.status.get().copied(),
            Body::Simulated(node) => node.status(),
        }
    }

    /// Waits for the process to end. Panics after two minutes, as [`eventually`] does.
    pub async fn exited(&self) -> ExitStatus {
        self.is_meant_to_end.store(true, Ordering::SeqCst);
        eventually(&format!("{} exits", self.name), async || self.status()).await
    }

    /// Returns everything that the program has written to standard output and standard error.
    pub fn log(&self) -> String {
        if let Some(node) = self.node() {
            return node.log();
        }
        let Some(log) = &self.log else { return String::new() };
        let mut bytes = vec![0; log.metadata().map_or(0, |metadata| metadata.len() as usize)];
        let _ = log.read_exact_at(&mut bytes, 0);
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// Waits until the log holds `text`.
    ///
    /// # Panics
    ///
    /// Panics if the process ends without logging `text`, or after two minutes as [`eventually`] does.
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

    pub(crate) fn node(&self) -> Option<&Arc<Node>> {
        if let Body::Simulated(node) = &self.body { Some(node) } else { None }
    }

    pub(crate) fn is_frozen(&self) -> bool {
        self.is_frozen.load(Ordering::SeqCst) || self.node().is_some_and(|node| node.is_frozen())
    }

    /// Whether the test has signalled the process to end, or has waited for it to end.
    pub(crate) fn is_meant_to_end(&self) -> bool {
        self.is_meant_to_end.load(Ordering::SeqCst) || self.node().is_some_and(|node| node.is_meant_to_end())
    }

    pub(crate) fn log_tail(&self) -> String {
        let log = self.log();
        let lines: Vec<_> = log.lines().collect();
        let tail = lines.get(lines.len().saturating_sub(40)..).unwrap_or_default();
        format!("The log of {} ends with:\n{}", self.name, tail.join("\n"))
    }

    pub(crate) fn has_log(&self) -> bool {
        self.log.is_some() || self.node().is_some()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal(Signal::Kill);
        if let Body::Child(child) = &mut self.body {
            let _ = child.get_mut().wait();
        }
        if std::thread::panicking() && self.shows_log_on_panic {
            eprintln!("{}", self.log_tail());
        }
    }
}
