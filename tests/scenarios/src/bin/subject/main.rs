//! An operator that misbehaves on request, for the scenarios that need a real process.
//!
//! It copies each Widget's value into its status. A value of `slow`, `hang`, `block` or `panic` makes that
//! reconcile take long, never end, block its thread, or panic.

mod careless;
mod divided;
mod keeper;
mod unplannable;
mod zoned;

use std::time::Duration;

use k8s_openapi::api::core::v1::ConfigMap;
use operator_core::prelude::*;
use operator_scenarios::{Shelf, Widget, WidgetStatus};
use tokio::time::sleep;
use tracing::info;

#[derive(clap::Args)]
struct Behaviour {
    /// Keep writing this ConfigMap from a task that ignores cancellation
    #[arg(long)]
    scribble: Option<String>,
}

#[derive(Controller)]
struct Subject {
    widgets: Cache<Widget>,
    status: StatusWriter<Widget>,
    configs: Writer<ConfigMap>,
    behaviour: Flags<Behaviour>,
}

/// Logs a line when dropped, which shows that the future or the state that held it was dropped.
struct Farewell(&'static str);

impl Drop for Farewell {
    fn drop(&mut self) {
        info!("dropped {}", self.0);
    }
}

#[hooks]
impl Subject {
    #[on_init]
    async fn init(&self, cx: &Cx) -> Result<Farewell> {
        let served = self.widgets.list(cx).decoded().iter().filter(|widget| widget.seen().is_some()).count();
        info!("init sees {served} served, with the token {}", cx.fencing_token().unwrap_or_default());
        Ok(Farewell("the state"))
    }

    #[reconcile]
    async fn copy(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        let value = &widget.spec.value;
        if widget.seen() != Some(value) {
            info!("working on {}", widget.name_any());
            let _farewell = Farewell("a reconcile");
            match value.as_str() {
                "slow" => sleep(Duration::from_secs(2)).await,
                "hang" => std::future::pending().await,
                "block" => std::thread::sleep(Duration::MAX),
                "panic" => panic!("out of glue"),
                _ => {}
            }
        }
        Ok(self.status.set(cx, widget, WidgetStatus::seen(value)).await?)
    }

    #[while_leading]
    async fn scribble(&self, cx: &Cx) -> Result<()> {
        let Some(name) = &self.behaviour.scribble else { return Ok(()) };
        let _farewell = Farewell("the scribbler");
        for count in 0u64.. {
            let mut page =
                ConfigMap { data: Some([("count".into(), count.to_string())].into()), ..Default::default() };
            (page.metadata.name, page.metadata.namespace) = (Some(name.clone()), Some("default".into()));
            if let Err(error) = self.configs.apply(cx, page).await {
                info!("cannot scribble: {error}");
            }
            sleep(Duration::from_millis(50)).await;
        }
        Ok(())
    }

    #[while_leading]
    async fn listen(&self, cx: &Cx) -> Result<()> {
        cx.cancelled().await;
        info!("the listener was cancelled");
        Ok(())
    }
}

fn main() -> ExitCode {
    // The grace period comes from the environment, because `Operator` needs it before any flag is parsed.
    let grace_period =
        std::env::var("GRACE_SECONDS").ok().and_then(|seconds| seconds.parse().ok()).unwrap_or(20);
    let operator = Operator::new("subject")
        .crd::<Widget>()
        .crd::<Shelf>()
        .grace_period(Duration::from_secs(grace_period));
    match std::env::var_os("CARELESS") {
        Some(_) => operator.controller::<careless::Careless>().main(),
        None if std::env::var_os("ZONED").is_some() => zoned::add_to(operator).main(),
        None if std::env::var_os("DIVIDED").is_some() => operator.controller::<divided::Divided>().main(),
        None if std::env::var_os("KEEPER").is_some() => operator.controller::<keeper::Keeper>().main(),
        None if std::env::var_os("UNPLANNABLE").is_some() => {
            operator.controller::<Subject>().controller::<unplannable::Unplannable>().main()
        }
        None => operator.controller::<Subject>().main(),
    }
}
