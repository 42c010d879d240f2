//! Status conditions: the standard type, in a list that several controllers can share.

use std::borrow::Cow;

use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
    jiff::Timestamp,
};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

/// The longest message that Kubernetes allows in a condition.
const LONGEST_MESSAGE: usize = 32_768;

/// The transition time of a condition that has not been written yet. The status writer replaces it.
const UNSTAMPED: Time = Time(Timestamp::UNIX_EPOCH);
/// [`UNSTAMPED`] as it is serialized.
pub(crate) const UNSTAMPED_TEXT: &str = "1970-01-01T00:00:00Z";

/// The name of a list of conditions.
pub(crate) const CONDITIONS: &str = "conditions";
/// The field of a condition that gets the time when the status is written.
pub(crate) const TIME: &str = "lastTransitionTime";
/// The field that gets the generation of the object then.
pub(crate) const GENERATION: &str = "observedGeneration";

/// Whether a map in a status is a condition.
pub(crate) fn is_condition(members: &Map<String, Value>) -> bool {
    [TIME, "type", "status"].iter().all(|name| members.contains_key(*name))
}

/// The `conditions` of a status.
///
/// The schema is a map list keyed on `type`, so a controller that writes one condition leaves the other conditions
/// alone. When a [`StatusWriter`](crate::StatusWriter) writes the conditions, anywhere in a status, it fills in
/// `observedGeneration`, and changes `lastTransitionTime` only if the condition's status has changed.
///
/// Give the field `#[serde(default)]`, so that a status with no conditions decodes.
///
/// ```
/// use operator_core::Conditions;
///
/// let conditions = Conditions::new().with("Ready", false, "PoolFull", "every address is taken");
/// assert!(!conditions.is_true("Ready"));
/// assert_eq!(conditions.get("Ready").map(|ready| ready.reason.as_str()), Some("PoolFull"));
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Conditions(#[serde(deserialize_with = "with_optional_fields")] Vec<Condition>);

/// Decodes conditions as many CRDs allow them, with only a type and a status.
fn with_optional_fields<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Condition>, D::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct StoredCondition {
        r#type: Option<String>,
        status: Option<String>,
        reason: Option<String>,
        message: Option<String>,
        last_transition_time: Option<Time>,
        observed_generation: Option<i64>,
    }
    let complete = |stored: StoredCondition| Condition {
        type_: stored.r#type.unwrap_or_default(),
        status: stored.status.unwrap_or_default(),
        reason: stored.reason.unwrap_or_default(),
        message: stored.message.unwrap_or_default(),
        last_transition_time: stored.last_transition_time.unwrap_or(UNSTAMPED),
        observed_generation: stored.observed_generation,
    };
    Ok(Vec::deserialize(deserializer)?.into_iter().map(complete).collect())
}

impl Conditions {
    /// Creates an empty list of conditions.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a condition, or replaces the existing condition of the same type.
    ///
    /// `status` is `true`, `false`, or `None` for `Unknown`. `reason` is one CamelCase word.
    #[must_use]
    pub fn with(
        mut self,
        type_: impl Into<String>,
        status: impl Into<Option<bool>>,
        reason: impl Into<String>,
        message: impl Into<String>,
    ) -> Self {
        let mut message: String = message.into();
        message.truncate(message.floor_char_boundary(LONGEST_MESSAGE));
        let status = match status.into() {
            Some(true) => "True",
            Some(false) => "False",
            None => "Unknown",
        };
        let condition = Condition {
            type_: type_.into(),
            status: status.into(),
            reason: reason.into(),
            message,
            last_transition_time: UNSTAMPED,
            observed_generation: None,
        };
        match self.0.iter_mut().find(|old| old.type_ == condition.type_) {
            Some(old) => *old = condition,
            None => self.0.push(condition),
        }
        self
    }

    /// The condition of that type.
    pub fn get(&self, type_: &str) -> Option<&Condition> {
        self.iter().find(|condition| condition.type_ == type_)
    }

    /// Whether the condition of that type is there and `True`.
    pub fn is_true(&self, type_: &str) -> bool {
        self.get(type_).is_some_and(|condition| condition.status == "True")
    }

    /// Every condition.
    pub fn iter(&self) -> impl Iterator<Item = &Condition> {
        self.0.iter()
    }

    /// Whether there is no condition.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// Converts to a plain list, for a status type from another project. A `StatusWriter` still fills in
/// `observedGeneration` and `lastTransitionTime`.
impl From<Conditions> for Vec<Condition> {
    fn from(conditions: Conditions) -> Self {
        conditions.0
    }
}

impl JsonSchema for Conditions {
    fn schema_name() -> Cow<'static, str> {
        "Conditions".into()
    }

    fn inline_schema() -> bool {
        true
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "type": "array",
            "x-kubernetes-list-type": "map",
            "x-kubernetes-list-map-keys": ["type"],
            "items": {
                "type": "object",
                "required": ["lastTransitionTime", "message", "reason", "status", "type"],
                "properties": {
                    "lastTransitionTime": { "type": "string", "format": "date-time" },
                    "message": { "type": "string", "maxLength": LONGEST_MESSAGE },
                    "observedGeneration": { "type": "integer", "format": "int64", "minimum": 0 },
                    "reason": { "type": "string", "minLength": 1, "maxLength": 1024 },
                    "status": { "type": "string", "enum": ["True", "False", "Unknown"] },
                    "type": { "type": "string", "minLength": 1, "maxLength": 316 },
                },
            },
        })
    }
}
