use k8s_openapi::api::core::v1::Pod;
use operator_core::prelude::*;

#[derive(Controller)]
struct Demo;

#[hooks]
impl Demo {
    #[finalize("cleanup")] // <-
    async fn run(&self, _: &Cx, _: &Pod) -> Result<Cleanup> {
        Ok(Cleanup::Done)
    }
}

fn main() -> ExitCode {
    Operator::new("demo").controller::<Demo>().main()
}
