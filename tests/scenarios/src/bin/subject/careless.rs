//! A controller that tries every way to leak the data of the Secret and the ConfigMap named `key` into an error.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::api::{ObjectMeta, Patch};
use operator_core::prelude::*;
use operator_scenarios::Widget;
use serde::Deserialize;
use serde_json::json;

/// A type for Secrets that expects numbers as data, so that every real Secret fails to decode.
#[derive(Clone, Debug, Deserialize, kube::Resource)]
#[resource(inherit = Secret)]
pub struct Numbers {
    metadata: ObjectMeta,
    #[serde(rename = "data")]
    _data: BTreeMap<String, u32>,
}

#[derive(Controller)]
pub struct Careless {
    secrets: Cache<Secret>,
    numbers: Cache<Numbers>,
    pages: Cache<ConfigMap>,
    secret_writer: Writer<Secret>,
    page_writer: Writer<ConfigMap>,
    #[handle(verbs = [get, patch])]
    raw: Raw<Numbers>,
    events: Events,
}

#[hooks]
impl Careless {
    #[reconcile(error_condition = "Ready", backoff = "1h")]
    async fn try_it(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        let result = self.misuse(cx, widget).await;
        result
            .as_ref()
            .inspect_err(|error| self.events.warning(cx, widget, "Failed", error.to_string()))
            .ok();
        result
    }

    async fn misuse(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        let secret = self.secrets.get(cx, Key::beside(widget, "key"))?.ok_or("no Secret")?;
        let page = self.pages.get(cx, Key::beside(widget, "key"))?.ok_or("no ConfigMap")?;
        let (raw, mistyped) = (self.raw.namespaced(cx, "default"), json!({"immutable": 7}));
        match widget.spec.value.as_str() {
            "cached" => drop(self.numbers.get(cx, Key::beside(widget, "key"))?),
            "live" => drop(self.numbers.get_live(cx, Key::beside(widget, "key")).await?),
            "patch" => drop(self.secret_writer.patch(cx, &secret, mistyped).await?),
            "page" => drop(self.page_writer.patch(cx, &page, mistyped).await?),
            "raw-get" => drop(raw.get("key").await.map_err(|error| format!("wrapped: {error}"))?),
            "raw-patch" => drop(raw.patch("key", &Default::default(), &Patch::Merge(mistyped)).await?),
            _ => {
                // Use the Secret's data as an invalid label value, which the API server quotes in its error.
                let text = String::from_utf8(
                    secret.data.iter().flatten().flat_map(|(_, value)| value.0.clone()).collect(),
                )?;
                self.secret_writer
                    .patch(cx, &secret, json!({"metadata": {"labels": {"a": format!("{text}!")}}}))
                    .await?;
            }
        }
        Ok(())
    }
}
