//! One measured process: the lines that it prints, and its CPU time and memory as the kernel reports them.

use std::{
    cell::RefCell,
    collections::HashMap,
    fs,
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use operator_bench::work::{self, Orders};
use operator_testing::{Cluster, Process, free_port};
use tokio::time::sleep;

use crate::report::Column;

const GLANCE: Duration = Duration::from_millis(20);
const PATIENCE: Duration = Duration::from_mins(30);

/// Returns the path of a program that was built into the same folder as the benchmark.
pub fn program(name: &str) -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name(name))
}

pub struct Subject {
    pub process: Process,
    /// When the process was started, in Unix time.
    pub started: Duration,
    metrics: String,
    status: Option<String>,
    /// The last CPU time that was read for each thread, in nanoseconds. It keeps the time of threads that have ended.
    threads: RefCell<HashMap<PathBuf, u64>>,
}

impl Subject {
    pub fn rival(cluster: &Cluster, column: Column, orders: &Orders, kubeconfig: &Path) -> Result<Self> {
        Self::start(cluster, command_for(column, orders, kubeconfig)?, None)
    }

    pub fn with_status_page(cluster: &Cluster, orders: &Orders) -> Result<Self> {
        Self::start(
            cluster,
            command_for(Column::Framework, orders, cluster.kubeconfig())?,
            Some(free_address()?),
        )
    }

    /// Starts the counterpart of an example on kube-rs.
    pub fn example_on_kube(cluster: &Cluster, name: &str, orders: &Orders) -> Result<Self> {
        let mut command = Command::new(program("examples-on-kube")?);
        command.arg(name).env(work::ORDERS, serde_json::to_string(orders)?);
        Self::start(cluster, command, None)
    }

    pub fn example(cluster: &Cluster, name: &str, flags: &[&str]) -> Result<Self> {
        let mut command = Command::new(program(name)?);
        command.args(flags);
        Self::start(cluster, command, None)
    }

    /// Starts the process. Programs that use the framework serve their probes and metrics while they are measured.
    fn start(cluster: &Cluster, mut command: Command, status: Option<String>) -> Result<Self> {
        let metrics = free_address()?;
        command
            .env("METRICS_BIND_ADDRESS", &metrics)
            .envs(status.iter().map(|address| ("STATUS_BIND_ADDRESS", address)));
        command.env("HEALTH_PROBE_BIND_ADDRESS", "127.0.0.1:0").env_remove("RUST_LOG");
        Ok(Self {
            started: work::now(),
            process: cluster.spawn(command)?,
            metrics,
            status,
            threads: RefCell::default(),
        })
    }

    pub async fn until<T>(&self, what: &str, mut probe: impl FnMut() -> Option<T>) -> Result<T> {
        loop {
            let asked = Instant::now();
            if let Some(found) = probe() {
                return Ok(found);
            }
            self.check_in_time(what)?;
            sleep(GLANCE.max(asked.elapsed() * 10)).await;
        }
    }

    /// Fails if the process has exited, or has run for too long without coming to `what`.
    pub fn check_in_time(&self, what: &str) -> Result<()> {
        let is_in_time = self.process.status().is_none() && work::now() < self.started + PATIENCE;
        ensure!(is_in_time, "it never came to {what}:\n{}", self.process.log());
        Ok(())
    }

    /// Waits until the process has printed `what`, and returns the time that it printed on that line.
    pub async fn said(&self, what: &str) -> Result<Duration> {
        let time_in = |line: &str| line.strip_prefix(what)?.strip_prefix(" at ")?.parse().ok();
        self.until(what, || self.process.log().lines().find_map(time_in)).await.map(Duration::from_micros)
    }

    /// Waits until the process uses less than 1 ms of CPU in 200 ms.
    pub async fn rest(&self) -> Result<()> {
        self.idle_since(Duration::from_millis(200)).await.map(drop)
    }

    /// Waits until the process uses less than 1 ms of CPU in `period`. Returns the Unix time at which that period began.
    pub async fn idle_since(&self, period: Duration) -> Result<Duration> {
        let (mut since, mut cpu_then) = (work::now(), self.cpu()?);
        while work::now() < since + period {
            sleep(GLANCE).await;
            self.check_in_time("rest")?;
            let cpu = self.cpu()?;
            if cpu.saturating_sub(cpu_then) >= Duration::from_millis(1) {
                (since, cpu_then) = (work::now(), cpu);
            }
        }
        Ok(since)
    }

    /// The CPU time of all the process's threads. This reads `schedstat`, because `stat` counts only hundredths of a
    /// second.
    pub fn cpu(&self) -> Result<Duration> {
        let time_of = |thread: &Path| {
            fs::read_to_string(thread.join("schedstat")).ok()?.split(' ').next()?.parse().ok()
        };
        let running = fs::read_dir(self.file("task"))?.flatten().map(|thread| thread.path());
        let mut threads = self.threads.borrow_mut();
        threads.extend(running.filter_map(|thread| time_of(&thread).map(|time: u64| (thread, time))));
        ensure!(!threads.is_empty(), "the kernel has no /proc/PID/task/TID/schedstat");
        Ok(Duration::from_nanos(threads.values().sum()))
    }

    /// The current RSS, in MiB.
    pub fn rss(&self) -> Result<f64> {
        self.memory("VmRSS:")
    }

    /// The peak RSS in MiB, since the process started or since [`forget_peak`](Self::forget_peak).
    pub fn peak(&self) -> Result<f64> {
        self.memory("VmHWM:")
    }

    pub fn forget_peak(&self) -> Result<()> {
        Ok(fs::write(self.file("clear_refs"), "5")?)
    }

    pub fn metrics(&self) -> Result<String> {
        self.page("/metrics").context("the process serves no metrics")
    }

    /// Fetches `/metrics`, or a path of the status page.
    pub fn page(&self, path: &str) -> Option<String> {
        let address = if path == "/metrics" { &self.metrics } else { self.status.as_ref()? };
        let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
        agent.get(format!("http://{address}{path}")).call().ok()?.body_mut().read_to_string().ok()
    }

    fn memory(&self, name: &str) -> Result<f64> {
        let status = fs::read_to_string(self.file("status"))?;
        let kibibytes = status
            .lines()
            .find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse::<f64>().ok());
        Ok(kibibytes.with_context(|| format!("the process has no {name}"))? / 1024.0)
    }

    fn file(&self, name: &str) -> String {
        format!("/proc/{}/{name}", self.process.id())
    }
}

fn command_for(column: Column, orders: &Orders, kubeconfig: &Path) -> Result<Command> {
    let mut command =
        Command::new(program(if column == Column::Framework { "on-framework" } else { "on-kube" })?);
    let orders = Orders { is_variant: orders.is_variant || column == Column::Tuned, ..orders.clone() };
    command.env(work::ORDERS, serde_json::to_string(&orders)?).env("KUBECONFIG", kubeconfig);
    Ok(command)
}

fn free_address() -> Result<String> {
    Ok(format!("127.0.0.1:{}", free_port()?))
}

/// Adds up the values of the metric lines that contain every one of `parts`.
pub fn sum(metrics: &str, parts: &[&str]) -> usize {
    let lines =
        metrics.lines().filter(|line| !line.starts_with('#') && parts.iter().all(|part| line.contains(part)));
    lines.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).sum::<f64>() as usize
}
