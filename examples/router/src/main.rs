//! The `router` binary.

fn main() -> std::process::ExitCode {
    router::operator().main()
}
