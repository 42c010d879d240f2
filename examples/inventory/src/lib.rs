//! Counts the objects of every installed CRD, with watches that start and stop as the CRDs do.

use k8s_openapi::{
    api::core::v1::ConfigMap,
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition as Crd,
};
use operator_core::{WatchSpec, prelude::*};

#[derive(Controller)]
#[controller(plannable, shares_cluster_objects)]
struct Counting {
    #[handle(groups = ["*"])]
    watches: Watches,
    #[handle(own_namespace, fields = "metadata.name=inventory")]
    published: Cache<ConfigMap>,
    #[handle(own_namespace, verbs = [create, patch])]
    writer: Writer<ConfigMap>,
}

#[hooks]
impl Counting {
    /// Each watch stays open for as long as every run of this hook opens it again.
    #[reconcile_all(changes = [spec], debounce = "100ms", max_wait = "1s")]
    async fn count(&self, cx: &Cx, crds: &Group<Crd>) -> Result<()> {
        let published = self.published.get(cx, Key::new(cx.operator_namespace(), "inventory"))?;
        let mut inventory = ConfigMap::default();
        inventory.metadata.name = Some("inventory".into());
        inventory.metadata.namespace = Some(cx.operator_namespace().into());
        for crd in crds {
            let watch =
                WatchSpec::of_crd(crd).map(|spec| self.watches.open(cx, spec.metadata_only())).transpose()?;
            let counted =
                watch.and_then(|watch| watch.list(cx).ok()).map(|objects| objects.len().to_string());
            // If a kind cannot be counted right now, keep its last count, so that the other kinds are still published.
            let last = || published.as_ref()?.data.as_ref()?.get(&crd.name_any()).cloned();
            if let Some(count) = counted.or_else(last) {
                inventory.data.get_or_insert_default().insert(crd.name_any(), count);
            }
        }
        self.writer.apply(cx, inventory).await?;
        Ok(())
    }
}

/// The operator, for `main` and for tests.
pub fn operator() -> Operator {
    Operator::new("inventory").controller::<Counting>()
}
