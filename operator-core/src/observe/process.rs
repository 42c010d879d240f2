//! The usual `process_*` metrics. Most come from `/proc`, and are left out where there is none.

use std::{fmt, fs, time::SystemTime};

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, NoLabelSet},
    metrics::MetricType,
};

#[derive(Debug)]
pub(super) struct Process {
    pub(super) started: SystemTime,
}

impl Collector for Process {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
        let number = |name: &str| {
            status
                .lines()
                .find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse::<f64>().ok())
        };
        let (cpu_seconds, most_files) = from_the_kernel();
        let gauges = [
            ("process_resident_memory_bytes", "Resident memory.", number("VmRSS:").map(|size| size * 1024.0)),
            ("process_virtual_memory_bytes", "Virtual memory.", number("VmSize:").map(|size| size * 1024.0)),
            ("process_threads", "Threads.", number("Threads:")),
            (
                "process_open_fds",
                "Open file descriptors.",
                fs::read_dir("/proc/self/fd").ok().map(|files| files.count() as f64),
            ),
            ("process_max_fds", "The most file descriptors that may be open.", most_files),
            (
                "process_start_time_seconds",
                "When it started, since 1970.",
                self.started.duration_since(SystemTime::UNIX_EPOCH).ok().map(|time| time.as_secs_f64()),
            ),
        ];
        for (name, help, value) in gauges {
            if let Some(value) = value {
                encoder.encode_descriptor(name, help, None, MetricType::Gauge)?.encode_gauge(&value)?;
            }
        }
        let Some(seconds) = cpu_seconds else { return Ok(()) };
        let mut counter = encoder.encode_descriptor(
            "process_cpu_seconds",
            "User and system CPU time.",
            None,
            MetricType::Counter,
        )?;
        counter.encode_counter::<NoLabelSet, _, f64>(&seconds, None)
    }
}

#[cfg(unix)]
fn from_the_kernel() -> (Option<f64>, Option<f64>) {
    use rustix::{process, time};
    let used = time::clock_gettime(time::ClockId::ProcessCPUTime);
    let most_files = process::getrlimit(process::Resource::Nofile).current;
    (Some(used.tv_sec as f64 + used.tv_nsec as f64 / 1e9), most_files.map(|most| most as f64))
}

#[cfg(not(unix))]
fn from_the_kernel() -> (Option<f64>, Option<f64>) {
    (None, None)
}
