//! The standard `process_*` metrics. Most come from `/proc`, and are omitted on a system without `/proc`.

use std::{fmt, fs};

use k8s_openapi::jiff::Timestamp;
use prometheus_client::{collector::Collector, encoding::DescriptorEncoder, metrics::MetricType};
use rustix::{
    process::{Resource, getrlimit},
    time::{ClockId, clock_gettime},
};

use super::metrics::encode_counter;

#[derive(Debug)]
pub(super) struct ProcessMetrics {
    pub(super) started: Timestamp,
}

impl Collector for ProcessMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
        let number = |name: &str| {
            status
                .lines()
                .find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse::<f64>().ok())
        };
        let most_files = getrlimit(Resource::Nofile).current.map(|most| most as f64);
        let open_files = fs::read_dir("/proc/self/fd").ok().map(|files| files.count() as f64);
        let started = self.started.as_duration().as_secs_f64();
        let gauges = [
            ("process_resident_memory_bytes", "Resident memory.", number("VmRSS:").map(|size| size * 1024.0)),
            ("process_virtual_memory_bytes", "Virtual memory.", number("VmSize:").map(|size| size * 1024.0)),
            ("process_threads", "Threads.", number("Threads:")),
            ("process_open_fds", "Open file descriptors.", open_files),
            ("process_max_fds", "The most file descriptors that may be open.", most_files),
            ("process_start_time_seconds", "When it started, since 1970.", Some(started)),
        ];
        for (name, help, value) in gauges {
            if let Some(value) = value {
                encoder.encode_descriptor(name, help, None, MetricType::Gauge)?.encode_gauge(&value)?;
            }
        }
        #[expect(
            clippy::disallowed_methods,
            reason = "this reads the CPU time, on which no behaviour depends"
        )]
        let used = clock_gettime(ClockId::ProcessCPUTime);
        let seconds = used.tv_sec as f64 + used.tv_nsec as f64 / 1e9;
        encode_counter(&mut encoder, "process_cpu_seconds", "User and system CPU time.", seconds)
    }
}
