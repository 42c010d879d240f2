//! Turning an object into a Helm template. Only its holes are code: the rest stays text, braces and all.

use anyhow::Result;
use serde_json::{Value, json};

/// Stands for the release's namespace, which is also part of some names.
pub(super) const NAMESPACE: &str = "hole-for-the-namespace-of-the-release";

const PLACEHOLDER: &str = "hole-for-a-value-of-the-chart-";

/// What takes the place of one value.
pub(super) enum Hole {
    /// This code, which gives a scalar.
    Scalar(String),
    /// The chart's value with this name. If that is empty, the field is left out.
    Field(&'static str),
    /// In a list: the items of the chart's value with this name.
    Items(&'static str),
}

#[derive(Default)]
pub(super) struct Holes(Vec<Hole>);

impl Holes {
    /// What to put into an object where `hole` belongs.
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
                // The first field of a list's item shares its line with the dash.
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
