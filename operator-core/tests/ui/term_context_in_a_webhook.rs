use k8s_openapi::api::core::v1::ConfigMap;
use operator_core::prelude::*;

#[derive(Controller)]
struct Rules;

#[hooks]
impl Rules {
    #[mutate]
    async fn edit(&self, _: &Cx, _: &mut ConfigMap) -> Result<()> { // <-
        Ok(())
    }
}

fn main() {}
