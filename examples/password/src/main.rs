//! The `password` binary.

fn main() -> std::process::ExitCode {
    password::operator().main()
}
