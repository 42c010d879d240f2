use k8s_openapi::api::core::v1::Pod;
use operator_core::prelude::*;

#[derive(Controller)]
struct Demo {
    pods: Cache<Pod>,
}

#[hooks]
impl Demo {
    #[on_elected]
    async fn run(&self, cx: &LiveCx) -> Result<()> {
        self.pods.list(cx).all()?; // <-
        Ok(())
    }
}

fn main() -> ExitCode {
    Operator::new("demo").controller::<Demo>().main()
}
