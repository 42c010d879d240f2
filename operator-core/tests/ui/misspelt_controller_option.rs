use operator_core::prelude::*;

#[derive(Controller)]
#[controller(nmae = "demo")] // <-
struct Demo;

#[hooks]
impl Demo {}

fn main() -> ExitCode {
    Operator::new("demo").controller::<Demo>().main()
}
