//! Keeps a report of the operator's activity in a file, from which `cargo operator dev` learns
//! whether the samples have settled.

use std::{path::PathBuf, time::Duration};

use tokio_util::task::AbortOnDropHandle;

use crate::runtime::supervisor::Process;

const PERIOD: Duration = Duration::from_millis(50);

pub(super) fn keep(path: PathBuf, process: &Process, controllers: usize) -> AbortOnDropHandle<()> {
    let (activity, operator) = (process.activity.clone(), process.caches.operator.clone());
    AbortOnDropHandle::new(tokio::spawn(async move {
        let (draft, mut last) = (path.with_extension("draft"), None);
        loop {
            let report = Some(activity.report(&operator, controllers));
            if report != last {
                let json = serde_json::json!(report).to_string();
                if let Err(error) = std::fs::write(&draft, json).and_then(|()| std::fs::rename(&draft, &path))
                {
                    return tracing::warn!("cannot write {}: {error}", path.display());
                }
                last = report;
            }
            tokio::time::sleep(PERIOD).await;
        }
    }))
}
