//! The first SIGTERM or SIGINT asks for a shutdown. The second ends the process at once.

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::{
    env::{Env, threads::spawn_plain},
    telemetry::log_queue,
};

/// Returns a token that the first signal cancels. Signals have a thread of their own, so that they work even while
/// hooks block every other thread.
pub(super) fn listen(env: &Env) -> Result<CancellationToken, String> {
    let shutdown = CancellationToken::new();
    let first = shutdown.clone();
    let thread = env.spawn_thread("signals", "waits for signals", || {
        let listen = |kind| signal(kind).map_err(|error| format!("cannot listen for signals: {error}"));
        let (mut terminate, mut interrupt) =
            (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);
        Ok(async move {
            for _ in 0..2 {
                tokio::select! { biased; _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
                first.cancel();
            }
            // The last line is logged on yet another thread, because a user's own subscriber may block.
            let _ = spawn_plain("exit", || {
                tracing::warn!("a second signal came: exiting at once, and leaving the lock to expire");
                log_queue::flush();
                std::process::exit(1)
            });
            std::thread::sleep(log_queue::FLUSH_TIME);
            std::process::exit(1)
        })
    });
    thread?.detach();
    Ok(shutdown)
}
