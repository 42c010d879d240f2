//! A plannable controller that does what a plan cannot do, as each Widget's value says.

use operator_core::prelude::*;
use operator_scenarios::Widget;

#[derive(Controller)]
#[controller(plannable)]
pub struct Unplannable(#[handle(verbs = [delete])] Raw<Widget>);

#[hooks]
impl Unplannable {
    #[reconcile]
    async fn act(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        // The hook ignores both errors, and the plan must report them all the same.
        match widget.spec.value.as_str() {
            "raw" => {
                _ = self.0.namespaced(cx, "default").delete(&widget.name_any(), &Default::default()).await
            }
            path => _ = cx.outside("write a file", async { std::fs::write(path, "") }).await,
        }
        Ok(())
    }

    #[while_leading]
    async fn abort(&self, _: &Cx) -> Result<()> {
        std::process::abort()
    }
}
