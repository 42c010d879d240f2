//! Tests the `inventory` operator with no cluster, on a real cluster, and with a fault injected at each write.

mod cluster;
mod fruit;
mod harness;
mod sweep;
