use k8s_openapi::api::core::v1::Pod;
use operator_core::prelude::*;

#[derive(Controller)]
struct Demo;

#[hooks]
impl Demo {
    #[reconcile(every = self.period)] // <-
    async fn run(&self, _: &Cx, _: &Pod) -> Result<()> {
        Ok(())
    }
}

fn main() -> ExitCode {
    Operator::new("demo").controller::<Demo>().main()
}
