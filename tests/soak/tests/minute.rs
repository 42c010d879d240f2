//! Runs the soak test for one minute.

use std::process::Command;

#[test]
fn the_examples_come_through_every_sort_of_fault() {
    let output =
        Command::new(env!("CARGO_BIN_EXE_soak")).args(["--duration=1m", "--seed=1"]).output().unwrap();
    let [printed, said] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{printed}\n{said}");
    let count = |what: &str| printed.lines().find_map(|line| line.split_once(what)?.0.parse::<usize>().ok());
    // The counts must exceed their values from before the first fault, which shows that the operators kept working.
    assert!(
        count(" addresses were given") > Some(126)
            && count(" configs were published") > Some(3)
            && count(" images were rolled out") > Some(24),
        "{printed}"
    );
}
