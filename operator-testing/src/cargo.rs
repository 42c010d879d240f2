//! Helps a program that was started by cargo to run cargo itself.

use std::process::Command;

/// Removes the `CARGO_PKG_*` and `CARGO_MANIFEST_*` variables from `command`.
///
/// `cargo run` and `cargo test` set these variables to describe this program's package, and build scripts watch them. A
/// build that inherited them would start from scratch.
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
