//! Lets a test use a controller's handles directly.

use operator_core::Hooks;
use tokio::sync::mpsc;

use super::*;

/// A channel over which a controller's task passes its handles and its context to the test.
pub struct Loan<T>(mpsc::UnboundedSender<(T, Cx)>);

impl<T> Loan<T> {
    /// Sends the handles and the context to the test. Then waits until the leadership term ends, so that the context
    /// stays valid.
    pub async fn make(&self, handles: T, cx: &Cx) -> Result<()> {
        let _ = self.0.send((handles, cx.clone()));
        cx.cancelled().await;
        Ok(())
    }
}

impl Site {
    pub async fn borrow<C: Controller + Hooks>(&self) -> (Replica, C, Cx) {
        self.borrow_from(self.operator::<C>()).await
    }

    pub async fn borrow_from<T: Send + 'static>(&self, operator: Operator) -> (Replica, T, Cx) {
        let (sender, mut loans) = mpsc::unbounded_channel();
        let running = self.run(operator.given(Loan::<T>(sender))).await;
        let (handles, cx) = eventually("the task starts", async || loans.recv().await).await;
        (running, handles, cx)
    }
}
