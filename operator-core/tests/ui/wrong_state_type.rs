use k8s_openapi::api::core::v1::Pod;
use operator_core::prelude::*;

#[derive(Controller)]
struct Demo;

#[hooks]
impl Demo {
    #[on_init]
    async fn init(&self, _: &Cx) -> Result<u32> {
        Ok(0)
    }

    #[reconcile]
    async fn run(&self, _: &Cx, _: &Pod, _: &mut String) -> Result<()> { // <-
        Ok(())
    }
}

fn main() -> ExitCode {
    Operator::new("demo").controller::<Demo>().main()
}
