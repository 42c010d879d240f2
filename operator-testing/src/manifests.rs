//! Reading Kubernetes objects from YAML or JSON.

use std::path::Path;

use serde_json::Value;

use crate::error::{Context, Error, Result};

/// The objects in `text`, which can hold several documents, empty ones, and `List`s. `origin` names
/// the text in errors.
pub fn parse(text: &str, origin: &str) -> Result<Vec<Value>> {
    let documents: Vec<Value> = serde_saphyr::from_multiple(text.trim_start_matches('\u{feff}'))
        .cannot(format_args!("read {origin}"))?;
    let mut objects = Vec::new();
    for (position, document) in documents.into_iter().filter(|document| !document.is_null()).enumerate() {
        let items =
            document.get("items").and_then(Value::as_array).filter(|_| document["kind"] == "List").cloned();
        for object in items.unwrap_or_else(|| vec![document]) {
            let is_missing =
                |pointer: &&str| object.pointer(pointer).and_then(Value::as_str).is_none_or(str::is_empty);
            if let Some(pointer) = ["/apiVersion", "/kind", "/metadata/name"].into_iter().find(is_missing) {
                let field = pointer[1..].replace('/', ".");
                return Err(Error(format!(
                    "document {} of {origin} needs `{field}`, as a string",
                    position + 1
                )));
            }
            objects.push(object);
        }
    }
    Ok(objects)
}

/// The objects in a file, which can be UTF-8, or UTF-16 as PowerShell writes it.
pub fn read(file: &Path) -> Result<Vec<Value>> {
    let origin = file.display().to_string();
    let bytes = std::fs::read(file).cannot(format_args!("read {origin}"))?;
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>()).ok()
    };
    let text = match bytes.as_slice() {
        [0xff, 0xfe, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] => utf16(u16::from_be_bytes),
        bytes => str::from_utf8(bytes).ok().map(str::to_owned),
    };
    parse(
        &text.ok_or_else(|| Error(format!("cannot read {origin}: it is not UTF-8. Save it as UTF-8")))?,
        &origin,
    )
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
        assert_eq!(
            error(&format!("{CLEAN}---\napiVersion: v1")),
            "document 2 of pool.yaml needs `kind`, as a string"
        );
    }
}
