//! Stores the objects of a harness, and every change to them.
//!
//! The table stores each write as it was sent, so that the operator's caches have something to read. Of the API
//! server's rules, it implements only the ones that the framework depends on: UIDs, resource versions, generations,
//! field ownership, and deletion with finalizers.

use std::collections::BTreeMap;

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::merge;
use crate::naming::{self, Address, text_at};

/// One entry of `managedFields`.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Manager {
    pub(super) name: String,
    pub(super) to_status: bool,
    pub(super) is_apply: bool,
}

#[derive(Clone, Default)]
struct Row {
    object: Value,
    /// What each manager owns, with the values that it set.
    applied: BTreeMap<Manager, Value>,
}

pub(super) struct Change {
    pub(super) version: u64,
    pub(super) address: Address,
    pub(super) old: Option<Value>,
    pub(super) new: Option<Value>,
}

pub(super) enum Edit {
    Apply(Manager, Value),
    Merge(Manager, Value),
    Replace(Manager, Value),
    Delete,
}

pub(super) struct Table {
    rows: BTreeMap<Address, Row>,
    pub(super) changes: Vec<Change>,
    /// Signals the open watches on each change.
    pub(super) news: watch::Sender<()>,
    /// The current time on the harness's clock.
    pub(super) now: Timestamp,
}

/// The resource version of the empty table. Each change adds one.
const FIRST_VERSION: u64 = 2;

impl Table {
    pub(super) fn new() -> Self {
        let (rows, changes, news) = Default::default();
        // Timestamps in objects have whole seconds, so the clock starts on a whole second.
        let now = Timestamp::from_second(Timestamp::now().as_second()).unwrap_or_default();
        Self { rows, changes, news, now }
    }

    pub(super) fn version(&self) -> u64 {
        FIRST_VERSION + self.changes.len() as u64
    }

    pub(super) fn get(&self, address: &Address) -> Option<&Value> {
        self.rows.get(address).map(|row| &row.object)
    }

    pub(super) fn objects(&self) -> impl Iterator<Item = (&Address, &Value)> {
        self.rows.iter().map(|(address, row)| (address, &row.object))
    }

    /// Applies `edit`, and returns the resulting object. If the edit removes the object, returns its last state.
    pub(super) fn edit(&mut self, address: &Address, edit: Edit) -> Value {
        let row = self.edited(address, edit);
        let old = self.rows.remove(address);
        self.commit(address, old, row)
    }

    /// The object as `edit` would leave it.
    pub(super) fn dry_run(&self, address: &Address, edit: Edit) -> Value {
        self.edited(address, edit).object
    }

    fn edited(&self, address: &Address, mut edit: Edit) -> Row {
        if let Edit::Apply(_, Value::Object(body))
        | Edit::Merge(_, Value::Object(body))
        | Edit::Replace(_, Value::Object(body)) = &mut edit
            && (&*address.group, &*address.plural) == ("", "secrets")
        {
            operator_core::inspection::fold_string_data(body);
        }
        let old = self.rows.get(address);
        let mut row = old.cloned().unwrap_or_else(|| self.new_row(address));
        let (is_deletion, stamp) = (matches!(edit, Edit::Delete), self.timestamp());
        let identity = row.object["metadata"].clone();
        match edit {
            Edit::Apply(manager, body) => row.apply(manager, body),
            Edit::Merge(manager, patch) => {
                let mut object = row.object.clone();
                json_patch::merge(&mut object, &patch);
                row.update(manager, object);
            }
            Edit::Replace(manager, object) => row.update(manager, object),
            Edit::Delete => {}
        }
        let is_new = old.is_none();
        let metadata = &mut row.object["metadata"];
        for name in [
            "name",
            "namespace",
            "uid",
            "resourceVersion",
            "generation",
            "creationTimestamp",
            "deletionTimestamp",
        ] {
            // A write cannot change these fields. But a test may create an object with its own `creationTimestamp`, or
            // apply an object that has a `deletionTimestamp`.
            if let Some(value) = identity
                .get(name)
                .filter(|_| !(is_new && name == "creationTimestamp" && metadata.get(name).is_some()))
            {
                metadata[name] = value.clone();
            }
        }
        if is_deletion && metadata.get("deletionTimestamp").is_none() {
            metadata["deletionTimestamp"] = stamp;
        }
        row.object["metadata"]["managedFields"] = row.managed_fields();
        row
    }

    fn commit(&mut self, address: &Address, old: Option<Row>, mut row: Row) -> Value {
        let old = old.map(|old| old.object);
        let is_deleting = |object: &Value| object["metadata"].get("deletionTimestamp").is_some();
        let is_gone = is_deleting(&row.object)
            && row.object["metadata"]["finalizers"].as_array().is_none_or(Vec::is_empty);
        if old.as_ref() != Some(&row.object) {
            let version = self.version() + 1;
            let intent = |object: &Value| {
                let members = object.as_object().into_iter().flatten();
                (
                    is_deleting(object),
                    Vec::from_iter(
                        members
                            .filter(|(name, _)| !matches!(name.as_str(), "metadata" | "status"))
                            .map(|(name, value)| (name.clone(), value.clone())),
                    ),
                )
            };
            if old.as_ref().is_some_and(|old| intent(old) != intent(&row.object)) && !is_gone {
                row.object["metadata"]["generation"] =
                    json!(row.object["metadata"]["generation"].as_u64().unwrap_or(0) + 1);
            }
            // As on a real API server, the reply to a write that removes the object shows the previous resource
            // version.
            if !is_gone {
                row.object["metadata"]["resourceVersion"] = json!(version.to_string());
            }
            self.changes.push(Change {
                version,
                address: address.clone(),
                old,
                new: (!is_gone).then(|| row.object.clone()),
            });
            self.news.send_replace(());
        }
        let object = row.object.clone();
        self.rows.extend((!is_gone).then(|| (address.clone(), row)));
        object
    }

    fn new_row(&self, Address { namespace, name, .. }: &Address) -> Row {
        let mut metadata = json!({
            "name": name, "namespace": namespace, "generation": 1,
            "uid": format!("00000000-0000-4000-8000-{:012}", self.version()),
            "creationTimestamp": self.timestamp(),
        });
        merge::drop_nulls(&mut metadata);
        Row { object: json!({"metadata": metadata}), applied: BTreeMap::new() }
    }

    fn timestamp(&self) -> Value {
        json!(Time(self.now))
    }

    /// Whether the UID and the resource version in a request's `guards` match the stored object. A field that `guards`
    /// lacks is not compared.
    pub(super) fn is_as_expected(&self, address: &Address, guards: &Value) -> bool {
        let expected = ["/uid", "/resourceVersion"].map(|pointer| text_at(guards, pointer));
        match self.get(address) {
            Some(object) => expected
                .iter()
                .zip(naming::stamp(object))
                .all(|(expected, found)| expected.is_empty() || *expected == found),
            None => expected[0].is_empty(),
        }
    }
}

impl Row {
    fn apply(&mut self, manager: Manager, mut body: Value) {
        for name in ["apiVersion", "kind"] {
            self.object[name] = body[name].take();
        }
        let new = merge::fields_of(body);
        let old = self.applied.remove(&manager).unwrap_or_default();
        merge::apply(&mut self.object, &old, &new, &Vec::from_iter(self.applied.values()));
        self.applied.values_mut().for_each(|fields| merge::cede(fields, &new));
        self.applied.retain(|_, fields| *fields != json!({}));
        self.applied.extend((new != json!({})).then_some((manager, new)));
    }

    /// Stores the result of any write other than an apply. `manager` takes over the fields that the write changes.
    fn update(&mut self, manager: Manager, object: Value) {
        let changed = merge::fields_of(merge::changes(&self.object, &object));
        self.applied.values_mut().for_each(|fields| merge::keep_unchanged(fields, &object));
        merge::apply(self.applied.entry(manager).or_insert(json!({})), &json!({}), &changed, &[]);
        self.applied.retain(|_, fields| *fields != json!({}));
        self.object = object;
    }

    fn managed_fields(&self) -> Value {
        let entry = |(Manager { name, to_status, is_apply }, fields): (&Manager, &Value)| {
            json!({
                "manager": name, "operation": if *is_apply { "Apply" } else { "Update" }, "apiVersion": self.object["apiVersion"],
                "subresource": if *to_status { "status" } else { "" }, "fieldsType": "FieldsV1", "fieldsV1": merge::ownership(fields),
            })
        };
        self.applied.iter().map(entry).collect()
    }
}
