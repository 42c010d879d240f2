//! The `fleet` binary.

fn main() -> std::process::ExitCode {
    fleet::operator().main()
}
