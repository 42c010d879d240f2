//! The test's end of the socket on which a replica says what it is doing.

use std::os::unix::net::UnixStream;

use operator_core::inspection::{Status, link::Question};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    sync::{mpsc, oneshot},
};

use crate::error::{Context, Result};

/// A task of its own has the socket, so that a question which is given up leaves no answer behind.
pub(super) struct Link(mpsc::UnboundedSender<(Question, oneshot::Sender<Status>)>);

impl Link {
    /// Returns the replica's end, too.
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

    /// `None` once the replica has ended.
    pub(super) async fn ask(&self, question: Question) -> Option<Status> {
        let (asker, answer) = oneshot::channel();
        self.0.send((question, asker)).ok()?;
        answer.await.ok()
    }
}
