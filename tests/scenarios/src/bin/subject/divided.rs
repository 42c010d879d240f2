//! A sharded controller that gives each Widget a child, a finalizer and a status, and logs what it does.

use k8s_openapi::api::core::v1::ConfigMap;
use operator_core::{Gauge, prelude::*};
use operator_scenarios::{Widget, WidgetStatus};
use tracing::info;

#[derive(Controller)]
#[controller(sharded)]
pub struct Divided {
    pages: Owned<ConfigMap>,
    status: StatusWriter<Widget>,
    #[handle(name = "subject_widget", help = "1 for each Widget", label_names = ["name"])]
    widgets: Gauge<1>,
}

#[hooks]
impl Divided {
    #[on_init]
    async fn init(&self, cx: &Cx) -> Result<()> {
        info!("init of shard {} of {}", cx.shard().index(), cx.shard().count());
        Ok(())
    }

    #[reconcile]
    async fn keep(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        let (name, value) = (widget.name_any(), &widget.spec.value);
        info!("running {name} with {value}");
        self.widgets.with([&name]).set(1.0);
        if value == "slow" && widget.seen() != Some(value) {
            tokio::time::sleep(std::time::Duration::from_secs(2)).await;
        }
        let mut page = ConfigMap::default();
        page.metadata.name = Some(name);
        self.pages.apply_only(cx, widget, [page]).await?;
        Ok(self.status.set(cx, widget, WidgetStatus::seen(value)).await?)
    }

    #[finalize("example.com/divided")]
    async fn let_go(&self, cx: &Cx, widget: &Widget) -> Result<Cleanup> {
        let has_child = self.pages.get(cx, Key::beside(widget, widget.name_any()))?.is_some();
        info!("finalized {}, whose child exists: {has_child}", widget.name_any());
        Ok(Cleanup::Done)
    }

    #[on_gone]
    async fn forget(&self, _: &Cx, widget: &Gone<Widget>) -> Result<()> {
        info!("{} is gone", widget.key());
        Ok(())
    }
}
