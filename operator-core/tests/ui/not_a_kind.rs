use operator_core::prelude::*;

#[derive(Controller)]
struct Demo;

#[hooks]
impl Demo {
    #[reconcile]
    async fn run(&self, _: &Cx, _: &String) -> Result<()> { // <-
        Ok(())
    }
}

fn main() -> ExitCode {
    Operator::new("demo").controller::<Demo>().main()
}
