//! Running cargo from a program that cargo runs.

use std::process::Command;

/// `cargo run` and `cargo test` describe this program's package in variables that build scripts watch. A build that
/// inherited them would start from scratch.
pub fn hide_own_package(command: &mut Command) {
    for (name, _) in std::env::vars_os() {
        if name
            .to_str()
            .is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
        {
            command.env_remove(name);
        }
    }
}
