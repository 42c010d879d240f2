use k8s_openapi::api::core::v1::Pod;
use operator_core::prelude::*;

#[derive(Controller)]
struct Demo;

#[hooks]
impl Demo {
    #[reconcile_all(group_by = |pod| pod.name_any())] // <-
    async fn run(&self, _: &Cx, _: &Group<Pod, u32>) -> Result<()> {
        Ok(())
    }
}

fn main() -> ExitCode {
    Operator::new("demo").controller::<Demo>().main()
}
