//! The first signal asks for a shutdown. The second ends the process.

use std::io;

use tokio_util::sync::CancellationToken;

use crate::telemetry::log_queue;

/// Signals get a thread of their own, so that the second works even while hooks block every worker.
pub(super) fn listen() -> io::Result<CancellationToken> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut signals = runtime.block_on(async { Signals::new() })?;
    let first = CancellationToken::new();
    let shutdown = first.clone();
    std::thread::Builder::new().name("signals".into()).spawn(move || {
        runtime.block_on(signals.next());
        first.cancel();
        runtime.block_on(signals.next());
        // A subscriber of the user's own may block.
        let _ = std::thread::Builder::new().spawn(|| {
            tracing::warn!("a second signal came: exiting at once, and leaving the lock to expire");
            log_queue::flush();
            std::process::exit(1)
        });
        std::thread::sleep(log_queue::FLUSH_TIME);
        std::process::exit(1);
    })?;
    Ok(shutdown)
}

#[cfg(unix)]
struct Signals([tokio::signal::unix::Signal; 2]);

#[cfg(unix)]
impl Signals {
    fn new() -> io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

#[cfg(windows)]
struct Signals(tokio::signal::windows::CtrlC);

#[cfg(windows)]
impl Signals {
    fn new() -> io::Result<Self> {
        tokio::signal::windows::ctrl_c().map(Self)
    }

    async fn next(&mut self) {
        self.0.recv().await;
    }
}
