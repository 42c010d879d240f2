//! Each likely mistake gives one compile error, on the user's own token, that says how to mend it.
//!
//! After a change of wording or of compiler, run this with `MISTAKES=overwrite` and read the difference.
//! trybuild would do, but it builds every dependency again with flags of its own, which takes minutes.

use std::{
    collections::BTreeMap,
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use cargo_metadata::{
    Message,
    diagnostic::{Diagnostic, DiagnosticLevel},
};

/// Checks each of `sources` as a binary of a user's project, and returns what the compiler said about it.
fn diagnose(sources: &[PathBuf]) -> BTreeMap<PathBuf, Vec<Diagnostic>> {
    let (checkout, scratch) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap(), Path::new(env!("CARGO_TARGET_TMPDIR")));
    let mut manifest = format!(
        "package = {{ name = 'mistakes', edition = '2024' }}
        workspace = {{}}
        lints.rust.dead_code = 'allow'
        profile.dev = {{ debug = 'line-tables-only', package.'*'.debug = false }}
        [dependencies]
        k8s-openapi = '*'
        operator-core.path = {:?}
        operator-shared-build.path = {:?}\n",
        checkout.join("operator-core"),
        checkout.join("tests/shared-build"),
    );
    for source in sources {
        manifest += &format!("[[bin]]\nname = {:?}\npath = {source:?}\n", source.file_stem().unwrap());
    }
    let project = scratch.join("mistakes");
    fs::create_dir_all(&project).unwrap();
    fs::write(project.join("Cargo.toml"), manifest).unwrap();
    fs::copy(checkout.join("Cargo.lock"), project.join("Cargo.lock")).unwrap();

    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["check", "--bins", "--keep-going", "--message-format=json"]).current_dir(project);
    cargo.env("CARGO_TARGET_DIR", scratch.parent().unwrap());
    operator_testing::hide_own_package(&mut cargo);
    let output = cargo.output().unwrap();

    let mut said = BTreeMap::<_, Vec<_>>::new();
    for message in Message::parse_stream(&*output.stdout) {
        if let Message::CompilerMessage(message) = message.unwrap()
            && message.message.level != DiagnosticLevel::FailureNote
        {
            said.entry(message.target.src_path.into()).or_default().push(message.message);
        }
    }
    assert!(
        sources.iter().all(|source| said.contains_key(source)),
        "not every case has failed:\n{}",
        String::from_utf8_lossy(&output.stderr)
    );
    said
}

/// Its words, and the tokens that it marks in `source`. Places in the framework are left out, since they move.
fn record(diagnostic: &Diagnostic, source: &Path) -> String {
    let mut text = format!("{:?}: {}\n", diagnostic.level, diagnostic.message);
    for span in diagnostic.spans.iter().filter(|span| Path::new(&span.file_name) == source) {
        let line = &span.text[0];
        let token =
            String::from_iter(line.text.chars().take(line.highlight_end - 1).skip(line.highlight_start - 1));
        let label = span.label.as_ref().or(span.suggested_replacement.as_ref());
        let label = label.map(|label| format!(": {label}")).unwrap_or_default();
        text += &format!("  at {}:{} `{token}`{label}\n", span.line_start, span.column_start);
    }
    text + &String::from_iter(diagnostic.children.iter().map(|child| record(child, source)))
}

/// A mistake is a line that ends in `// <-`.
#[test]
fn each_mistake_gives_one_error_on_its_line_as_recorded() {
    let files = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/ui")).unwrap();
    let files = files.map(|entry| entry.unwrap().path());
    let sources = Vec::from_iter(files.filter(|path| path.extension().is_some_and(|ending| ending == "rs")));
    assert!(!sources.is_empty());

    for (source, diagnostics) in diagnose(&sources) {
        let (name, recorded) = (source.display(), source.with_extension("stderr"));
        let text = String::from_iter(diagnostics.iter().map(|diagnostic| record(diagnostic, &source)));
        let code = fs::read_to_string(&source).unwrap();
        let mistakes = code.lines().zip(1..).filter(|(line, _)| line.ends_with("// <-"));
        let expected = Vec::from_iter(mistakes.map(|(_, number)| Some((source.as_path(), number))));
        let places = Vec::from_iter(diagnostics.iter().map(|diagnostic| {
            let span = diagnostic.spans.iter().find(|span| span.is_primary)?;
            Some((Path::new(&span.file_name), span.line_start))
        }));
        assert_eq!(places, expected, "{text}");

        if env::var_os("MISTAKES").is_some_and(|mode| mode == "overwrite") {
            fs::write(&recorded, &text).unwrap();
        }
        let recorded = fs::read_to_string(recorded).unwrap_or_default();
        assert!(text == recorded, "{name} now gives:\n{text}\nand this is recorded:\n{recorded}");
    }
}
