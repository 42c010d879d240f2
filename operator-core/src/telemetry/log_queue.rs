//! A queue between the code that logs and standard error, so that a full or closed pipe loses lines but never blocks.
//!
//! tracing-appender has such a queue, but it does not count failed writes, and it prints to standard
//! output when a flush is late.

use std::{
    collections::VecDeque,
    io::{self, Write},
    sync::Once,
    time::Duration,
};

use parking_lot::{Condvar, Mutex};

use crate::env::threads::spawn_plain;

/// A new line is dropped if this many bytes are already queued.
const CAPACITY: usize = 4 << 20;

/// How long a process that is exiting waits for its last lines to be read.
pub(crate) const FLUSH_TIME: Duration = Duration::from_secs(1);

struct Queue {
    lines: VecDeque<Box<[u8]>>,
    /// The size of the queued lines, plus the line that is being written.
    bytes: usize,
    dropped: u64,
}

static QUEUE: Mutex<Queue> = Mutex::new(Queue { lines: VecDeque::new(), bytes: 0, dropped: 0 });
static HAS_LINES: Condvar = Condvar::new();
static IS_EMPTY: Condvar = Condvar::new();

/// A writer to standard error that never blocks and never fails, for a `tracing` subscriber of your own.
///
/// Each write is one line. Up to 4 MiB of lines are queued for a slow reader, and further lines are dropped and
/// counted. [`Operator::main`](crate::Operator::main) waits up to a second for the queue to empty before it returns,
/// and so does `flush`.
///
/// ```
/// tracing_subscriber::fmt().with_writer(operator_core::log_writer).init();
/// ```
pub fn log_writer() -> impl Write + Send {
    static STARTED: Once = Once::new();
    // If the thread cannot be started, every line is dropped and counted once the queue is full.
    STARTED.call_once(|| drop(spawn_plain("log", write_lines)));
    LogWriter
}

struct LogWriter;

impl Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut queue = QUEUE.lock();
        if queue.bytes >= CAPACITY {
            queue.dropped += 1;
        } else {
            queue.bytes += line.len();
            queue.lines.push_back(line.into());
            HAS_LINES.notify_one();
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        flush();
        Ok(())
    }
}

pub(crate) fn flush() {
    IS_EMPTY.wait_while_for(&mut QUEUE.lock(), |queue| queue.bytes > 0, FLUSH_TIME);
}

pub(crate) fn dropped_lines() -> u64 {
    QUEUE.lock().dropped
}

fn write_lines() {
    let mut reported = 0;
    loop {
        let mut queue = QUEUE.lock();
        HAS_LINES.wait_while(&mut queue, |queue| queue.lines.is_empty());
        let line = queue.lines.pop_front().unwrap_or_default();
        drop(queue);
        let is_written = io::stderr().write_all(&line).is_ok();

        let mut queue = QUEUE.lock();
        queue.bytes -= line.len();
        queue.dropped += u64::from(!is_written);
        let (is_empty, dropped) = (queue.lines.is_empty(), queue.dropped);
        drop(queue);
        if is_empty && is_written && dropped > reported {
            tracing::warn!("{} lines of the log were dropped, because nothing read them", dropped - reported);
            reported = dropped;
        }
        if is_empty {
            IS_EMPTY.notify_all();
        }
    }
}
