//! The `webapp` binary.

fn main() -> std::process::ExitCode {
    webapp::operator().main()
}
