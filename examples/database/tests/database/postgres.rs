//! Has a real PostgreSQL read the config file.

use std::{collections::BTreeMap, fs, path::Path, process::Command};

use database::config::render;
use operator_testing::{Result, programs::Program};

const POSTGRES: Program = Program::new("postgres", "postgresql=16");

/// The value that PostgreSQL has for a setting after it has read `postgresql.conf` in `folder`.
fn setting(postgres: &Path, folder: &Path, name: &str) -> String {
    // With `-C` first, PostgreSQL only reads its config, and so even runs as root.
    let output = Command::new(postgres).args(["-C", name, "-D"]).arg(folder).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().strip_suffix('\n').unwrap().into()
}

#[tokio::test]
async fn every_value_is_read_as_it_was_given_and_adds_no_setting() -> Result {
    const PARTS: [&str; 16] = [
        "'",
        "''",
        "\\",
        "\\'",
        "\n",
        "\r",
        "\t",
        "\u{1a}",
        "#",
        " ",
        "é",
        "7",
        "n",
        "\"",
        "port = 1",
        "\ninclude 'x'\n",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    let mixed = (0..100)
        .map(|_| String::from_iter((0..random.usize(0..6)).map(|_| PARTS[random.usize(..PARTS.len())])));
    let values = ["'\nport = 1\n#", "\\'\nport = '1"].map(str::to_owned).into_iter().chain(mixed);
    let mut config =
        BTreeMap::from_iter(values.enumerate().map(|(number, value)| (format!("app.value_{number}"), value)));
    config.insert("Work_Mem".into(), "8MB".into());

    let (postgres, folder) = (POSTGRES.find().await?, tempfile::tempdir()?);
    let text = render(&config).unwrap();
    assert_eq!(text.lines().count(), config.len() + 1);
    fs::write(folder.path().join("postgresql.conf"), text)?;
    for (name, value) in config.iter().filter(|(name, _)| name.starts_with("app.")) {
        assert_eq!(setting(&postgres, folder.path(), name), *value);
    }
    let others = ["port", "work_mem", "listen_addresses"].map(|name| setting(&postgres, folder.path(), name));
    assert_eq!(others, ["5432", "8192", "*"]);
    Ok(())
}

#[test]
fn a_key_that_is_no_setting_or_includes_a_file_is_refused() {
    let keys = [
        "",
        "a b",
        "a=1\nport",
        "a.b.c",
        "a.",
        ".a",
        "1a",
        "#a",
        "é",
        "INCLUDE",
        "include_if_exists",
        "hba_file",
    ];
    for config in
        keys.map(|key| vec![(key, "1")]).into_iter().chain([vec![("a", "\0")], vec![("A", "1"), ("a", "2")]])
    {
        let config = BTreeMap::from_iter(config.into_iter().map(|(key, value)| (key.into(), value.into())));
        assert!(render(&config).is_err_and(|error| error.is_permanent()), "{config:?}");
    }
}
