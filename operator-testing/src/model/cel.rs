//! CEL: the validation rules of a CRD, and the match conditions of a webhook.

use std::sync::{LazyLock, OnceLock};

use kube_cel::{
    CompiledSchema, ErrorKind, Validator,
    cel::{self, Context, Program},
    compile_schema,
};
use regex::Regex;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    refusal::{FieldError, Outcome, Stop},
    schema::{Schema, subschemas},
};
use crate::naming::text_at;

static NAMESPACE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\.namespace\b").expect("the pattern is valid"));

thread_local! {
    static VALIDATOR: Validator = Validator::new();
}

/// The rules of one value.
///
/// kube-cel could walk the whole object, but it pairs the items of a list with their old versions by position, and the
/// API server pairs them by key. So it is given one value at a time, with a schema that has no other rules.
#[derive(Deserialize)]
#[serde(transparent)]
pub(super) struct Rules {
    source: Value,
    #[serde(skip)]
    compiled: OnceLock<CompiledSchema>,
}

impl Rules {
    /// Returns `schema` without the rules of the values below it.
    pub(super) fn source_of(schema: &Value) -> Value {
        fn strip(schema: &mut Value) {
            schema.as_object_mut().map(|schema| schema.remove("x-kubernetes-validations"));
            subschemas(schema).for_each(strip);
        }
        let mut source = schema.clone();
        subschemas(&mut source).for_each(strip);
        // The API server takes both spellings of this reserved word, and kube-cel only the escaped one.
        let has_namespace = source.to_string().contains(r#""namespace":{"#);
        for rule in
            source["x-kubernetes-validations"].as_array_mut().into_iter().flatten().filter(|_| has_namespace)
        {
            rule["rule"] = json!(NAMESPACE.replace_all(text_at(rule, "/rule"), ".__namespace__"));
        }
        source
    }

    /// Checks `value`, which is at `path`. A value that `is_unchanged` may break the rules that do not read `oldSelf`,
    /// but each rule must still evaluate.
    pub(super) fn check(
        &self,
        (schema, path): (&Schema, &str),
        (value, old): (&Value, Option<&Value>),
        is_unchanged: bool,
    ) -> Outcome<Vec<FieldError>> {
        let (mut value, mut old) = (value.clone(), old.cloned());
        fit_to_cel(schema, &mut value, None);
        old.iter_mut().for_each(|old| fit_to_cel(schema, old, Some(&value)));
        let (value, old) = (&value, old.as_ref());
        // kube-cel counts the bytes of a text and not its characters.
        let mut rules = self.source["x-kubernetes-validations"].as_array().into_iter().flatten();
        let measuring = rules.find(|rule| text_at(rule, "/rule").contains("size("));
        if let Some(rule) = measuring.filter(|_| !value.to_string().is_ascii()) {
            return Err(Stop::NotModelled(format!(
                "the CEL rule {} on text that is not ASCII",
                rule["rule"]
            )));
        }
        let compiled = self.compiled.get_or_init(|| compile_schema(&self.source));
        let Err(errors) = VALIDATOR.with(|validator| validator.validate_compiled(compiled, value, old))
        else {
            return Ok(Vec::new());
        };
        let errors = errors.into_vec().into_iter().filter(|error| {
            !is_unchanged || error.rule.contains("oldSelf") || error.kind == ErrorKind::EvaluationError
        });
        let errors = errors.map(|error| {
            let below = if error.kind == ErrorKind::EvaluationError { "" } else { &error.field_path };
            let field = format!("{path}.{}", below.trim_start_matches('.'));
            let (field, message) = (field.trim_matches('.'), &error.message);
            let not_modelled = || Stop::NotModelled(format!("the CEL rule `{}` ({message})", error.rule));
            // kube-cel gives `oldSelf` no optional type.
            let is_doubtful = error.rule.contains("hasValue()");
            // kube-cel's `size` replaces the error of its argument with one of its own.
            let mut measured =
                error.rule.split("size(self.").skip(1).filter_map(|rest| rest.split(')').next());
            let absent = measured.find(|name| schema.properties.contains_key(*name) && value[name].is_null());
            let message = &match absent.filter(|_| message.contains("Missing argument")) {
                Some(name) => format!("no such key: {name} evaluating rule: {}", error.rule),
                None => message.clone(),
            };
            let lacks_a_field = message.to_lowercase().contains("no such key");
            Ok(match (&error.kind, error.reason.as_deref()) {
                (kind, _) if is_doubtful || (*kind == ErrorKind::EvaluationError && !lacks_a_field) => {
                    return Err(not_modelled());
                }
                (ErrorKind::ValidationFailure, Some("FieldValueForbidden")) => {
                    FieldError::forbidden(field, message)
                }
                (ErrorKind::ValidationFailure, Some("FieldValueRequired")) => {
                    FieldError::new("FieldValueRequired", field, format!("Required value: {message}"))
                }
                (ErrorKind::ValidationFailure, Some("FieldValueDuplicate")) => {
                    FieldError::new("FieldValueDuplicate", field, "Duplicate value")
                }
                (ErrorKind::ValidationFailure | ErrorKind::EvaluationError, _) => {
                    FieldError::invalid(field, &self.source["type"], message)
                }
                _ => return Err(not_modelled()),
            })
        });
        errors.collect()
    }
}

/// Makes each `number` a double. If `value` is the old version of `new`, puts the items of its sets and keyed lists
/// into the order of `new`, because the API server compares such lists without regard to order.
fn fit_to_cel(schema: &Schema, value: &mut Value, new: Option<&Value>) {
    match value {
        Value::Number(number) if schema.type_ == "number" => *value = json!(number.as_f64()),
        Value::Object(members) => {
            for (name, member) in members {
                schema
                    .member(name)
                    .into_iter()
                    .for_each(|own| fit_to_cel(own, member, new.and_then(|new| new.get(name))));
            }
        }
        Value::Array(items) => {
            if let Some(news) = new.and_then(Value::as_array).filter(|_| schema.list_keys().is_some()) {
                items.sort_by_cached_key(|item| {
                    news.iter().position(|new| schema.key_of(new) == schema.key_of(item))
                });
            }
            for (index, item) in items.iter_mut().enumerate() {
                fit_to_cel(schema.item(), item, new.and_then(|new| new.get(index)));
            }
        }
        _ => {}
    }
}

/// Evaluates a webhook's match condition on the `request` of an AdmissionReview.
pub(super) fn matches(expression: &str, request: &Value) -> Outcome<bool> {
    let evaluate = || {
        let mut context = Context::default();
        for (name, value) in
            [("request", request), ("object", &request["object"]), ("oldObject", &request["oldObject"])]
        {
            context.add_variable(name, value).ok()?;
        }
        Some(Program::compile(expression).ok()?.execute(&context).ok()? == cel::Value::Bool(true))
    };
    evaluate().ok_or_else(|| Stop::NotModelled(format!("the match condition `{expression}`")))
}
