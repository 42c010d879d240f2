//! What the tests share: the custom resource Order, and a correct operator for Orders.

use std::collections::BTreeMap;

pub use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::CustomResource;
pub use operator_core::prelude::*;
pub use operator_testing::{Cluster, ClusterBuilder, Fault, Harness, Requests, State, Sweep, Verb};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
pub use serde_json::json;

pub type Outcome = operator_testing::Result;

#[derive(CustomResource, Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[kube(group = "test.example.com", version = "v1", kind = "Order", namespaced, status = "OrderStatus")]
pub struct OrderSpec {
    pub item: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct OrderStatus {
    pub answer: Option<String>,
    #[serde(default)]
    pub conditions: Conditions,
}

pub fn order(name: &str, item: &str) -> Order {
    Order::new(name, OrderSpec { item: item.into() })
}

pub fn answer(answer: impl ToString) -> OrderStatus {
    OrderStatus { answer: Some(answer.to_string()), ..Default::default() }
}

impl Order {
    pub fn answer(&self) -> Option<&str> {
        self.status.as_ref()?.answer.as_deref()
    }
}

pub fn page(name: &str, text: &str) -> ConfigMap {
    let mut page =
        ConfigMap { data: Some(BTreeMap::from([("text".into(), text.into())])), ..Default::default() };
    page.metadata.name = Some(name.into());
    page
}

pub fn text_of(page: &ConfigMap) -> &str {
    &page.data.as_ref().unwrap()["text"]
}

pub fn operator<C: Controller + operator_core::Hooks>() -> Operator {
    Operator::new("shop").crd::<Order>().controller::<C>()
}

/// Returns a cluster setup with the Order CRD and no operator. Tests that start from this setup can reuse each other's
/// control planes.
pub fn cluster() -> ClusterBuilder {
    Cluster::builder().crd::<Order>()
}

/// Gives each Order a ConfigMap that holds the Order's item, and then writes the item into the Order's status.
#[derive(Controller)]
pub struct Clerk {
    receipts: Owned<ConfigMap>,
    status: StatusWriter<Order>,
}

#[hooks]
impl Clerk {
    #[reconcile]
    async fn serve(&self, cx: &Cx, order: &Order) -> Result<()> {
        self.receipts.apply(cx, order, page(&order.name_any(), &order.spec.item)).await?;
        Ok(self.status.set(cx, order, answer(&order.spec.item)).await?)
    }
}

/// Misbehaves in the way that each Order's item names.
#[derive(Controller)]
pub struct Rogue {
    status: StatusWriter<Order>,
    pages: Writer<ConfigMap>,
    waker: Waker,
}

#[hooks]
impl Rogue {
    #[reconcile(backoff = "1h")]
    async fn serve(&self, cx: &Cx, order: &Order) -> Result<()> {
        match order.spec.item.as_str() {
            "failure" => return Err("the warehouse is on fire".into()),
            "hiccup" if cx.attempt() < 3 => return Err("not yet".into()),
            "fatal" => return Err(Error::fatal("the licence has run out")),
            "dice" => {
                let mut page = page("dice", &fastrand::u64(..).to_string());
                page.metadata.namespace = order.namespace();
                self.pages.apply(cx, page).await?;
            }
            "echo" => self.waker.wake(Key::of(order)),
            "spin" => cx.rerun_after(std::time::Duration::ZERO),
            _ => {}
        }
        Ok(self.status.set(cx, order, answer("served")).await?)
    }
}

#[track_caller]
pub fn assert_has<T: std::fmt::Debug>(result: operator_testing::Result<T>, parts: &[&str]) -> String {
    let error = result.expect_err("it must fail").to_string();
    for part in parts {
        assert!(error.contains(part), "{part:?} is not in:\n{error}");
    }
    error
}
