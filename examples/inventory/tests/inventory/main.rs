//! `inventory` with no cluster, on a real one, and under every fault.

mod cluster;
mod fruit;
mod harness;
mod sweep;
