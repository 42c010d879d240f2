//! The test's end of the socket over which it asks a replica for its status.

use std::os::unix::net::UnixStream;

use operator_core::inspection::{Status, link::Question};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    sync::{mpsc, oneshot},
};

use crate::error::{Context, Result};

/// A separate task owns the socket and reads every answer. If a caller stops waiting, its answer therefore cannot be
/// mistaken for the answer to the next question.
pub(super) struct Link(mpsc::UnboundedSender<(Question, oneshot::Sender<Status>)>);

impl Link {
    /// Returns the link, and the replica's end of the socket.
    pub(super) fn new() -> Result<(Self, UnixStream)> {
        let (ours, theirs) = UnixStream::pair().cannot("make a socket")?;
        let ours = ours.set_nonblocking(true).and_then(|()| tokio::net::UnixStream::from_std(ours));
        let mut lines = BufReader::new(ours.cannot("make a socket")?).lines();
        let (sender, mut questions) = mpsc::unbounded_channel::<(Question, oneshot::Sender<Status>)>();
        tokio::spawn(async move {
            while let Some((question, asker)) = questions.recv().await {
                lines
                    .get_mut()
                    .write_all(format!("{}\n", serde_json::json!(question)).as_bytes())
                    .await
                    .ok()?;
                let _ = asker.send(serde_json::from_str(&lines.next_line().await.ok()??).ok()?);
            }
            Some(())
        });
        Ok((Self(sender), theirs))
    }

    /// Sends `question` and waits for the answer. Returns `None` once the replica has ended.
    pub(super) async fn ask(&self, question: Question) -> Option<Status> {
        let (asker, answer) = oneshot::channel();
        self.0.send((question, asker)).ok()?;
        answer.await.ok()
    }
}
