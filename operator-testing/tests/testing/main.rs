//! Tests the testing crate through its public API, on small operators that are correct or deliberately buggy.

mod kinds;

mod built_in;
mod conformance;
mod harness;
mod modelling;

mod existing;
mod isolation;
mod outside;
mod rights;
mod samples;
mod settling;
mod statuses;

mod planted;
mod simulating;
mod sweeping;
