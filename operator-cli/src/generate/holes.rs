//! Turns an object into a Helm template. A hole is a place in the object that a chart value fills. Only the holes
//! become template code, and all other text is kept literally, including any braces.

use anyhow::Result;
use serde_json::{Value, json};

/// The placeholder for the release's namespace. It can also appear inside the names of objects.
pub(super) const NAMESPACE: &str = "hole-for-the-namespace-of-the-release";

const PLACEHOLDER: &str = "hole-for-a-value-of-the-chart-";

/// The template code that replaces one value of the object.
pub(super) enum Hole {
    /// Template code that produces a scalar.
    Scalar(String),
    /// The chart value with this name. If the value is empty, the field is left out.
    Field(&'static str),
    /// The items of the chart value with this name, inserted into a list.
    Items(&'static str),
}

#[derive(Default)]
pub(super) struct Holes(Vec<Hole>);

impl Holes {
    /// Returns a placeholder to put into the object. `template_of` replaces the placeholder with `hole`.
    pub(super) fn mark(&mut self, hole: Hole) -> Value {
        self.0.push(hole);
        json!(format!("{PLACEHOLDER}{}", self.0.len() - 1))
    }

    pub(super) fn template_of(mut self, mut object: Value) -> Result<String> {
        self.mark_namespaces(&mut object);
        let mut template = String::new();
        for line in serde_saphyr::to_string(&object)?.replace("{{", r#"{{ "{{" }}"#).lines() {
            let found = line
                .split_once(PLACEHOLDER)
                .and_then(|(start, number)| Some((start, self.0.get(number.parse::<usize>().ok()?)?)));
            let indentation = &line[..line.len() - line.trim_start().len()];
            let block = |name, key: &str, depth| {
                format!(
                    "{indentation}{{{{- with .Values.{name} }}}}\n{key}{indentation}{{{{- toYaml . | nindent {depth} }}}}\n{indentation}{{{{- end }}}}"
                )
            };
            template += &match found {
                None => line.to_owned(),
                Some((start, Hole::Scalar(code))) => format!("{start}{code}"),
                // The first field of a list item shares its line with the dash, so it cannot be wrapped in a `with`
                // block.
                Some((start, Hole::Field(name))) if start.trim_start().starts_with("- ") => {
                    format!("{start}{{{{ toJson .Values.{name} }}}}")
                }
                Some((start, Hole::Field(name))) => {
                    block(name, &format!("{}\n", start.trim_end()), indentation.len() + 2)
                }
                Some((_, Hole::Items(name))) => block(name, "", indentation.len()),
            };
            template.push('\n');
        }
        Ok(template)
    }

    fn mark_namespaces(&mut self, value: &mut Value) {
        match value {
            Value::String(text) if text.contains(NAMESPACE) => {
                let code = match text.split_once(NAMESPACE) {
                    Some(("", "")) | None => ".Release.Namespace".to_owned(),
                    Some(_) => format!(
                        "printf {} .Release.Namespace",
                        json!(text.replace('%', "%%").replace(NAMESPACE, "%[1]s"))
                    ),
                };
                *value = self.mark(Hole::Scalar(format!("{{{{ {code} | quote }}}}")));
            }
            Value::Array(items) => items.iter_mut().for_each(|item| self.mark_namespaces(item)),
            Value::Object(fields) => fields.values_mut().for_each(|field| self.mark_namespaces(field)),
            _ => {}
        }
    }
}
