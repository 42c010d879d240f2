//! Tests the `password` operator with no cluster, and on a real cluster.

mod cluster;
mod harness;

use password::api::v1::{Password, PasswordSpec, Rotation};

fn password(name: &str, secret: Option<&str>, every_seconds: u32) -> Password {
    Password::new(
        name,
        PasswordSpec { secret_name: secret.map(str::to_owned), rotation: Some(Rotation { every_seconds }) },
    )
}
