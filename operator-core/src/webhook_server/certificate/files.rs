//! Serves a certificate from mounted files. The files are polled by path, so that a swapped symlink is followed.

use std::{convert::Infallible, path::PathBuf, time::Duration};

use super::{Pair, ServedCertificate};

const RELOAD_INTERVAL: Duration = Duration::from_secs(1);

pub(in crate::webhook_server) struct Files {
    folder: PathBuf,
    certificate: ServedCertificate,
}

impl Files {
    pub(in crate::webhook_server) fn load(
        folder: PathBuf,
        certificate: ServedCertificate,
    ) -> Result<Self, String> {
        let mut files = Self { folder, certificate };
        files.reload().map_err(|problem| format!("{problem}. Mend that, or change --webhook-cert-dir"))?;
        Ok(files)
    }

    pub(in crate::webhook_server) async fn keep_reloading(mut self) -> Infallible {
        loop {
            // Retry once, because the symlink can be swapped between the reads of the two files.
            let last_error = match self.reload().or_else(|_| self.reload()) {
                Err(problem) => Some(format!("{problem}. The last good pair is still served")),
                Ok(()) if self.certificate.has_expired() => Some(format!(
                    "the webhooks' certificate in {} has expired. Renew it",
                    self.folder.display()
                )),
                Ok(()) => None,
            };
            self.certificate.report(last_error, true);
            tokio::time::sleep(RELOAD_INTERVAL).await;
        }
    }

    fn reload(&mut self) -> Result<(), String> {
        let pair = Pair::read_from(&self.folder)?;
        self.certificate.serve(&pair).map_err(|problem| format!("in {}, {problem}", self.folder.display()))
    }
}
