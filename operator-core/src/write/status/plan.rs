//! Plans the write that gives one version of an object the desired status. Nothing here makes a request.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Map, Value, json};

use super::{
    StatusWrite,
    conditions::Stamper,
    shared_lists::{Sharing, only_our_entries},
};
use crate::{
    cache::Record,
    client::body,
    diff::{
        Difference, FieldPath, FieldSet, KindSchema, Mismatch, PathElement, Schema,
        compare::{compare, compare_values, empties_a_collection},
        merge,
    },
    types::{Digest, conditions::CONDITIONS, managers},
    write::{nulls::add_required_nulls, target::Target},
};

/// What this operator's managers own in one object's status.
pub(super) struct StatusFields {
    /// The fields that we own by apply.
    pub(super) applied: FieldSet,
    /// The fields that we own by apply, or by a patch that held no other controller's entries in a shared list.
    pub(super) unshared: FieldSet,
    /// The fields that we own by any apply or patch.
    pub(super) owned: FieldSet,
    /// The fields of all the operator's managers. They show how some of the lists merge.
    pub(super) of_operator: FieldSet,
}

impl StatusFields {
    pub(super) fn of(target: &Target, record: &Record) -> Self {
        let applied = target.applied_fields(record, true);
        let (mut unshared, mut owned, mut of_operator) = (applied.clone(), applied.clone(), applied.clone());
        let entries = record.managed(true).filter(|entry| *entry.api_version == *target.kind.api_version);
        for entry in entries.filter(|entry| !entry.is_apply || *entry.manager != *target.manager) {
            let fields = record.fields_of(entry);
            match entry.manager.strip_prefix(&*target.manager) {
                Some("") => [&mut unshared, &mut owned].into_iter().for_each(|set| set.add(&fields)),
                Some(managers::SHARED) => owned.add(&fields),
                _ => {}
            }
            of_operator.add(&fields);
        }
        Self { applied, unshared, owned, of_operator }
    }

    /// For the manager that shows errors: the names of the required status fields that it has filled in.
    pub(super) fn placeholders(&self) -> impl Iterator<Item = &str> {
        self.owned
            .field("status")
            .into_iter()
            .flat_map(FieldSet::field_names)
            .filter(|name| *name != CONDITIONS)
    }
}

pub(super) struct Planner<'a> {
    pub(super) write: &'a StatusWrite<'a>,
    pub(super) fields: StatusFields,
    /// What all other managers own, if the object was read live.
    pub(super) others: Option<&'a FieldSet>,
    pub(super) schema: Option<&'a KindSchema>,
    /// The conditions that we last set in atomic lists.
    pub(super) earlier_conditions: Vec<Digest>,
    /// Whether any atomic list may be shared, as on a custom kind that another project defines.
    pub(super) guards_every_list: bool,
    /// Whether any change must go as a JSON Patch: an apply cannot be guarded, or has been refused.
    pub(super) cannot_apply: bool,
    pub(super) now: Time,
}

pub(super) enum Obstacle {
    /// The plan depends on the kind's schema, which has to be read first.
    UnknownSchema,
    /// The write would drop others' entries from this list.
    ForeignEntries(FieldPath),
    /// The kind's status has no place for a hook's error.
    NoConditions,
}

pub(super) struct StatusPlan {
    pub(super) stored: Value,
    /// An object with only our part of the status, or with none.
    pub(super) desired: Value,
    /// The whole object afterwards, if the write is to go as a JSON Patch.
    pub(super) patched: Option<Value>,
    pub(super) differences: Vec<Difference>,
    /// The conditions that we set in lists that may be atomic.
    pub(super) conditions: Vec<Digest>,
    pub(super) has_other_conditions_than_before: bool,
    pub(super) patch_removes_a_field: bool,
    /// Whether a list holds other controllers' entries, by a rule of the hook's.
    pub(super) shares_by_rule: bool,
    /// Whether the schema has made us add or leave out a field.
    pub(super) is_fitted: bool,
    owned: FieldSet,
}

impl Planner<'_> {
    /// `stored` is the object. Its status alone is enough, unless the plan is to be sent as a JSON Patch.
    pub(super) fn plan(self, stored: Value) -> Result<StatusPlan, Obstacle> {
        let (root, path) = (self.schema.map(KindSchema::root), FieldPath::of_fields(["status"]));
        let (mut status, mut is_fitted) =
            self.stamped(&stored["status"], root.map(|root| root.field("status")))?;
        let object_with = |status: Map<String, Value>| Value::from_iter([("status", status)]);
        let mut desired = if status.is_empty() { json!({}) } else { object_with(status.clone()) };
        let is_custom = !self.write.target.kind.is_built_in();
        if let Some(root) = root.filter(|_| is_custom && !self.write.is_partial)
            && add_required_nulls(&mut desired, &stored, &self.fields.owned, root, |path| {
                path.is_under("status")
            })
        {
            (status, is_fitted) = (body::into_fields(desired["status"].clone()), true);
        }
        let mut sharing = Sharing::new(&self);
        sharing.keep_others_entries(&path, &mut status, &stored["status"])?;

        let StatusFields { applied, owned, of_operator, .. } = &self.fields;
        let mut differences = compare(&desired, &stored, applied);
        differences.retain(|found| !self.is_pruned(found));
        // Only the schema shows whether a stored null is a required one.
        if is_custom && root.is_none() && differences.iter().any(|found| found.stored == Some(Value::Null)) {
            return Err(Obstacle::UnknownSchema);
        }
        let with_others = object_with(status);
        let removes_a_field = || {
            let differences = compare(&with_others, &stored, owned);
            differences.iter().any(|found| found.mismatch == Mismatch::Unwanted && found.stored.is_some())
        };
        // An apply cannot remove a field that one of our patches has set.
        let was_patched = owned != applied;
        let needs_patch = !sharing.lists.is_empty()
            || (was_patched && removes_a_field())
            || (is_custom && empties_a_collection(&desired, &differences))
            || (self.cannot_apply && !differences.is_empty());
        let mut patched = None;
        if needs_patch {
            let schema = root.ok_or(Obstacle::UnknownSchema)?;
            let others = self.others.unwrap_or(FieldSet::EMPTY);
            let merged =
                patched.insert(merge::apply(&stored, &with_others, owned, others, of_operator, schema));
            sharing.lists.iter().for_each(|(path, items)| path.set(merged, items.clone().into()));
            differences = compare_values(merged, &stored);
        } else if was_patched && compare(&desired, &stored, owned).is_empty() {
            // Moving a field from our patch's `managedFields` entry to our apply's entry is not worth a write.
            differences.clear();
        }
        if desired.get("status").is_none() && patched.is_some() {
            desired["status"] = json!({});
        }
        Ok(StatusPlan {
            patch_removes_a_field: patched.is_some() && removes_a_field(),
            has_other_conditions_than_before: sharing.conditions != self.earlier_conditions,
            shares_by_rule: sharing.shares_by_rule,
            conditions: sharing.conditions,
            stored,
            desired,
            patched,
            differences,
            is_fitted,
            owned: self.fields.owned,
        })
    }

    /// Whether the difference is a field that the server has pruned, and still lists as ours. Giving up such a field is
    /// not worth a write.
    fn is_pruned(&self, difference: &Difference) -> bool {
        let is_unknown_field = || match (self.schema, difference.path.split_last()) {
            (Some(schema), Some((parent, PathElement::Field(name)))) => {
                schema.root().at(&parent).lacks_field(name)
            }
            _ => false,
        };
        difference.mismatch == Mismatch::Unwanted && difference.stored.is_none() && is_unknown_field()
    }

    /// The hook's status with its conditions stamped, and whether the schema has changed anything in it.
    fn stamped(
        &self,
        stored: &Value,
        schema: Option<Schema>,
    ) -> Result<(Map<String, Value>, bool), Obstacle> {
        let StatusWrite { status, generation, shared_lists, is_partial, .. } = self.write;
        if *is_partial && schema.is_some_and(|schema| schema.lacks_field(CONDITIONS)) {
            return Err(Obstacle::NoConditions);
        }
        let (mut status, known) =
            (body::into_fields(status.clone()), self.fields.of_operator.field("status"));
        let mut stamper = Stamper::new(&self.now, *generation);
        stamper.stamp_members(&mut status, &only_our_entries(stored, shared_lists), known, schema);
        if schema.is_none()
            && (stamper.may_lack_generation || (stamper.has_stamped && self.write.target.kind.is_built_in()))
        {
            return Err(Obstacle::UnknownSchema);
        }
        let mut is_fitted = stamper.has_left_out_a_field;
        let is_required =
            |name| schema.is_some_and(|schema| schema.required().any(|required| required == name));
        // Sending an empty list of conditions would make us its owner, so it is left out unless the schema requires it.
        if status.get(CONDITIONS).is_some_and(|list| *list == json!([])) {
            match is_required(CONDITIONS) {
                true => is_fitted = true,
                false => drop(status.remove(CONDITIONS)),
            }
        }
        // If the object has no status and the controller has no entry to add to a shared list, write nothing.
        let is_empty_share = |(name, list): (&String, &Value)| {
            *list == json!([]) && shared_lists.iter().any(|rule| rule.names == [name.as_str()])
        };
        if stored.is_null() && status.iter().all(is_empty_share) {
            status.clear();
        }
        if *is_partial {
            for (name, placeholder) in
                self.fields.placeholders().filter_map(|name| Some((name, stored.get(name)?)))
            {
                status.entry(name).or_insert_with(|| placeholder.clone());
            }
            for (name, schema) in
                schema.iter().flat_map(|schema| schema.required().map(|name| (name, schema.field(name))))
            {
                if stored.get(name).is_none() && !status.contains_key(name) {
                    status.insert(name.into(), schema.least_value());
                    is_fitted = true;
                }
            }
        }
        Ok((status, is_fitted))
    }
}

impl StatusPlan {
    /// The fields that we own or are about to set.
    pub(super) fn affected_fields(&self, schema: Option<&KindSchema>) -> FieldSet {
        let mut fields = fields_in(&self.desired, "", schema.unwrap_or(&KindSchema::default()).root());
        fields.add(&self.owned);
        fields
    }
}

/// The fields of `value`, which is called `name` in its parent. An item of a list counts whole.
fn fields_in(value: &Value, name: &str, schema: Schema) -> FieldSet {
    let keys = schema.list_keys().or_else(|| (name == CONDITIONS).then(|| vec!["type".into()]));
    match (value, keys) {
        (Value::Object(members), _) => members
            .iter()
            .map(|(name, member)| (PathElement::field(name), fields_in(member, name, schema.field(name))))
            .collect(),
        (Value::Array(items), Some(keys)) => {
            items.iter().map(|item| (schema.element_of(item, &keys), FieldSet::default())).collect()
        }
        _ => FieldSet::default(),
    }
}
