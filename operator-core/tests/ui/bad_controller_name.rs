use operator_core::prelude::*;

#[derive(Controller)]
#[controller(name = "My Demo")] // <-
struct Demo;

#[hooks]
impl Demo {}

fn main() -> ExitCode {
    Operator::new("demo").controller::<Demo>().main()
}
