//! The log of the operators that one test runs in this process.

use std::{cell::RefCell, io::Write};

use operator_testing::until;

thread_local! {
    static TEXT: RefCell<String> = const { RefCell::new(String::new()) };
}

/// Each test's runtime has one thread, so that thread's log is the test's. The election's is not in it.
pub struct Log(());

struct ToThisThread;

impl Write for ToThisThread {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        let text = String::from_utf8_lossy(line);
        print!("{text}");
        TEXT.with_borrow_mut(|log| log.push_str(&text));
        Ok(line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

impl Log {
    pub(super) fn of_this_thread() -> Self {
        let logs = tracing_subscriber::fmt().with_env_filter("info,kube_client::client::builder=off");
        let _ = logs.with_target(false).with_ansi(false).with_writer(|| ToThisThread).try_init();
        TEXT.take();
        Self(())
    }

    pub fn lines_with(&self, text: &str) -> Vec<String> {
        TEXT.with_borrow(|log| log.lines().filter(|line| line.contains(text)).map(str::to_owned).collect())
    }

    pub async fn has(&self, text: &str) {
        until(&format!("the log has {text:?}"), async || !self.lines_with(text).is_empty()).await;
    }
}
