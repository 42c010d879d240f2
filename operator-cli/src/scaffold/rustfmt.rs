//! Formats generated Rust with the user's own rustfmt. The templates cannot be formatted in advance, because line
//! breaks depend on the length of the user's names.

use std::{
    io::Write,
    path::Path,
    process::{Command, Stdio},
};

/// Formats `source` with the rustfmt settings of `folder`, which need not exist yet. If rustfmt is missing or fails,
/// `source` is returned unchanged.
pub(crate) fn format(source: String, folder: &Path) -> String {
    try_format(&source, folder).unwrap_or(source)
}

/// Formats `edited` only if `original` was already formatted, so that the user's own lines are not reformatted.
pub(crate) fn keep_formatted(original: &str, edited: String, folder: &Path) -> String {
    if try_format(original, folder).as_deref() == Some(original) { format(edited, folder) } else { edited }
}

fn try_format(source: &str, folder: &Path) -> Option<String> {
    let mut rustfmt = Command::new(std::env::var_os("RUSTFMT").unwrap_or_else(|| "rustfmt".into()));
    rustfmt.args(["--edition", "2024"]).current_dir(folder.ancestors().find(|folder| folder.is_dir())?);
    let mut rustfmt =
        rustfmt.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().ok()?;
    // This cannot deadlock, because rustfmt reads all its input before it writes any output.
    let written = rustfmt.stdin.take()?.write_all(source.as_bytes());
    let output = rustfmt.wait_with_output().ok()?;
    String::from_utf8(output.stdout).ok().filter(|_| written.is_ok() && output.status.success())
}
