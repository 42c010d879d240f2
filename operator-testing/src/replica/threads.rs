//! Runs an operator inside the test's process, on its own async runtimes as in its binary. Shutting those runtimes down
//! simulates a crash.

use std::{
    fs::File,
    os::unix::{net::UnixStream, process::ExitStatusExt},
    process::ExitStatus,
    sync::Arc,
    time::Duration,
};

use operator_core::{
    Operator,
    inspection::{self, link::Answerer},
};
use tokio::runtime::Builder;

use crate::{
    error::{Context, Result},
    logs,
    process::{Body, FAILURE, KILLED, Process, SUCCESS, Threads},
};

/// How long shutdown waits for a hook that is blocking its thread. After that, the thread is abandoned.
const LAST_BREATH: Duration = Duration::from_secs(5);

pub(super) fn start(
    name: String,
    operator: Operator,
    config: kube::Config,
    link: UnixStream,
    log: File,
) -> Result<Process> {
    let (threads, logs) =
        (Arc::<Threads>::default(), logs::to(Arc::new(log.try_clone().cannot("open a log")?)));
    let controls = threads.clone();
    let life = move || {
        let _logging = tracing::dispatcher::set_default(&logs);
        let status = live(operator, config, link, &controls, logs).unwrap_or_else(|error| {
            tracing::error!("{error}");
            FAILURE
        });
        let _ = controls.status.set(ExitStatus::from_raw(status));
    };
    std::thread::Builder::new().name(name.clone()).spawn(life).cannot("start a thread")?;
    Ok(Process::new(name, Body::Threads(threads), Some(log)))
}

fn live(
    mut operator: Operator,
    config: kube::Config,
    link: UnixStream,
    Threads { terminate, kill, .. }: &Threads,
    logs: tracing::Dispatch,
) -> Result<i32, Box<dyn std::error::Error>> {
    let main = Builder::new_current_thread().enable_all().build()?;
    let log_here_too = move || std::mem::forget(tracing::dispatcher::set_default(&logs));
    let hooks = Builder::new_multi_thread()
        .worker_threads(1)
        .thread_name("hooks")
        .on_thread_start(log_here_too)
        .enable_all()
        .build()?;
    let ended = main.block_on(async {
        link.set_nonblocking(true)?;
        tokio::spawn(Answerer::new(&mut operator).serve(tokio::net::UnixStream::from_std(link)?));
        let run = inspection::run(operator, hooks.handle().clone(), config, terminate.cancelled());
        Ok(kill.run_until_cancelled(run).await.transpose()?.map_or(KILLED, |()| SUCCESS))
    });
    hooks.shutdown_timeout(LAST_BREATH);
    main.shutdown_background();
    ended
}
