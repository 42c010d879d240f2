//! The stored objects and every change to them, which is what etcd and the watch cache hold.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde_json::{Value, json};

use super::metadata::{is_being_deleted, owners};
use crate::naming::{Address, text_at};

#[derive(Clone)]
pub(crate) struct Change {
    pub(crate) version: u64,
    pub(crate) address: Address,
    pub(crate) old: Option<Arc<Value>>,
    pub(crate) new: Option<Arc<Value>>,
    /// The number of the replica that made the change, 0 for the test, or `None` for the cluster itself.
    pub(crate) author: Option<usize>,
}

#[derive(Clone, Default)]
pub(crate) struct Store {
    objects: BTreeMap<Address, Arc<Value>>,
    changes: Vec<Change>,
    /// A watch or a list cannot continue from a version before this one.
    pub(super) compacted: u64,
    /// An object is kept as it is read, which is after pruning and defaults. This has etcd's copy of each object for
    /// which that makes a difference, because an update is a write only if it changes etcd's copy.
    pub(super) undecoded: BTreeMap<Address, Arc<Value>>,
    /// The objects that have an owner reference to each UID.
    dependents: BTreeMap<String, BTreeSet<Address>>,
    pub(super) being_deleted: BTreeSet<Address>,
    /// The objects whose owners the garbage collector has to check.
    pub(super) unchecked: BTreeSet<Address>,
}

/// The resource version of the empty store. Each change adds one.
const FIRST_VERSION: u64 = 2;

impl Store {
    pub(crate) fn version(&self) -> u64 {
        FIRST_VERSION + self.changes.len() as u64
    }

    pub(crate) fn get(&self, address: &Address) -> Option<&Arc<Value>> {
        self.objects.get(address)
    }

    pub(super) fn get_undecoded(&self, address: &Address) -> Option<&Value> {
        self.undecoded.get(address).or(self.get(address)).map(|object| &**object)
    }

    pub(crate) fn objects(&self) -> &BTreeMap<Address, Arc<Value>> {
        &self.objects
    }

    pub(crate) fn changes_after(&self, version: u64) -> &[Change] {
        self.changes.get(version.saturating_sub(FIRST_VERSION) as usize..).unwrap_or_default()
    }

    /// The objects of one kind as they were at `version`, in the order of their keys in etcd.
    pub(super) fn objects_at(&self, version: u64, group: &str, plural: &str) -> Vec<(Address, Arc<Value>)> {
        let is_of_kind = |address: &Address| address.plural == plural && address.group == group;
        let first =
            Address { group: group.into(), plural: plural.into(), namespace: None, name: String::new() };
        let current = self.objects.range(first..).take_while(|(address, _)| is_of_kind(address));
        let mut objects = BTreeMap::from_iter(current.map(|(address, object)| (address, Some(object))));
        let later = self.changes_after(version).iter().filter(|change| is_of_kind(&change.address));
        objects.extend(later.rev().map(|change| (&change.address, change.old.as_ref())));
        let mut objects = Vec::from_iter(
            objects.into_iter().filter_map(|(address, object)| Some((address.clone(), object?.clone()))),
        );
        objects.sort_by_cached_key(|(address, _)| address.key());
        objects
    }

    pub(super) fn dependents_of(&self, owner: &Value) -> impl Iterator<Item = (&Address, &Arc<Value>)> {
        let addresses = self.dependents.get(text_at(owner, "/metadata/uid")).into_iter().flatten();
        addresses.filter_map(|address| self.objects.get_key_value(address))
    }

    /// Stores `new` under the next resource version, or removes the object if `new` is `None`.
    pub(super) fn commit(&mut self, address: &Address, new: Option<Value>, author: Option<usize>) {
        let version = self.version() + 1;
        let new = new.map(|mut object| {
            object["metadata"]["resourceVersion"] = json!(version.to_string());
            Arc::new(object)
        });
        let old = match &new {
            Some(object) => self.objects.insert(address.clone(), object.clone()),
            None => self.objects.remove(address),
        };
        for owner in old.iter().flat_map(|old| owners(old)) {
            self.dependents.get_mut(text_at(owner, "/uid")).map(|dependents| dependents.remove(address));
        }
        for owner in new.iter().flat_map(|new| owners(new)) {
            self.dependents.entry(text_at(owner, "/uid").into()).or_default().insert(address.clone());
            self.unchecked.insert(address.clone());
        }
        let is_leaving = new.as_ref().is_some_and(|new| is_being_deleted(new));
        if let Some(old) = old.as_ref().filter(|_| is_leaving || new.is_none()) {
            self.unchecked
                .extend(self.dependents.get(text_at(old, "/metadata/uid")).into_iter().flatten().cloned());
        }
        match is_leaving {
            true => self.being_deleted.insert(address.clone()),
            false => self.being_deleted.remove(address),
        };
        self.undecoded.remove(address);
        self.changes.push(Change { version, address: address.clone(), old, new, author });
    }

    /// Changes how an object is read, without a write.
    pub(super) fn reinterpret(&mut self, address: Address, object: Value) {
        if let Some(old) = self.objects.insert(address.clone(), Arc::new(object)) {
            self.undecoded.entry(address).or_insert(old);
        }
    }
}
