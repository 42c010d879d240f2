//! Reading Kubernetes objects from YAML or JSON.

use std::path::Path;

use serde_json::Value;
use serde_saphyr::Spanned;

use crate::{
    error::{Context, Error, Result},
    naming::text_at,
};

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

fn parse_with_lines(text: &str, origin: &str) -> Result<Vec<(u64, Value)>> {
    let text = text.trim_start_matches('\u{feff}');
    let documents = match json_documents(text) {
        Some(documents) => documents,
        None => yaml_documents(text).cannot(format_args!("read {origin}"))?,
    };
    let mut objects = Vec::new();
    for (line, document) in documents {
        let items = match document {
            Value::Null => Vec::new(),
            Value::Array(items) => items,
            Value::Object(_)
                if text_at(&document, "/kind").ends_with("List") && document.get("items").is_some() =>
            {
                items_of(&document)
            }
            Value::Object(_)
                if document["kind"] == "List" && !text_at(&document, "/apiVersion").contains('/') =>
            {
                Vec::new()
            }
            object => vec![object],
        };
        for object in items {
            let is_missing = |pointer: &&str| text_at(&object, pointer).is_empty();
            let name = if is_missing(&"/metadata/generateName") {
                "/metadata/name"
            } else {
                "/metadata/generateName"
            };
            if let Some(pointer) = ["/apiVersion", "/kind", name].into_iter().find(is_missing) {
                let field = pointer[1..].replace('/', ".");
                return Err(Error(format!("{origin}, line {line}: the object needs `{field}`, as a string")));
            }
            objects.push((line, object));
        }
    }
    Ok(objects)
}

/// Returns the items of a list. An item of a typed list such as a `PodList` may omit its `kind` and `apiVersion`, which
/// are then taken from the list.
fn items_of(list: &Value) -> Vec<Value> {
    let mut items = list["items"].as_array().cloned().unwrap_or_default();
    for item in items.iter_mut().filter_map(Value::as_object_mut) {
        if !item.contains_key("kind") && !item.contains_key("apiVersion") {
            item.insert("kind".into(), text_at(list, "/kind").trim_end_matches("List").into());
            item.insert("apiVersion".into(), list["apiVersion"].clone());
        }
    }
    items
}

/// Parses a sequence of JSON values, as kubectl does. Returns `None` if any part of `text` is not JSON.
fn json_documents(text: &str) -> Option<Vec<(u64, Value)>> {
    let (mut values, mut documents) = (serde_json::Deserializer::from_str(text).into_iter(), Vec::new());
    loop {
        let start = text.len() - text.get(values.byte_offset()..)?.trim_start().len();
        let Some(value) = values.next() else { return Some(documents) };
        documents.push((text.get(..start)?.matches('\n').count() as u64 + 1, value.ok()?));
    }
}

/// Parses YAML documents. A number such as `0644` is octal, as it is to kubectl.
fn yaml_documents(text: &str) -> Result<Vec<(u64, Value)>, serde_saphyr::Error> {
    // Lift the parser's size limits, which suit one small document. The limits on aliases stay, because they keep a
    // file from expanding without end.
    let budget =
        serde_saphyr::budget! { max_documents: usize::MAX, max_events: usize::MAX, max_nodes: usize::MAX };
    let options = serde_saphyr::options! { legacy_octal_numbers: true, budget: budget };
    // If several files were concatenated, each of them can start with a byte order mark.
    let text = text.replace("\n\u{feff}", "\n");
    let documents: Vec<Spanned<Value>> = serde_saphyr::from_multiple_with_options(&text, options)?;
    Ok(documents.into_iter().map(|document| (document.referenced.line(), document.value)).collect())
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
