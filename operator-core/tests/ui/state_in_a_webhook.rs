use k8s_openapi::api::core::v1::ConfigMap;
use operator_core::prelude::*;

#[derive(Controller)]
struct Rules;

#[hooks]
impl Rules {
    #[validate]
    async fn check(&self, _: &AdmissionCx, _: &ConfigMap, _: &u32) -> Result<()> { // <-
        Ok(())
    }
}

fn main() {}
