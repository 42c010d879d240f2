//! Logs on standard error.

use std::io::IsTerminal;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::EnvFilter;

use super::flags::LogFormat;

/// kube logs each failed request a second time, and without saying which it was.
const BASE: &str = "kube_client::client::builder=off";

/// The value of `--log-level`, if it is valid.
pub(super) fn checked(directives: &str) -> Result<String, String> {
    const REMEDY: &str = "Use error, warn, info, debug or trace, or a list such as `info,my_operator=debug`";
    let directives: Vec<_> =
        directives.split(',').map(str::trim).filter(|directive| !directive.is_empty()).collect();
    // A lone word is taken for the name of a crate, so a misspelt level would silence every log.
    if let [word] = directives.as_slice()
        && word.chars().all(char::is_alphabetic)
        && word.parse::<LevelFilter>().is_err()
    {
        return Err(REMEDY.into());
    }
    let has_level = directives.iter().any(|directive| directive.parse::<LevelFilter>().is_ok());
    let all = [BASE]
        .into_iter()
        .chain((!has_level).then_some("info"))
        .chain(directives)
        .collect::<Vec<_>>()
        .join(",");
    EnvFilter::try_new(&all).map(|_| all).map_err(|_| REMEDY.into())
}

/// Does nothing if the program has set up a subscriber of its own.
pub(super) fn start(format: LogFormat, directives: &str) {
    let logs =
        tracing_subscriber::fmt().with_env_filter(EnvFilter::new(directives)).with_writer(std::io::stderr);
    let has_colour =
        std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let _ = match format {
        LogFormat::Text => logs.with_target(false).with_ansi(has_colour).try_init(),
        LogFormat::Json => logs.json().flatten_event(true).with_span_list(false).try_init(),
    };
}
