//! The testing crate, used as its users use it, on small operators that are right or wrong on purpose.

mod kinds;

mod harness;

mod existing;
mod isolation;
mod rights;
mod samples;
mod settling;

mod planted;
mod sweeping;
