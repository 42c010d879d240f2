//! The `inventory` binary.

fn main() -> std::process::ExitCode {
    inventory::operator().main()
}
