//! What every wait on a cluster does: it fails early if it can, and then shows the evidence.

use std::{
    collections::BTreeSet,
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use operator_core::inspection::link::Question;

use super::Cluster;
use crate::{
    error::{Error, Result},
    replica::Replica,
    wait::{LEAST_FOR_A_PROBE, pause},
};

/// What was waited for, or else how things stand.
pub(crate) type Progress<T> = Result<T, String>;

/// The logs of at most this many replicas are shown, the newest ones.
const MOST_LOGS: usize = 3;

impl Cluster {
    /// What stands in the operator's way now: failing keys and inits, failing watches, missing kinds, and
    /// objects that do not decode.
    pub async fn problems(&self) -> Vec<String> {
        let mut problems = BTreeSet::new();
        for replica in self.replicas().iter().filter(|replica| !replica.is_frozen()) {
            let status =
                tokio::time::timeout(Duration::from_secs(5), replica.ask(Question::Status(Vec::new()))).await;
            problems.extend(status.ok().flatten().into_iter().flat_map(|status| status.problems));
        }
        problems.into_iter().collect()
    }

    pub(crate) async fn wait<T>(
        &self,
        goal: &str,
        mut probe: impl AsyncFnMut() -> Result<Progress<T>>,
    ) -> Result<T> {
        let (began, patience) = (Instant::now(), self.rules.patience);
        let failure = loop {
            let asked = Instant::now();
            let progress = tokio::time::timeout(patience.max(LEAST_FOR_A_PROBE), probe()).await;
            let progress =
                progress.unwrap_or_else(|_| Ok(Err("the operator or the API server does not answer".into())));
            match self.check_health().and(progress) {
                Ok(Ok(found)) => return Ok(found),
                Ok(Err(state)) if began.elapsed() > patience => {
                    break Error(format!("gave up after {patience:?} of waiting until {goal}: {state}"));
                }
                Ok(Err(_)) => tokio::time::sleep(pause(began, asked)).await,
                Err(error) => break error,
            }
        };
        Err(self.with_evidence(failure).await)
    }

    /// Adds the faults in force, the operator's last errors and its log.
    pub(crate) async fn with_evidence(&self, Error(mut message): Error) -> Error {
        let lists =
            [("Faults in force", self.traffic.faults.describe()), ("The last errors", self.problems().await)];
        for (title, lines) in lists.iter().filter(|(_, lines)| !lines.is_empty()) {
            message += &format!("\n\n{title}:\n- {}", lines.join("\n- "));
        }
        Error(message + &self.logs_to_show())
    }

    /// They are shown once.
    pub(crate) fn logs_to_show(&self) -> String {
        let replicas = Vec::from_iter(self.fleet.all().into_iter().filter(|replica| replica.has_log()));
        let newest = replicas.iter().skip(replicas.len().saturating_sub(MOST_LOGS));
        self.has_shown_logs.store(true, Relaxed);
        newest.map(|replica| format!("\n\n{}", replica.log_tail())).collect()
    }

    /// Fails once for each right that was missing, whatever the operator made of the refusal.
    #[doc(hidden)]
    pub fn check_rights(&self) -> Result {
        let denials = BTreeSet::from_iter(std::mem::take(&mut *self.traffic.denials.lock()));
        if denials.is_empty() {
            return Ok(());
        }
        Err(Error(format!(
            "the operator lacks a right that it used:\n- {}\nIts rights follow from its controllers' fields. Declare one that \
             implies this right, such as a `Cache` of a child's owner, or a `Raw` with those verbs",
            Vec::from_iter(denials).join("\n- ")
        )))
    }

    fn check_health(&self) -> Result {
        self.check_rights()?;
        self.traffic.faults.check_aims(|| self.fleet.reach().filter(|_| !self.rules.has_all_rights))?;
        let has_died = |replica: &Replica| replica.status().filter(|_| !replica.is_meant_to_end());
        match self.fleet.all().iter().find_map(|replica| Some((replica, has_died(replica)?))) {
            Some((replica, status)) => Err(Error(format!("{replica} has stopped ({status})"))),
            None => Ok(()),
        }
    }
}
