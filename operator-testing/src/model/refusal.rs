//! The ways in which a request can end without success.

use serde_json::{Value, json};

use super::resources::Resource;

pub(super) type Outcome<T> = Result<T, Stop>;

pub(super) enum Stop {
    /// The API server would refuse the request with this `Status`.
    Refused(Value),
    /// The model cannot tell what the API server would do. The text names what the request needs.
    NotModelled(String),
    /// The request can go on only once a webhook has answered this review.
    Awaits(Review),
}

#[derive(Clone, PartialEq)]
pub(super) struct Review {
    pub(super) path: String,
    pub(super) body: Value,
}

/// One reason why an object is invalid.
#[derive(Clone, PartialEq)]
pub(super) struct FieldError {
    pub(super) reason: &'static str,
    field: String,
    message: String,
}

impl FieldError {
    pub(super) fn new(reason: &'static str, field: &str, message: impl Into<String>) -> Self {
        let field = if field.is_empty() { "<nil>" } else { field };
        Self { reason, field: field.into(), message: message.into() }
    }

    pub(super) fn invalid(field: &str, value: &Value, rule: &str) -> Self {
        Self::new("FieldValueInvalid", field, format!("Invalid value: {value}: {rule}"))
    }

    pub(super) fn forbidden(field: &str, rule: &str) -> Self {
        Self::new("FieldValueForbidden", field, format!("Forbidden: {rule}"))
    }

    pub(super) fn required(field: &str) -> Self {
        Self::new("FieldValueRequired", field, "Required value")
    }

    pub(super) fn too_long(field: &str, limit: usize) -> Self {
        Self::new("FieldValueTooLong", field, format!("Too long: may not be more than {limit} bytes"))
    }
}

pub(super) fn status(code: u16, reason: &str, message: impl Into<String>) -> Value {
    let mut status = json!({
        "apiVersion": "v1", "kind": "Status", "metadata": {}, "status": "Failure", "code": code,
        "message": message.into(),
    });
    if !reason.is_empty() {
        status["reason"] = json!(reason);
    }
    status
}

/// The `details` of a `Status`, which leave out empty values.
pub(super) fn details(group: &str, kind: &str, name: &str) -> Value {
    let members = [("group", group), ("kind", kind), ("name", name)];
    members.into_iter().filter(|(_, value)| !value.is_empty()).collect()
}

impl Stop {
    pub(super) fn new(code: u16, reason: &str, message: impl Into<String>) -> Self {
        Self::Refused(status(code, reason, message))
    }

    pub(super) fn bad_request(message: impl Into<String>) -> Self {
        Self::new(400, "BadRequest", message)
    }

    pub(super) fn internal(message: impl std::fmt::Display) -> Self {
        Self::new(500, "InternalError", format!("Internal error occurred: {message}"))
            .with_details(json!({"causes": [{"message": message.to_string()}]}))
    }

    pub(super) fn unknown_path() -> Self {
        Self::new(404, "NotFound", "the server could not find the requested resource").with_details(json!({}))
    }

    pub(super) fn expired() -> Self {
        Self::new(410, "Expired", "too old resource version")
    }

    pub(super) fn with_details(mut self, details: Value) -> Self {
        if let Self::Refused(status) = &mut self {
            status["details"] = details;
        }
        self
    }

    /// The refusal of an object of `kind` in `group`.
    pub(super) fn invalid([group, kind, name]: [&str; 3], errors: &[FieldError]) -> Self {
        let mut lines =
            Vec::from_iter(errors.iter().map(|error| format!("{}: {}", error.field, error.message)));
        lines.dedup();
        let reasons = if lines.len() == 1 { lines.concat() } else { format!("[{}]", lines.join(", ")) };
        let mut details = details(group, kind, name);
        details["causes"] = Value::from_iter(errors.iter().map(
            |FieldError { reason, field, message }| json!({"reason": reason, "field": field, "message": message}),
        ));
        let kind = format!("{kind}.{group}");
        Self::new(422, "Invalid", format!("{} {name:?} is invalid: {reasons}", kind.trim_end_matches('.')))
            .with_details(details)
    }
}

impl Resource {
    pub(super) fn not_found(&self, name: &str) -> Stop {
        self.refusal(404, "NotFound", name, format!("{self} {name:?} not found"))
    }

    pub(super) fn already_exists(&self, name: &str, is_being_deleted: bool) -> Stop {
        let prefix = if is_being_deleted { "object is being deleted: " } else { "" };
        self.refusal(409, "AlreadyExists", name, format!("{prefix}{self} {name:?} already exists"))
    }

    pub(super) fn conflict(&self, name: &str, cause: &str) -> Stop {
        self.refusal(
            409,
            "Conflict",
            name,
            format!("Operation cannot be fulfilled on {self} {name:?}: {cause}"),
        )
    }

    pub(super) fn forbidden(&self, name: &str, cause: &str) -> Stop {
        let object = if name.is_empty() { self.to_string() } else { format!("{self} {name:?}") };
        self.refusal(403, "Forbidden", name, format!("{object} is forbidden: {cause}"))
    }

    fn refusal(&self, code: u16, reason: &str, name: &str, message: String) -> Stop {
        Stop::new(code, reason, message).with_details(details(&self.group, &self.plural, name))
    }
}
