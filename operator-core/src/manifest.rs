//! Parses Kubernetes objects from YAML or JSON text, as kubectl does.
//!
//! No error quotes the text, since it may hold a Secret.

use std::fmt;

use serde_json::Value;
use serde_saphyr::Spanned;

/// An object, and where its document stands in the text.
#[derive(Clone)]
pub struct Document {
    /// The line on which the document starts.
    pub line: u64,
    /// The object, which has an `apiVersion`, a `kind`, and a name or a `generateName`.
    pub object: Value,
}

/// Why a text is not a manifest.
#[derive(Clone, Debug, thiserror::Error)]
#[error("line {line}: {problem}")]
pub struct ManifestError {
    line: u64,
    problem: String,
}

/// Parses the objects in `text`, which can hold several documents, empty documents, and lists such as a `PodList`.
pub fn parse(text: &str) -> Result<Vec<Document>, ManifestError> {
    let text = text.trim_start_matches('\u{feff}');
    let documents = json_documents(text).map_or_else(|| yaml_documents(text), Ok)?;
    let objects = documents.into_iter().flat_map(|(line, document)| {
        objects_in(document).into_iter().map(move |object| Document { line, object })
    });
    objects.map(checked).collect()
}

fn checked(Document { line, object }: Document) -> Result<Document, ManifestError> {
    let is_missing = |pointer: &&str| text_at(&object, pointer).is_empty();
    let name =
        if is_missing(&"/metadata/generateName") { "/metadata/name" } else { "/metadata/generateName" };
    match ["/apiVersion", "/kind", name].into_iter().find(is_missing) {
        Some(pointer) => {
            let field = pointer.trim_start_matches('/').replace('/', ".");
            Err(ManifestError { line, problem: format!("the object needs `{field}`, as a string") })
        }
        None => Ok(Document { line, object }),
    }
}

/// The string at a JSON pointer, or an empty string if there is none.
pub(crate) fn text_at<'a>(object: &'a Value, pointer: &str) -> &'a str {
    object.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}

fn objects_in(document: Value) -> Vec<Value> {
    let (kind, api_version) = (text_at(&document, "/kind"), text_at(&document, "/apiVersion"));
    let is_list = (kind.ends_with("List") && document.get("items").is_some())
        || (kind == "List" && !api_version.contains('/'));
    match document {
        _ if is_list => items_of(&document),
        Value::Null => Vec::new(),
        Value::Array(items) => items,
        object => vec![object],
    }
}

/// The items of a list. An item of a typed list such as a `PodList` may omit its `kind` and `apiVersion`, which are
/// then taken from the list.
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

/// Parses a sequence of JSON values. Returns `None` if any part of `text` is not JSON.
fn json_documents(text: &str) -> Option<Vec<(u64, Value)>> {
    let (mut values, mut documents) = (serde_json::Deserializer::from_str(text).into_iter(), Vec::new());
    let (mut counted, mut line) = (0, 1);
    loop {
        let start = text.len() - text.get(values.byte_offset()..)?.trim_start().len();
        let Some(value) = values.next() else { return Some(documents) };
        line += text.get(std::mem::replace(&mut counted, start)..start)?.matches('\n').count() as u64;
        documents.push((line, value.ok()?));
    }
}

/// Parses YAML documents. A number such as `0644` is octal, as it is to kubectl.
fn yaml_documents(text: &str) -> Result<Vec<(u64, Value)>, ManifestError> {
    // Lift the parser's size limits, which suit one small document. The limits on aliases stay, because they keep a
    // text from expanding without end.
    let budget =
        serde_saphyr::budget! { max_documents: usize::MAX, max_events: usize::MAX, max_nodes: usize::MAX };
    let options = serde_saphyr::options! { legacy_octal_numbers: true, budget: budget, with_snippet: false };
    // If several files were concatenated, each of them can start with a byte order mark.
    let text = text.replace("\n\u{feff}", "\n");
    let documents: Vec<Spanned<Value>> =
        serde_saphyr::from_multiple_with_options(&text, options).map_err(|error| ManifestError {
            line: error.location().map_or(1, |place| place.line()),
            problem: Syntax(&error).to_string(),
        })?;
    Ok(documents.into_iter().map(|document| (document.referenced.line(), document.value)).collect())
}

/// Describes an error of the YAML parser without the parser's own message, which can quote a value.
struct Syntax<'a>(&'a serde_saphyr::Error);

impl fmt::Display for Syntax<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let column = self.0.location().map_or(1, |place| place.column());
        match self.0 {
            serde_saphyr::Error::DuplicateMappingKey { .. } => {
                write!(
                    f,
                    "the key at column {column} is given twice. Remove one, or put `---` between two objects"
                )
            }
            serde_saphyr::Error::Budget { .. } => f.write_str(
                "it is nested too deeply, or its aliases expand too far. Write it out more plainly",
            ),
            _ => write!(
                f,
                "it is not valid YAML at column {column}. Check the indentation and the quotes there"
            ),
        }
    }
}
