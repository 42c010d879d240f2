//! A controller that leaves a child, a finalizer and a webhook in the cluster, for the tests of uninstalling.

use k8s_openapi::api::core::v1::ConfigMap;
use operator_core::prelude::*;
use operator_scenarios::{Shelf, Widget};

/// A flag with a name that the framework has too.
#[derive(clap::Args)]
pub struct Storage {
    #[arg(long, env = "WATCH_NAMESPACE_SELECTOR")]
    shards: Option<String>,
}

#[derive(Controller)]
pub struct Keeper(Owned<ConfigMap>, #[allow(dead_code, reason = "it only declares the flag")] Flags<Storage>);

#[hooks]
impl Keeper {
    #[reconcile]
    async fn keep(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        let mut child = ConfigMap::default();
        child.metadata.name = Some(widget.name_any());
        self.0.apply(cx, widget, child).await?;
        Ok(())
    }

    #[finalize("example.com/keep")]
    async fn let_go(&self, _: &Cx, widget: &Widget) -> Result<Cleanup> {
        tracing::info!("finalized {}", widget.name_any());
        Ok(Cleanup::Done)
    }

    #[validate]
    async fn allow(&self, _: &AdmissionCx, _: &Shelf) -> Result<()> {
        Ok(())
    }
}
