//! Tests of `Simulation`.

mod beyond_guarantees;
mod bugs;
mod replay;
mod scenarios;
