//! Tests the `password` operator with no cluster, on a real cluster, and in a simulation.

mod cluster;
mod faults;
mod harness;
#[path = "../../../plan_check.rs"]
mod plan_check;
mod upgrade;

use password::api::v1::{Password, PasswordSpec, Rotation};

fn password(name: &str, secret: Option<&str>, every_seconds: u32) -> Password {
    Password::new(
        name,
        PasswordSpec { secret_name: secret.map(str::to_owned), rotation: Some(Rotation { every_seconds }) },
    )
}
