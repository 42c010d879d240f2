//! Reading Kubernetes objects from YAML or JSON.

use std::path::Path;

use operator_core::inspection::{Document, parse_manifest};
use serde_json::Value;

use crate::error::{Context, Error, Result};

/// Parses the objects in `text`. The text can hold several documents, empty documents, and lists such as a `List` or a
/// `PodList`. `origin` is the name for the text in error messages.
pub fn parse(text: &str, origin: &str) -> Result<Vec<Value>> {
    Ok(parse_with_lines(text, origin)?.into_iter().map(|(_, object)| object).collect())
}

/// The objects in a file, which can be UTF-8, or UTF-16 as PowerShell writes it.
pub fn read(file: impl AsRef<Path>) -> Result<Vec<Value>> {
    parse(&text_of(file.as_ref())?, &file.as_ref().display().to_string())
}

/// Like [`read`], but also returns the line on which each object's document starts.
#[doc(hidden)]
pub fn read_with_lines(file: &Path) -> Result<Vec<(u64, Value)>> {
    parse_with_lines(&text_of(file)?, &file.display().to_string())
}

/// Whether `file` is a YAML or JSON manifest. Editors' hidden files and kustomize's `kustomization` file are not.
#[doc(hidden)]
pub fn is_manifest(file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    name.rsplit_once('.').is_some_and(|(stem, ending)| {
        matches!(ending, "yaml" | "yml" | "json") && !stem.starts_with('.') && stem != "kustomization"
    })
}

fn parse_with_lines(text: &str, origin: &str) -> Result<Vec<(u64, Value)>> {
    let documents = parse_manifest(text).map_err(|error| Error(format!("{origin}, {error}")))?;
    Ok(documents.into_iter().map(|Document { line, object }| (line, object)).collect())
}

fn text_of(file: &Path) -> Result<String> {
    let bytes = std::fs::read(file).cannot(format_args!("read {}", file.display()))?;
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>()).map_err(|_| 0)
    };
    let text = match bytes.as_slice() {
        [0xff, 0xfe, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] => utf16(u16::from_be_bytes),
        bytes => str::from_utf8(bytes).map(str::to_owned).map_err(|error| error.valid_up_to()),
    };
    text.map_err(|offset| {
        let line = bytes.iter().take(offset).filter(|byte| **byte == b'\n').count() + 1;
        Error(format!("{}, line {line}: it is not UTF-8. Save it as UTF-8", file.display()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str =
        "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: a\ndata:\n  text: |\n    one\n    two\n";

    #[test]
    fn files_load_the_same_however_they_were_saved() {
        let expected = parse(CLEAN, "clean").unwrap();
        let json = expected[0].to_string();
        let forms = [
            format!("\u{feff}{CLEAN}").into_bytes(),
            CLEAN.replace('\n', "\r\n").into_bytes(),
            format!("---\n# nothing\n---\n{CLEAN}---\n").into_bytes(),
            format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
            format!(r#"{{"apiVersion": "v1", "kind": "List", "items": [{json}]}}"#).into_bytes(),
            format!("[\n\t{json}\n]\nnull\n").into_bytes(),
            json.into_bytes(),
        ];
        for form in forms {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, form).unwrap();
            assert_eq!(read(file.path()).unwrap(), expected);
        }
    }

    #[test]
    fn an_error_says_where_the_mistake_is() {
        let error = |text: &str| parse(text, "pool.yaml").unwrap_err().to_string();
        assert!(error("kind: A\nspec: {}\nkind: B").contains("line 3"));
        assert!(
            error("[]\n\n{\"kind\": \"A\"}").starts_with("pool.yaml, line 3: the object needs `apiVersion`")
        );
        assert_eq!(
            error(&format!("{CLEAN}---\napiVersion: v1")),
            "pool.yaml, line 10: the object needs `kind`, as a string"
        );
    }
}
