use operator_core::prelude::*;

#[derive(Controller)]
struct Demo;

#[hooks]
impl Demo {
    #[on_init]
    async fn init(&self, _: &Cx) -> Result<u32> {
        Ok(0)
    }

    #[on_init] // <-
    async fn again(&self, _: &Cx) -> Result<()> {
        Ok(())
    }
}

fn main() -> ExitCode {
    Operator::new("demo").controller::<Demo>().main()
}
