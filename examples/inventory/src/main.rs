//! Counts the objects of every installed CRD, with watches that start and stop as the CRDs do.

mod counting;

use operator_core::prelude::*;

fn main() -> ExitCode {
    Operator::new("inventory").controller::<counting::Counting>().main()
}
