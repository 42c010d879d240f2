//! CEL: the validation rules of a CRD, and the match conditions of a webhook.

use std::sync::OnceLock;

use kube_cel::{
    CompiledSchema, ErrorKind, Validator,
    cel::{self, Context, Program},
    compile_schema,
};
use serde::Deserialize;
use serde_json::Value;

use super::{
    refusal::{FieldError, Outcome, Stop},
    schema::subschemas,
};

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
        source
    }

    /// Checks `value`, which is at `path`. A value that `is_unchanged` has to pass only the rules that read `oldSelf`.
    pub(super) fn check(
        &self,
        path: &str,
        (value, old): (&Value, Option<&Value>),
        is_unchanged: bool,
    ) -> Outcome<Vec<FieldError>> {
        let compiled = self.compiled.get_or_init(|| compile_schema(&self.source));
        let Err(errors) = VALIDATOR.with(|validator| validator.validate_compiled(compiled, value, old))
        else {
            return Ok(Vec::new());
        };
        let errors =
            errors.into_vec().into_iter().filter(|error| !is_unchanged || error.rule.contains("oldSelf"));
        let errors = errors.map(|error| {
            let field = format!("{path}.{}", error.field_path.trim_start_matches('.'));
            let (field, message) = (field.trim_matches('.'), &error.message);
            Ok(match (&error.kind, error.reason.as_deref()) {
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
                _ => return Err(Stop::NotModelled(format!("the CEL rule `{}` ({message})", error.rule))),
            })
        });
        errors.collect()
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
