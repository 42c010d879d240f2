//! One minute of the soak.

use std::process::Command;

#[test]
fn the_examples_come_through_every_sort_of_fault() {
    let output =
        Command::new(env!("CARGO_BIN_EXE_soak")).args(["--duration=1m", "--seed=1"]).output().unwrap();
    let [printed, said] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{printed}\n{said}");
    let count = |what: &str| printed.lines().find_map(|line| line.split_once(what)?.0.parse::<usize>().ok());
    // More than there were before the first fault.
    assert!(
        count(" addresses were given") > Some(126) && count(" configs were published") > Some(3),
        "{printed}"
    );
}
