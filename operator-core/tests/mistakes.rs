//! Each likely mistake gives one compile error, on the user's own token, that says how to mend it.
//!
//! After a change of wording or of compiler, run this with `TRYBUILD=overwrite` and read the difference.

use std::fs;

#[test]
fn each_mistake_gives_the_error_that_is_recorded_for_it() {
    // With a case that must pass, trybuild would build every dependency again and not only check it.
    trybuild::TestCases::new().compile_fail("tests/ui/*.rs");
}

/// A mistake is a line that ends in `// <-`.
#[test]
fn the_recorded_errors_are_one_for_each_mistake_and_point_at_its_line() {
    let sources = fs::read_dir("tests/ui").unwrap().map(|entry| entry.unwrap().path());
    let sources: Vec<_> =
        sources.filter(|path| path.extension().is_some_and(|ending| ending == "rs")).collect();
    assert!(!sources.is_empty());
    for source in sources {
        let (code, errors) = (
            fs::read_to_string(&source).unwrap(),
            fs::read_to_string(source.with_extension("stderr")).unwrap(),
        );
        let mistakes = code.lines().zip(1..).filter(|(line, _)| line.ends_with("// <-"));
        let expected: Vec<_> = mistakes.map(|(_, number)| format!("{}:{number}", source.display())).collect();
        let lines: Vec<_> = errors.lines().collect();
        let diagnostics =
            lines.windows(2).filter(|pair| pair[0].starts_with("error") || pair[0].starts_with("warning"));
        let places: Vec<_> = diagnostics
            .map(|pair| pair[1].trim_start_matches([' ', '-', '>']).rsplit_once(':').unwrap().0)
            .collect();
        assert_eq!(places, expected);
    }
}
