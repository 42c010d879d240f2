//! The program of release 0.1, as a binary.

mod program;

fn main() -> std::process::ExitCode {
    program::operator(program::Ran::default()).main()
}
