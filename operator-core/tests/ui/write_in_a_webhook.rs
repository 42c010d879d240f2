use k8s_openapi::api::core::v1::ConfigMap;
use operator_core::prelude::*;

#[derive(Controller)]
struct Rules {
    configs: Writer<ConfigMap>,
}

#[hooks]
impl Rules {
    #[validate]
    async fn check(&self, cx: &AdmissionCx, config: &ConfigMap) -> Result<()> {
        Ok(self.configs.delete(cx, config).await?) // <-
    }
}

fn main() {}
