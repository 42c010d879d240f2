//! Parses the server's JSON into a [`Record`], in one pass that builds no tree and has no limit on nesting depth.

use std::{borrow::Cow, collections::VecDeque, sync::Arc};

use parking_lot::Mutex;
use serde::{
    Deserialize,
    de::{Error, IgnoredAny},
};
use serde_json::{Value, value::RawValue};

use super::{
    record::{ManagedFields, Record},
    text::Packer,
};
use crate::types::{ObjectKey, managers, marks};

/// How many distinct sets of our `managedFields` entries a parser remembers. The objects of a kind have few distinct
/// sets, so records share them.
const MAX_FIELD_SETS: usize = 16;

/// Parses the objects of one kind.
pub(crate) struct Parser {
    /// The prefix of this operator's field managers as it appears in JSON, including the opening quotation mark.
    ours: String,
    packer: Packer,
    field_sets: Mutex<VecDeque<Arc<[ManagedFields]>>>,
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

/// A string that borrows from the JSON if it can. serde borrows a `Cow` only as a direct field, not inside an `Option`.
#[derive(Default, Deserialize)]
pub(super) struct BorrowedStr<'a>(#[serde(borrow)] pub(super) Cow<'a, str>);

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ManagedFieldsEntry<'a> {
    #[serde(borrow)]
    manager: Cow<'a, str>,
    #[serde(borrow)]
    operation: Cow<'a, str>,
    #[serde(borrow)]
    subresource: Cow<'a, str>,
    #[serde(borrow)]
    api_version: Cow<'a, str>,
    #[serde(borrow)]
    fields_v1: Option<&'a RawValue>,
}

impl<'a> ManagedFieldsEntry<'a> {
    /// Splits `fieldsV1` into the text before the UID of the first owner reference, that UID, and the rest.
    fn around_owner_uid(&self) -> [&'a str; 3] {
        const BEFORE_THE_UID: &str = r#""f:ownerReferences":{"k:{\"uid\":\""#;
        let fields = self.fields_v1.map_or("", RawValue::get);
        let split = || {
            let start = self.subresource.is_empty().then(|| fields.find(BEFORE_THE_UID))??;
            let (before, rest) = fields.split_at(start + BEFORE_THE_UID.len());
            let (uid, after) = rest.split_at(rest.find('\\')?);
            Some([before, uid, after])
        };
        split().unwrap_or([fields, "", ""])
    }

    /// `fieldsV1` in two parts, between which `owner_uid` belongs. The second is absent if the entry lacks that UID.
    fn without(&self, owner_uid: Option<&str>) -> (&'a str, Option<&'a str>) {
        match owner_uid.map(|_| self.around_owner_uid()) {
            Some([before, uid, after]) if Some(uid) == owner_uid => (before, Some(after)),
            _ => (self.fields_v1.map_or("", RawValue::get), None),
        }
    }
}

impl Parser {
    pub(crate) fn new(operator: &str) -> Self {
        Self { ours: format!("\"{operator}/"), packer: Packer::default(), field_sets: Mutex::default() }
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
            None => json.to_owned(),
        };
        let ours = managed.filter(|managed| managed.contains(&self.ours));
        let entries: Option<Vec<ManagedFieldsEntry>> = ours.map(serde_json::from_str).transpose()?;
        let of_ours = entries.iter().flatten().filter(|entry| self.is_ours(entry));
        let owner_uid = of_ours.map(|entry| entry.around_owner_uid()[1]).find(|uid| !uid.is_empty());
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
            may_have_predecessor: entries.iter().flatten().any(|entry| self.may_be_predecessor(entry)),
            has_placeholder_status: entries
                .as_deref()
                .is_some_and(|entries| self.has_placeholder_status(entries)),
            managed: entries.map(|entries| self.ours_among(entries, owner_uid)),
            owner_uid: owner_uid.unwrap_or_default().into(),
        })
    }

    fn is_ours(&self, entry: &ManagedFieldsEntry) -> bool {
        entry.manager.starts_with(&self.ours[1..])
    }

    /// Whether `entry` may belong to a manager whose fields we take over: our own repair manager, `before-first-apply`,
    /// or an earlier controller. A controller that created a child before us owns the child's owner reference.
    fn may_be_predecessor(&self, entry: &ManagedFieldsEntry) -> bool {
        if self.is_ours(entry) {
            return entry.manager.ends_with(managers::REPAIR);
        }
        entry.manager == managers::BEFORE_FIRST_APPLY
            || entry.fields_v1.is_some_and(|fields| fields.get().contains("\"f:ownerReferences\""))
    }

    fn has_placeholder_status(&self, entries: &[ManagedFieldsEntry]) -> bool {
        let of_status = || entries.iter().filter(|entry| entry.subresource == "status");
        let has_placeholders = |entry: &ManagedFieldsEntry| {
            let fields: Value =
                entry.fields_v1.and_then(|fields| fields.get().parse().ok()).unwrap_or_default();
            let is_placeholder = |name: &String| match name.as_str() {
                "." | "f:conditions" => false,
                "f:observedGeneration" => !entry.manager.ends_with(managers::READY),
                _ => true,
            };
            fields["f:status"].as_object().is_some_and(|status| status.keys().any(is_placeholder))
        };
        let is_runtimes = |entry: &ManagedFieldsEntry| {
            self.is_ours(entry)
                && [managers::ERRORS, managers::READY].iter().any(|end| entry.manager.ends_with(end))
        };
        of_status().all(is_runtimes) && of_status().any(has_placeholders)
    }

    fn ours_among(
        &self,
        mut entries: Vec<ManagedFieldsEntry>,
        owner_uid: Option<&str>,
    ) -> Arc<[ManagedFields]> {
        entries.retain(|entry| {
            self.is_ours(entry) && matches!(&*entry.subresource, "" | "status") && entry.fields_v1.is_some()
        });
        let is_same = |(known, entry): (&ManagedFields, &ManagedFieldsEntry)| {
            *known.manager == *entry.manager
                && known.is_apply == (entry.operation == "Apply")
                && known.to_status == (entry.subresource == "status")
                && *known.api_version == *entry.api_version
                && entry.without(owner_uid)
                    == match known.owner_uid_at.and_then(|at| known.fields.split_at_checked(at)) {
                        Some((before, after)) => (before, Some(after)),
                        None => (&*known.fields, None),
                    }
        };
        let mut field_sets = self.field_sets.lock();
        if let Some(known) = field_sets
            .iter()
            .find(|known| known.len() == entries.len() && known.iter().zip(&entries).all(is_same))
        {
            return known.clone();
        }
        let field_set = Arc::from_iter(entries.into_iter().map(|entry| {
            let (before, after) = entry.without(owner_uid);
            ManagedFields {
                is_apply: entry.operation == "Apply",
                manager: entry.manager.into(),
                to_status: entry.subresource == "status",
                api_version: entry.api_version.into(),
                fields: [before, after.unwrap_or_default()].concat().into(),
                owner_uid_at: after.map(|_| before.len()),
                parsed: Default::default(),
            }
        }));
        field_sets.push_front(Arc::clone(&field_set));
        field_sets.truncate(MAX_FIELD_SETS);
        field_set
    }
}

/// Returns `json` without its `managedFields` member. `value` is that member's value, and must be a slice of `json`.
fn without_member(json: &str, value: &str) -> Option<String> {
    let (before, rest) = json.split_at_checked(value.as_ptr().addr().checked_sub(json.as_ptr().addr())?)?;
    let before = before
        .trim_ascii_end()
        .strip_suffix(':')?
        .trim_ascii_end()
        .strip_suffix("\"managedFields\"")?
        .trim_ascii_end();
    let after = rest.get(value.len()..)?.trim_ascii_start();
    Some(match before.strip_suffix(',') {
        Some(before) => [before, after].concat(),
        None => [before, after.strip_prefix(',').unwrap_or(after)].concat(),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_children_of_different_owners_share_their_managed_fields_and_each_gets_its_own_back() {
        let fields =
            |uid: &str| json!({"f:metadata": {"f:ownerReferences": {format!(r#"k:{{"uid":"{uid}"}}"#): {}}}});
        let parser = Parser::new("shop");
        let child = |uids: [&str; 2]| {
            let entries = uids.map(|uid| json!({"manager": "shop/orders", "fieldsV1": fields(uid)}));
            let record = parser
                .parse(&json!({"metadata": {"name": "a", "managedFields": entries}}).to_string())
                .unwrap();
            assert!(record.managed(false).map(|entry| json!(record.fields_of(entry))).eq(uids.map(fields)));
            record.managed.unwrap()
        };
        assert!(Arc::ptr_eq(&child(["first", "other"]), &child(["2nd", "other"])));
        assert!(!Arc::ptr_eq(&child(["first", "other"]), &child(["other", "other"])));
    }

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
