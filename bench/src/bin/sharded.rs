//! A sharded operator that keeps a ConfigMap for each Route. While the Router [`work::PACE`] exists, each run also
//! waits for an outside call.

use std::sync::Once;

use k8s_openapi::api::core::v1::ConfigMap;
use operator_bench::{
    kinds::{Route, Router},
    work,
};
use operator_core::prelude::*;

#[derive(Controller)]
#[controller(sharded)]
struct Publisher {
    #[handle(own_namespace)]
    routers: Cache<Router>,
    pages: Owned<ConfigMap>,
}

/// Prints when a shard has its first run, and when its last run is over.
struct Shift {
    shard: u32,
    first_run: Once,
}

impl Drop for Shift {
    fn drop(&mut self) {
        work::say(format_args!("{} {}", work::STOPPED, self.shard));
    }
}

#[hooks]
impl Publisher {
    #[on_init]
    async fn begin(&self, cx: &Cx) -> Result<Shift> {
        Ok(Shift { shard: cx.shard().index(), first_run: Once::new() })
    }

    #[reconcile]
    async fn publish(&self, cx: &Cx, route: &Route, shift: &Shift) -> Result<()> {
        shift.first_run.call_once(|| work::say(format_args!("{} {}", work::FIRST, shift.shard)));
        if self.routers.get(cx, Key::new(cx.operator_namespace(), work::PACE))?.is_some() {
            let call = async {
                tokio::time::sleep(work::OUTSIDE_CALL).await;
                Ok::<_, Error>(())
            };
            cx.outside("publish", call).await?;
        }
        let spec = &route.spec;
        let text = format!(
            "server {{ server_name {}; location {} {{ proxy_pass http://{}; }} }}",
            spec.host, spec.path, spec.backend
        );
        let mut page = ConfigMap { data: Some([("route.conf".into(), text)].into()), ..ConfigMap::default() };
        (page.metadata.name, page.metadata.labels) = (Some(route.name_any()), route.metadata.labels.clone());
        self.pages.apply(cx, route, page).await?;
        Ok(())
    }
}

fn main() -> ExitCode {
    Operator::new("sharded").controller::<Publisher>().main()
}
