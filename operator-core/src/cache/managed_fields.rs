//! Reads an object's `managedFields`, and keeps only what concerns this operator.

use std::{
    borrow::Cow,
    collections::VecDeque,
    sync::{Arc, LazyLock},
};

use memchr::memmem::Finder;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use super::record::ManagedFields;
use crate::types::managers;

/// How many distinct sets of our `managedFields` entries a reader remembers. The objects of a kind have few distinct
/// sets, so records share them.
const MAX_FIELD_SETS: usize = 16;

/// What a [`Record`](super::Record) keeps of `managedFields`. Its fields are described there.
#[derive(Clone, Default)]
pub(super) struct OurManagedFields {
    pub(super) managed: Option<Arc<[ManagedFields]>>,
    pub(super) owner_uid: Box<str>,
    pub(super) may_have_predecessor: bool,
    pub(super) has_placeholder_status: bool,
}

/// Reads the `managedFields` of the objects of one kind.
pub(super) struct ManagedFieldsReader {
    /// The prefix of this operator's field managers as it appears in JSON, including the opening quotation mark.
    ours: String,
    field_sets: Mutex<VecDeque<Arc<[ManagedFields]>>>,
    /// The JSON that was parsed last, and the result. The next object in a list often differs only in its times.
    last: Mutex<(String, OurManagedFields)>,
}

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

impl ManagedFieldsReader {
    pub(super) fn new(operator: &str) -> Self {
        Self { ours: format!("\"{operator}/"), field_sets: Mutex::default(), last: Mutex::default() }
    }

    pub(super) fn read(&self, json: &str) -> serde_json::Result<OurManagedFields> {
        if !json.contains(&self.ours) {
            return Ok(OurManagedFields::default());
        }
        let mut last = self.last.lock();
        if !differ_only_in_times(last.0.as_bytes(), json.as_bytes()) {
            last.1 = self.interpret(serde_json::from_str(json)?);
            json.clone_into(&mut last.0);
        }
        Ok(last.1.clone())
    }

    fn interpret(&self, entries: Vec<ManagedFieldsEntry>) -> OurManagedFields {
        let ours = entries.iter().filter(|entry| self.is_ours(entry));
        let owner_uid = ours.map(|entry| entry.around_owner_uid()[1]).find(|uid| !uid.is_empty());
        OurManagedFields {
            owner_uid: owner_uid.unwrap_or_default().into(),
            may_have_predecessor: entries.iter().any(|entry| self.may_be_predecessor(entry)),
            has_placeholder_status: self.has_placeholder_status(&entries),
            managed: Some(self.ours_among(entries, owner_uid)),
        }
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

/// Whether two lists of entries are the same JSON, but for the value of each entry's `time`.
fn differ_only_in_times(mut first: &[u8], mut second: &[u8]) -> bool {
    static TIME: LazyLock<Finder> = LazyLock::new(|| Finder::new(r#","time":""#));
    fn after_the_string(json: &[u8]) -> &[u8] {
        memchr::memchr(b'"', json).map_or(&[], |end| &json[end..])
    }
    while let Some(start) = TIME.find(first) {
        let (head, rest) = first.split_at(start + TIME.needle().len());
        let Some(other_rest) = second.strip_prefix(head) else { return false };
        (first, second) = (after_the_string(rest), after_the_string(other_rest));
    }
    first == second
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::cache::parser::Parser;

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
        // So many that their parsed fields are kept.
        let children = Vec::from_iter((0..40).map(|number| child([&number.to_string(), "other"])));
        assert!(children.iter().all(|fields| Arc::ptr_eq(fields, &children[0])));
        assert!(!Arc::ptr_eq(&child(["first", "other"]), &child(["other", "other"])));
    }

    #[test]
    fn entries_are_read_again_if_anything_but_a_time_has_changed() {
        let entries = |time: &str, field: &str| {
            format!(
                r#"[{{"manager":"shop/a","time":"{time}","fieldsV1":{{"{field}":{{}}}},"time":"{time}"}}]"#
            )
        };
        let is_same = |other: String| differ_only_in_times(entries("1", "f:a").as_bytes(), other.as_bytes());
        assert!(is_same(entries("22", "f:a")));
        assert!(!is_same(entries("1", "f:b")) && !is_same(entries("1", "f:a").replace(']', ",{}]")));
    }
}
