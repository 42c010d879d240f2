//! Tests the testing crate through its public API, on small operators that are correct or deliberately buggy.

mod kinds;

mod harness;

mod existing;
mod isolation;
mod rights;
mod samples;
mod settling;

mod planted;
mod sweeping;
