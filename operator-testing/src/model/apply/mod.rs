//! The field manager, which performs server-side apply and keeps `managedFields` for every write.

mod field_set;
mod typed;

use std::{borrow::Cow, collections::BTreeMap, sync::LazyLock};

use serde_json::{Value, json};

use self::{field_set::FieldSet, typed::Difference};
use super::{
    Exchange,
    metadata::set,
    refusal::{Outcome, Stop},
    resources::Resource,
};
use crate::naming::text_at;

/// The paths that no manager ever owns.
static UNOWNED: LazyLock<FieldSet> = LazyLock::new(|| {
    let paths = "apiVersion kind metadata metadata.name metadata.namespace metadata.creationTimestamp metadata.selfLink \
        metadata.uid metadata.generation metadata.managedFields metadata.resourceVersion";
    FieldSet::of_paths(paths.split_whitespace())
});

/// The API server merges the oldest entries once more than this many are from updates.
const MOST_UPDATERS: usize = 10;

#[derive(Clone)]
struct Entry {
    manager: String,
    is_apply: bool,
    subresource: String,
    api_version: String,
    time: Value,
    fields: FieldSet,
}

impl Entry {
    /// An updater has an entry for each API version that it has used, and an applier has only one.
    fn is_same_manager(&self, other: &Self) -> bool {
        (&self.manager, self.is_apply, &self.subresource)
            == (&other.manager, other.is_apply, &other.subresource)
            && (self.is_apply || self.api_version == other.api_version)
    }
}

fn read_entries(entries: &Value) -> Vec<Entry> {
    let entries = entries.as_array().into_iter().flatten().map(|entry| {
        let is_sound = matches!(text_at(entry, "/operation"), "Apply" | "Update")
            && entry["fieldsType"] == "FieldsV1"
            && entry["apiVersion"].is_string();
        is_sound.then(|| Entry {
            manager: text_at(entry, "/manager").into(),
            is_apply: entry["operation"] == "Apply",
            subresource: text_at(entry, "/subresource").into(),
            api_version: text_at(entry, "/apiVersion").into(),
            time: entry["time"].clone(),
            fields: FieldSet::from_json(&entry["fieldsV1"]),
        })
    });
    entries.collect::<Option<_>>().unwrap_or_default()
}

fn write_entries(object: &mut Value, mut entries: Vec<Entry>) -> Outcome<()> {
    entries.retain(|entry| !entry.fields.is_empty());
    if entries.iter().filter(|entry| !entry.is_apply).count() > MOST_UPDATERS {
        return Err(Stop::NotModelled(format!("more than {MOST_UPDATERS} managers that update one object")));
    }
    entries.sort_by_cached_key(|Entry { is_apply, time, manager, api_version, subresource, .. }| {
        (!is_apply, [text_at(time, ""), manager, api_version, subresource].map(str::to_owned))
    });
    let entries = Vec::from_iter(entries.into_iter().map(|entry| {
        let mut json = json!({
            "manager": entry.manager, "operation": if entry.is_apply { "Apply" } else { "Update" },
            "apiVersion": entry.api_version, "fieldsType": "FieldsV1",
        });
        json["fieldsV1"] = entry.fields.to_json();
        set(&mut json, "time", entry.time);
        set(&mut json, "subresource", Some(entry.subresource).filter(|name| !name.is_empty()).into());
        json
    }));
    set(&mut object["metadata"], "managedFields", Some(entries).filter(|entries| !entries.is_empty()).into());
    Ok(())
}

/// Splits an object into its `managedFields` and the rest.
fn take_entries(object: &mut Value) -> Value {
    object["metadata"]
        .as_object_mut()
        .and_then(|metadata| metadata.remove("managedFields"))
        .unwrap_or_default()
}

impl Exchange<'_> {
    /// Records in `new` that this request's manager owns what it has changed from `live`.
    pub(super) fn track_update(&self, live: &Value, new: &mut Value) -> Outcome<()> {
        let sent = take_entries(new);
        let is_reset = sent == json!([{}]);
        let mut entries = if self.request.is_for_status() { Vec::new() } else { read_entries(&sent) };
        if entries.is_empty() && (!is_reset || self.request.is_for_status()) {
            entries = read_entries(&live["metadata"]["managedFields"]);
        }
        // An object whose entries were cleared is not tracked again until someone applies it.
        if !entries.is_empty() || live["metadata"]["uid"].is_null() {
            // The Go struct of a built-in kind always fits.
            let fits = self.resource.crd.iter().try_for_each(|_| self.check_fit("new", new, self.resource));
            match fits.and_then(|()| {
                self.add_update(&mut entries, self.entry(self.request.manager(), false), live, new)
            }) {
                // The API server does not fail an update that it cannot track. It clears the entries.
                Err(Stop::Refused(_)) => entries.clear(),
                tracked => tracked?,
            }
        }
        write_entries(new, entries)
    }

    /// Returns what `live` becomes if this request's manager applies `applied`.
    pub(super) fn apply(&self, live: &Value, applied: &Value) -> Outcome<Value> {
        let (resource, mut live) = (self.resource, live.clone());
        if applied["apiVersion"] != *resource.api_version {
            return Err(Stop::bad_request(format!(
                "Incorrect version specified in apply patch: {}",
                applied["apiVersion"]
            )));
        } else if !applied["metadata"]["managedFields"].is_null() {
            return Err(Stop::bad_request("metadata.managedFields must be nil"));
        } else if applied["kind"] != *resource.kind {
            return Err(Stop::bad_request(format!("invalid object type: {}", applied["kind"])));
        }
        let mut entries = read_entries(&take_entries(&mut live));
        self.check_fit("patch", applied, resource).and_then(|()| self.check_fit("live", &live, resource))?;
        if entries.is_empty() {
            self.add_update(
                &mut entries,
                self.entry("before-first-apply", false),
                &resource.empty_object(),
                &live,
            )?;
        }
        let mut ours = self.entry(self.request.manager(), true);
        let last = entries.extract_if(.., |entry| entry.is_same_manager(&ours)).next();
        ours.fields = typed::fields_of(&resource.schema, applied);
        ours.fields.remove_trees(&self.reset_fields());
        let mut merged = typed::merge(&resource.schema, &live, applied);
        if let Some(last) = &last {
            merged = self.prune(merged, last, entries.iter().chain([&ours]))?;
        }
        let (_, conflicts) = self.take_changed_fields(&mut entries, &live, &merged)?;
        if !conflicts.is_empty() && self.request.parameter("force") != "true" {
            return Err(conflict(&conflicts));
        }
        if merged == live {
            ours.time = last.map(|last| last.time).unwrap_or_default();
        }
        ours.fields.remove(&UNOWNED);
        entries.push(ours);
        write_entries(&mut merged, entries).map(|()| merged)
    }

    /// Fails if `object` does not fit the schema. `role` names it. Only a live or a new object may repeat a list's key.
    fn check_fit(&self, role: &str, object: &Value, version: &Resource) -> Outcome<()> {
        let (Resource { api_version, kind, schema, .. }, mut misfits) = (version, Vec::new());
        typed::misfits(schema, object, "", !matches!(role, "live" | "new"), &mut misfits);
        let refusal = || {
            let object = format!("{}; {api_version}, Kind={kind}", self.address().key());
            Stop::new(
                500,
                "",
                format!("failed to create typed {role} object ({object}): {}", misfits.join(", ")),
            )
        };
        misfits.is_empty().then_some(()).ok_or_else(refusal)
    }

    fn in_version<'o>(&self, object: &'o Value, version: &Resource) -> Outcome<Cow<'o, Value>> {
        let converted = self.convert_unpruned(object, version)?;
        if let Cow::Owned(converted) = &converted {
            self.check_fit("converted", converted, version)?;
        }
        Ok(converted)
    }

    fn entry(&self, manager: &str, is_apply: bool) -> Entry {
        Entry {
            manager: manager.into(),
            is_apply,
            subresource: self.request.info.subresource.clone().unwrap_or_default(),
            api_version: self.resource.api_version.clone(),
            time: self.request.timestamp(),
            fields: FieldSet::default(),
        }
    }

    /// The fields that this request cannot change, and that its manager therefore does not get.
    fn reset_fields(&self) -> FieldSet {
        FieldSet::of_paths(
            match (self.request.is_for_status(), self.resource.built_in_kind()) {
                (false, _) if self.resource.has_status() => &["status"][..],
                (false, _) => &[],
                (true, "Deployment") => &["spec", "metadata.labels"],
                (true, _) => &["spec"],
            }
            .iter()
            .copied(),
        )
    }

    fn add_update(
        &self,
        entries: &mut Vec<Entry>,
        mut ours: Entry,
        live: &Value,
        new: &Value,
    ) -> Outcome<()> {
        ours.fields = self.take_changed_fields(entries, live, new)?.0;
        ours.fields.remove(&UNOWNED);
        if !ours.fields.is_empty() {
            let last = entries.extract_if(.., |entry| entry.is_same_manager(&ours)).next();
            last.iter().for_each(|last| ours.fields.add(&last.fields));
            entries.push(ours);
        }
        Ok(())
    }

    /// Takes from `entries` each field that differs between `live` and `new`. Returns the fields that were added or
    /// modified, and for each entry which of those it had. An entry is compared in its own API version.
    fn take_changed_fields(
        &self,
        entries: &mut Vec<Entry>,
        live: &Value,
        new: &Value,
    ) -> Outcome<(FieldSet, Vec<Entry>)> {
        entries.retain(|entry| self.version(&entry.api_version).is_some());
        let (mut differences, reset) = (BTreeMap::<&str, Difference>::new(), self.reset_fields());
        let versions = entries.iter().filter_map(|entry| self.version(&entry.api_version));
        for version in versions.chain([self.resource]) {
            if !differences.contains_key(&*version.api_version) {
                let (live, new) = (self.in_version(live, version)?, self.in_version(new, version)?);
                let mut difference = typed::compare(&version.schema, Some(&live), Some(&new));
                // The API server ignores the fields that the request cannot change only in the request's own version.
                if version.api_version == self.resource.api_version {
                    difference.changed.remove_trees(&reset);
                    difference.removed.remove_trees(&reset);
                }
                differences.insert(&version.api_version, difference);
            }
        }
        let mut conflicts = Vec::new();
        for entry in entries {
            let Some(Difference { changed, removed }) = differences.get(&*entry.api_version) else {
                continue;
            };
            let lost = entry.fields.intersection(changed);
            entry.fields.remove(changed);
            entry.fields.remove(removed);
            if !lost.is_empty() {
                conflicts.push(Entry { fields: lost, ..entry.clone() });
            }
        }
        Ok((differences.remove(&*self.resource.api_version).unwrap_or_default().changed, conflicts))
    }

    /// Removes from `merged` what the `last` apply of this manager set, unless one of the `owners` has it.
    fn prune<'e>(
        &self,
        merged: Value,
        last: &Entry,
        owners: impl Iterator<Item = &'e Entry>,
    ) -> Outcome<Value> {
        let Some(last_version) = self.version(&last.api_version) else { return Ok(merged) };
        let fields_in = |object: &Value, version: &Resource| {
            let fields = typed::fields_of(&version.schema, &*self.in_version(object, version)?);
            Ok(fields.with_structs(&version.schema))
        };
        let without = |version: &Resource, doomed: &FieldSet| {
            Ok(typed::without(&version.schema, &*self.in_version(&merged, version)?, doomed))
        };
        // The keys put the version of the last apply first.
        let mut owned = BTreeMap::<(bool, &str), FieldSet>::new();
        for Entry { api_version, fields, .. } in owners {
            owned.entry((*api_version != last.api_version, api_version)).or_default().add(fields);
        }
        let applied_last = last.fields.clone().with_structs(&last_version.schema);
        let mut pruned = without(last_version, &applied_last)?;
        for ((_, api_version), fields) in owned {
            let Some(version) = self.version(api_version) else { continue };
            let mut doomed = fields_in(&merged, version)?;
            doomed.remove(&fields_in(&pruned, version)?);
            doomed.remove(&fields.with_structs(&version.schema));
            pruned = without(version, &doomed)?;
        }
        let mut doomed = fields_in(&merged, last_version)?;
        doomed.remove(&fields_in(&pruned, last_version)?);
        Ok(self
            .convert_unpruned(&without(last_version, &doomed.intersection(&applied_last))?, self.resource)?
            .into_owned())
    }
}

fn conflict(conflicts: &[Entry]) -> Stop {
    let causes = Vec::from_iter(conflicts.iter().flat_map(|entry| {
        let message = format!("conflict with {:?}", entry.manager);
        entry.fields.paths().into_iter().map(move |field| (message.clone(), field))
    }));
    let lines = Vec::from_iter(causes.iter().map(|(message, field)| format!("{message}: {field}")));
    let count = format!("{} conflict{}", lines.len(), if lines.len() == 1 { "" } else { "s" });
    let causes = causes.iter().map(
        |(message, field)| json!({"reason": "FieldManagerConflict", "message": message, "field": field}),
    );
    Stop::new(409, "Conflict", format!("Apply failed with {count}: {}", lines.join("\n")))
        .with_details(json!({"causes": Value::from_iter(causes)}))
}
