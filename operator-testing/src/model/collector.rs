//! The garbage collector, and the controllers that empty a deleted namespace and a deleted CRD. Like the real ones,
//! they work by sending requests.

use http::Method;
use serde_json::{Value, json};

use super::{
    Model, Reply, State, crds,
    metadata::{FOREGROUND, ORPHAN, finalizers, is_being_deleted, owners, set},
    request::{ApiRequest, MERGE_PATCH, User},
};
use crate::naming::{Address, group_of, text_at};

/// What an owner reference points to.
#[derive(Clone, Copy, PartialEq)]
enum Owner {
    Present,
    /// The owner is being deleted in the foreground, and waits for its dependents to go.
    Waiting,
    Gone,
}

fn is_finalizing(object: &Value, finalizer: &str) -> bool {
    is_being_deleted(object) && finalizers(object).any(|name| name == finalizer)
}

impl Model {
    /// Does all the work that the collector has, until a round of requests changes nothing. Returns at once if the
    /// collector is already at work, as it is when one of its requests has called a webhook that sends a request.
    pub(crate) async fn collect_garbage(&self) {
        let Ok(_collecting) = self.collecting.try_lock() else { return };
        while self.collect_once().await {}
    }

    /// Sends one round of requests, and returns whether that has changed anything.
    pub(crate) async fn collect_once(&self) -> bool {
        let (version, requests) = {
            let mut state = self.state.lock();
            let version = state.store.version();
            state.release_empty_namespaces();
            self.announce(&state, version);
            (version, state.collector_requests())
        };
        for request in requests {
            let _: Result<(Reply, _), _> = self.answer(request).await;
        }
        self.state.lock().store.version() > version
    }

    pub(crate) fn has_garbage(&self) -> bool {
        let mut state = self.state.lock();
        !state.collector_requests().is_empty() || state.empty_namespaces().next().is_some()
    }
}

impl State {
    fn collector_requests(&mut self) -> Vec<ApiRequest> {
        let mut requests = Vec::new();
        for address in std::mem::take(&mut self.store.unchecked) {
            let object = self.store.get(&address).filter(|_| self.collects_garbage);
            let own = object.and_then(|object| self.check_owners(&address, object)).unwrap_or_default();
            self.store.unchecked.extend((!own.is_empty()).then_some(address));
            requests.extend(own);
        }
        for (address, object) in
            self.store.being_deleted.iter().filter_map(|address| self.store.objects().get_key_value(address))
        {
            requests.extend(self.finish_deletion(address, object));
        }
        requests
    }

    /// Deletes an object whose owners have all gone. If an owner remains, removes the references to the others.
    fn check_owners(&self, address: &Address, object: &Value) -> Option<Vec<ApiRequest>> {
        let found = owners(object)
            .iter()
            .map(|reference| self.owner(address, reference))
            .collect::<Option<Vec<_>>>()?;
        if is_being_deleted(object) || found.iter().all(|owner| *owner == Owner::Present) {
            return None;
        } else if found.contains(&Owner::Present) {
            let kept = owners(object).iter().zip(found).filter(|(_, owner)| *owner == Owner::Present);
            let kept = kept.map(|(reference, _)| reference.clone()).collect();
            return Some(vec![self.patch(address, object, "ownerReferences", kept)?]);
        }
        let dependents =
            Vec::from_iter(self.store.dependents_of(object).filter(|_| found.contains(&Owner::Waiting)));
        // Owners that wait for each other would wait for ever, so the object stops blocking if that may be the case.
        let unblocking =
            dependents.iter().any(|(_, dependent)| is_finalizing(dependent, FOREGROUND)).then(|| {
                let mut references = owners(object).to_vec();
                references.iter_mut().for_each(|reference| reference["blockOwnerDeletion"] = json!(false));
                self.patch(address, object, "ownerReferences", references.into())
            });
        let policy = match finalizers(object).find(|name| matches!(*name, ORPHAN | FOREGROUND)) {
            _ if !dependents.is_empty() => "Foreground",
            Some(ORPHAN) => "Orphan",
            Some(_) => "Foreground",
            None => "Background",
        };
        Some(unblocking.flatten().into_iter().chain(self.delete(address, object, policy)).collect())
    }

    /// Returns `None` if the owner cannot be looked up, in which case the collector leaves the dependent alone.
    fn owner(&self, dependent: &Address, reference: &Value) -> Option<Owner> {
        let group = group_of(text_at(reference, "/apiVersion"));
        let resource =
            self.resources.served().find(|found| reference["kind"] == *found.kind && found.group == group)?;
        if resource.is_namespaced && dependent.namespace.is_none() {
            return None;
        }
        let owner =
            self.store.get(&resource.address(dependent.namespace.as_deref(), text_at(reference, "/name")));
        Some(match owner.filter(|owner| owner["metadata"]["uid"] == reference["uid"]) {
            Some(owner) if is_finalizing(owner, FOREGROUND) => Owner::Waiting,
            Some(_) => Owner::Present,
            None => Owner::Gone,
        })
    }

    /// The next requests for an object that is being deleted, and that waits for the cluster itself.
    fn finish_deletion(&self, address: &Address, object: &Value) -> Vec<ApiRequest> {
        let release = |finalizer: &str| {
            let kept = finalizers(object).filter(|name| *name != finalizer).collect();
            Vec::from_iter(self.patch(address, object, "finalizers", kept))
        };
        let delete_all = |contents: Vec<(&Address, &Value)>| {
            let doomed = contents.into_iter().filter(|(_, object)| !is_being_deleted(object));
            doomed.filter_map(|(address, object)| self.delete(address, object, "Background")).collect()
        };
        let is_ours = |reference: &&Value| reference["uid"] == object["metadata"]["uid"];
        if is_finalizing(object, crds::FINALIZER) {
            let contents =
                self.contents(|inside| format!("{}.{}", inside.plural, inside.group) == address.name);
            if contents.is_empty() { release(crds::FINALIZER) } else { delete_all(contents) }
        } else if !self.collects_garbage {
            Vec::new()
        } else if is_finalizing(object, ORPHAN) {
            let orphaning = self.store.dependents_of(object).filter_map(|(address, dependent)| {
                let kept =
                    owners(dependent).iter().filter(|reference| !is_ours(reference)).cloned().collect();
                self.patch(address, dependent, "ownerReferences", kept)
            });
            Some(Vec::from_iter(orphaning))
                .filter(|requests| !requests.is_empty())
                .unwrap_or_else(|| release(ORPHAN))
        } else if is_finalizing(object, FOREGROUND) {
            let mut references =
                self.store.dependents_of(object).flat_map(|(_, dependent)| owners(dependent)).filter(is_ours);
            if references.any(|reference| reference["blockOwnerDeletion"] == true) {
                Vec::new()
            } else {
                release(FOREGROUND)
            }
        } else if is_namespace(address) {
            delete_all(self.contents(|inside| inside.namespace.as_ref() == Some(&address.name)))
        } else {
            Vec::new()
        }
    }

    fn contents(&self, is_inside: impl Fn(&Address) -> bool) -> Vec<(&Address, &Value)> {
        self.store
            .objects()
            .iter()
            .filter(|(address, _)| is_inside(address))
            .map(|(address, object)| (address, &**object))
            .collect()
    }

    /// The deleted namespaces that are empty and still have the namespace controller's finalizer.
    fn empty_namespaces(&self) -> impl Iterator<Item = (Address, Value)> {
        let namespaces =
            self.store.being_deleted.iter().filter(|address| self.collects_garbage && is_namespace(address));
        let empty = namespaces.filter(|address| {
            self.contents(|inside| inside.namespace.as_ref() == Some(&address.name)).is_empty()
        });
        let objects =
            empty.filter_map(|address| Some((address.clone(), Value::clone(self.store.get(address)?))));
        objects.filter(|(_, namespace)| namespace["spec"]["finalizers"].is_array())
    }

    fn release_empty_namespaces(&mut self) {
        for (address, mut namespace) in Vec::from_iter(self.empty_namespaces()) {
            set(&mut namespace["spec"], "finalizers", Value::Null);
            let stays = finalizers(&namespace).next().is_some();
            self.store.commit(&address, stays.then_some(namespace), None);
        }
    }

    fn delete(&self, address: &Address, object: &Value, policy: &str) -> Option<ApiRequest> {
        let options =
            json!({"propagationPolicy": policy, "preconditions": {"uid": object["metadata"]["uid"]}});
        Some(ApiRequest::new(User::cluster(), Method::DELETE, &self.path_of(address, object)?, "", &options))
    }

    fn patch(&self, address: &Address, object: &Value, field: &str, list: Value) -> Option<ApiRequest> {
        let patch =
            json!({"metadata": {"resourceVersion": object["metadata"]["resourceVersion"], field: list}});
        let target = format!("{}?fieldManager=kube-controller-manager", self.path_of(address, object)?);
        Some(ApiRequest::new(User::cluster(), Method::PATCH, &target, MERGE_PATCH, &patch))
    }

    fn path_of(&self, address: &Address, object: &Value) -> Option<String> {
        Some(self.resources.of(address, object)?.path(address.namespace.as_deref(), &address.name))
    }
}

fn is_namespace(address: &Address) -> bool {
    address.group.is_empty() && address.plural == "namespaces"
}
