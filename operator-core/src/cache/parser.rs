//! Parses the server's JSON into a [`Record`], in one pass that builds no tree and has no limit on nesting depth.

use serde::{
    Deserialize,
    de::{Error, IgnoredAny},
};
use serde_json::value::RawValue;

use super::{
    managed_fields::{ManagedFieldsReader, OurManagedFields},
    record::Record,
    text::Packer,
};
use crate::types::{BorrowedStr, ObjectKey, marks};

/// Parses the objects of one kind.
pub(crate) struct Parser {
    packer: Packer,
    managed_fields: ManagedFieldsReader,
}

/// The parts of an object that are interpreted. Everything else is skipped.
#[derive(Deserialize)]
pub(crate) struct ObjectHead<'a> {
    #[serde(borrow)]
    metadata: Metadata<'a>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata<'a> {
    #[serde(borrow)]
    name: BorrowedStr<'a>,
    #[serde(borrow)]
    namespace: Option<BorrowedStr<'a>>,
    #[serde(borrow)]
    uid: Option<BorrowedStr<'a>>,
    #[serde(borrow)]
    resource_version: Option<BorrowedStr<'a>>,
    deletion_timestamp: Option<IgnoredAny>,
    #[serde(borrow)]
    finalizers: Option<&'a RawValue>,
    #[serde(borrow)]
    annotations: Option<&'a RawValue>,
    #[serde(borrow)]
    labels: Option<&'a RawValue>,
    #[serde(borrow)]
    managed_fields: Option<&'a RawValue>,
}

impl Parser {
    pub(crate) fn new(operator: &str) -> Self {
        Self { packer: Packer::default(), managed_fields: ManagedFieldsReader::new(operator) }
    }

    pub(crate) fn parse(&self, json: &str) -> serde_json::Result<Record> {
        self.record(json, serde_json::from_str(json)?)
    }

    /// Builds the record of `json`, from which the `ObjectHead` must have been parsed. Only this operator's entries of
    /// `managedFields` are kept.
    pub(crate) fn record(
        &self,
        json: &str,
        ObjectHead { metadata }: ObjectHead,
    ) -> serde_json::Result<Record> {
        let managed = metadata.managed_fields.map(RawValue::get);
        let text = match managed {
            Some(managed) => {
                without_member(json, managed).ok_or_else(|| Error::custom("managedFields is out of place"))?
            }
            None => [json, ""],
        };
        let OurManagedFields { managed, owner_uid, may_have_predecessor, has_placeholder_status } =
            self.managed_fields.read(managed.unwrap_or_default())?;
        Ok(Record {
            key: ObjectKey::new(metadata.namespace.as_ref().map(|namespace| &*namespace.0), &metadata.name.0),
            uid: metadata.uid.unwrap_or_default().0.into(),
            version: (*metadata.resource_version.unwrap_or_default().0).into(),
            deleting: metadata.deletion_timestamp.is_some(),
            orphans_children: metadata.deletion_timestamp.is_some()
                && metadata.finalizers.is_some_and(|names| names.get().contains("\"orphan\"")),
            may_have_finalizers: metadata.finalizers.is_some(),
            may_have_marks: metadata.annotations.is_some_and(|all| all.get().contains(marks::PREFIX)),
            labels: metadata.labels.map_or("", RawValue::get).into(),
            text: self.packer.pack(text),
            managed,
            owner_uid,
            may_have_predecessor,
            has_placeholder_status,
        })
    }
}

/// Returns `json` before and after its `managedFields` member. `value` is that member's value, and must be a slice of
/// `json`.
fn without_member<'a>(json: &'a str, value: &str) -> Option<[&'a str; 2]> {
    let (before, rest) = json.split_at_checked(value.as_ptr().addr().checked_sub(json.as_ptr().addr())?)?;
    let before = before
        .trim_ascii_end()
        .strip_suffix(':')?
        .trim_ascii_end()
        .strip_suffix("\"managedFields\"")?
        .trim_ascii_end();
    let after = rest.get(value.len()..)?.trim_ascii_start();
    Some(match before.strip_suffix(',') {
        Some(before) => [before, after],
        None => [before, after.strip_prefix(',').unwrap_or(after)],
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn only_the_operators_own_managed_fields_are_kept_wherever_they_stand() {
        let entry = |manager: &str| json!({"manager": manager, "operation": "Apply", "apiVersion": "v1", "fieldsV1": {"f:data": {}}});
        let managed = json!([entry("kubectl"), entry("shop/orders"), entry("shopping/orders")]);
        for metadata in [
            r#""name":"a","managedFields":*"#,
            r#" "managedFields" : * , "name" : "\u0061" "#,
            r#""uid":null,"managedFields":*,"name":"a""#,
        ] {
            let json = format!(
                r#"{{"data":{{"managedFields":1}},"metadata":{{{}}}}}"#,
                metadata.replace('*', &managed.to_string())
            );
            let (record, mut expected) =
                (Parser::new("shop").parse(&json).unwrap(), json.parse::<Value>().unwrap());
            expected["metadata"].as_object_mut().unwrap().remove("managedFields");
            assert_eq!((record.json().parse::<Value>().unwrap(), record.key.name()), (expected, "a"));
            assert!(record.applied_by("shop/orders", false).is_some() && record.managed.unwrap().len() == 1);
        }
    }
}
