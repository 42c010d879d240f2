//! The protocol for querying an [`Inspector`] over a socket. Each request and each reply is one line of JSON.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};

use super::{Auditor, Inspector, Mark, Status};
use crate::operator::Operator;

/// A request to the operator. The reply is always a [`Status`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Question {
    /// Asks for the status, including whether each watch has delivered these writes.
    Status(Vec<Mark>),
    /// As [`Auditor::reset`].
    Audit,
    /// As [`Inspector::hurry`].
    Hurry,
    /// As [`Inspector::pass_again`].
    PassAgain,
}

/// The operator's end of the socket.
pub struct Answerer {
    inspector: Inspector,
    auditor: Arc<Auditor>,
}

impl Answerer {
    /// Attaches to `operator`, which must not be running yet.
    pub fn new(operator: &mut Operator) -> Self {
        let auditor = Arc::<Auditor>::default();
        Self { inspector: Inspector::new(operator, auditor.clone()), auditor }
    }

    /// The inspector that the answers come from.
    pub fn inspector(&self) -> &Inspector {
        &self.inspector
    }

    /// Does what `question` asks for, and returns the status.
    pub fn answer(&self, question: Question) -> Status {
        let mut marks = Vec::new();
        match question {
            Question::Status(given) => marks = given,
            Question::Audit => self.auditor.reset(),
            Question::Hurry => self.inspector.hurry(),
            Question::PassAgain => self.inspector.pass_again(),
        }
        Status { findings: self.auditor.findings(), ..self.inspector.status(&marks) }
    }

    /// Answers until `socket` closes.
    pub async fn serve(self, socket: impl AsyncRead + AsyncWrite + Unpin) -> std::io::Result<()> {
        let mut lines = BufReader::new(socket).lines();
        while let Some(line) = lines.next_line().await? {
            let status = self.answer(serde_json::from_str(&line)?);
            lines.get_mut().write_all(format!("{}\n", serde_json::json!(status)).as_bytes()).await?;
        }
        Ok(())
    }

    /// Serves on standard input, which must be a Unix socket. That socket has no address, so no other process can
    /// connect.
    pub(crate) async fn serve_stdin(self) -> std::io::Result<()> {
        use std::os::{fd::AsFd, unix::net::UnixStream};

        let socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
        socket.set_nonblocking(true)?;
        self.serve(tokio::net::UnixStream::from_std(socket)?).await
    }
}
