//! The loop behind every wait on a cluster. A wait fails early if it can no longer succeed, and its error shows the
//! active faults and the operator's errors and log.

use std::{collections::BTreeSet, sync::atomic::Ordering::Relaxed, time::Duration};

use operator_core::inspection::link::Question;
use tokio::time::Instant;

use super::Cluster;
use crate::{
    error::{Error, Result},
    replica::Replica,
    wait::{LEAST_FOR_A_PROBE, extended, pause},
};

/// `Ok` holds the value that was waited for. `Err` describes the current state, and means that the wait goes on.
pub(crate) type Progress<T> = Result<T, String>;

/// An error shows the logs of at most this many replicas, and prefers the newest replicas.
const MOST_LOGS: usize = 3;

impl Cluster {
    /// Lists the operator's current problems: failing keys and init hooks, failing watches, missing kinds, and objects
    /// that do not decode.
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
        let (began, patience) = (Instant::now(), extended(self.rules.patience));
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

    /// Appends the active faults, the operator's last errors and the operator's log to an error.
    pub(crate) async fn with_evidence(&self, Error(mut message): Error) -> Error {
        let lists =
            [("Faults in force", self.traffic.faults.describe()), ("The last errors", self.problems().await)];
        for (title, lines) in lists.iter().filter(|(_, lines)| !lines.is_empty()) {
            message += &format!("\n\n{title}:\n- {}", lines.join("\n- "));
        }
        Error(message + &self.logs_to_show())
    }

    /// Returns the ends of the newest replicas' logs, and marks them as shown so that `drop` does not print them again.
    pub(crate) fn logs_to_show(&self) -> String {
        let replicas = Vec::from_iter(self.fleet.all().into_iter().filter(|replica| replica.has_log()));
        let newest = replicas.iter().skip(replicas.len().saturating_sub(MOST_LOGS));
        self.has_shown_logs.store(true, Relaxed);
        newest.map(|replica| format!("\n\n{}", replica.log_tail())).collect()
    }

    /// Fails if the API server has refused a request for lack of an RBAC right, even if the operator ignored the error.
    /// Each refusal is reported only once.
    #[doc(hidden)]
    pub fn check_rights(&self) -> Result {
        for member in self.members() {
            member
                .check_rights()
                .map_err(|Error(error)| Error(format!("in the member {}, {error}", member.name())))?;
        }
        let denials = BTreeSet::from_iter(std::mem::take(&mut *self.traffic.denials.lock()));
        if denials.is_empty() {
            return Ok(());
        }
        let remedy = match denials
            .iter()
            .all(|denial| denial.contains("attempting to grant RBAC permissions"))
        {
            true => "Add `escalate` to the `#[handle(...)]` of the field that writes these roles or bindings",
            false => {
                "Declare one that implies this right, such as a `Cache` of a child's owner, or a `Raw` with those verbs"
            }
        };
        Err(Error(format!(
            "the operator lacks a right that it used:\n- {}\nIts rights follow from its controllers' fields. {remedy}",
            Vec::from_iter(denials).join("\n- ")
        )))
    }

    pub(crate) fn check_health(&self) -> Result {
        self.check_rights()?;
        self.members().iter().try_for_each(|member| member.check_health())?;
        self.world().map_or(Ok(()), |world| world.model.check_modelled())?;
        self.traffic.faults.check_aims(|| self.fleet.reach().filter(|_| !self.rules.has_all_rights))?;
        let has_died = |replica: &Replica| replica.status().filter(|_| !replica.is_meant_to_end());
        match self.fleet.all().iter().find_map(|replica| Some((replica, has_died(replica)?))) {
            Some((replica, status)) => Err(Error(format!("{replica} has stopped ({status})"))),
            None => Ok(()),
        }
    }
}
