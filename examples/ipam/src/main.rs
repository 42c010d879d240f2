//! The `ipam` binary.

fn main() -> std::process::ExitCode {
    ipam::operator().main()
}
