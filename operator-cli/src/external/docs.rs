//! Turns a CRD's descriptions into doc comments that stay text.
//!
//! A description is not Markdown. Read as that, an indented example would be compiled and run by `cargo test`, and a
//! bracket would make a broken link. So any description that is not plain prose goes into a block of text.

/// Returns whole lines, each starting with `indentation`.
pub(super) fn comment(description: &str, indentation: &str) -> String {
    let visible = |letter: char| match letter {
        '\t' => "    ".into(),
        // rustc refuses control characters, and the marks that change the direction of text.
        '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => letter.escape_unicode().to_string(),
        _ if letter.is_control() => letter.escape_unicode().to_string(),
        _ => letter.to_string(),
    };
    let mut lines = Vec::from_iter(
        description.trim().lines().map(|line| String::from_iter(line.trim_end().chars().map(visible))),
    );
    if !lines.iter().all(|line| is_prose(line)) {
        let longest_run = description.split(|letter| letter != '`').map(str::len).max().unwrap_or(0);
        let fence = "`".repeat(3.max(longest_run + 1));
        lines.insert(0, format!("{fence}text"));
        lines.push(fence);
    }
    lines.iter().map(|line| format!("{indentation}/// {line}").trim_end().to_owned() + "\n").collect()
}

fn is_prose(line: &str) -> bool {
    let is_plain = |letter: char| letter.is_alphanumeric() || " .,;:'\"()/-?=%+".contains(letter);
    line.chars().all(is_plain)
        && line.chars().next().is_none_or(|first| first.is_alphabetic() || "\"'(".contains(first))
        && !line.contains("://")
}

#[cfg(test)]
mod tests {
    use super::comment;

    #[test]
    fn prose_stays_as_it_is_and_anything_else_is_fenced() {
        assert_eq!(
            comment(" The host.\r\n\r\nIt is optional. ", "  "),
            "  /// The host.\n  ///\n  /// It is optional.\n"
        );
        assert_eq!(comment("", ""), "");
        assert_eq!(comment("As in:\n\n\tf()", ""), "/// ```text\n/// As in:\n///\n///     f()\n/// ```\n");
        assert_eq!(
            comment("```\na\rb\u{202e}", ""),
            "/// ````text\n/// ```\n/// a\\u{d}b\\u{202e}\n/// ````\n"
        );
    }
}
