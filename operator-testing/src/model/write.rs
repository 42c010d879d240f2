//! Creates, updates and patches. The steps are in the API server's order, which decides the error that a request with
//! several mistakes gets.

use serde_json::{Value, json};

use super::{
    Exchange, Reply, built_in, crds,
    decoding::Decoder,
    metadata::{self, finalizers, is_being_deleted, set},
    refusal::{FieldError, Outcome, Stop},
    request::{APPLY, JSON_PATCH, MERGE_PATCH},
    resources::Resource,
    validation,
    webhooks::Phase,
};
use crate::naming::{Address, text_at};

/// etcd stores no larger object.
const LARGEST_OBJECT: usize = 3 << 19;

const MODIFIED: &str =
    "the object has been modified; please apply your changes to the latest version and try again";

/// The metadata that the API server ignores in a new object.
const SET_BY_THE_SERVER: [&str; 5] =
    ["uid", "creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds", "selfLink"];

impl Exchange<'_> {
    pub(super) fn create(&mut self) -> Outcome<Reply> {
        let mut new = self.decode_body()?;
        SET_BY_THE_SERVER.iter().for_each(|name| set(&mut new["metadata"], name, Value::Null));
        self.track_update(&self.resource.empty_object(), &mut new)?;
        self.insert(new)
    }

    pub(super) fn update(&mut self) -> Outcome<Reply> {
        let (mut new, name) = (self.decode_body()?, self.request.name());
        self.check_name(&new)?;
        let old = self.stored()?;
        if old.is_none() && (!self.resource.creates_on_update() || self.request.is_for_status()) {
            return Err(self.resource.not_found(name));
        }
        let [wanted, found] =
            [&new, old.as_ref().unwrap_or(&Value::Null)].map(|object| text_at(object, "/metadata/uid"));
        if !wanted.is_empty() && wanted != found {
            let cause =
                format!("Precondition failed: UID in precondition: {wanted}, UID in object meta: {found}");
            return Err(self.resource.conflict(name, &cause));
        }
        match old {
            Some(old) => self.track_update(&old, &mut new).and_then(|()| self.replace(&old, new)),
            None => {
                self.track_update(&self.resource.empty_object(), &mut new).and_then(|()| self.insert(new))
            }
        }
    }

    pub(super) fn patch(&mut self) -> Outcome<Reply> {
        let (request, resource, name) = (self.request, self.resource, self.request.name());
        let patch_type = request.content_type.split(';').next().unwrap_or_default();
        let options = |error| Err(Stop::invalid(["meta.k8s.io", "PatchOptions", ""], &[error]));
        match patch_type {
            APPLY if request.parameter("fieldManager").is_empty() => {
                return options(FieldError::required("fieldManager"));
            }
            MERGE_PATCH | JSON_PATCH if !request.parameter("force").is_empty() => {
                return options(FieldError::forbidden("force", "may not be specified for non-apply patch"));
            }
            APPLY | MERGE_PATCH | JSON_PATCH => {}
            "application/strategic-merge-patch+json" if resource.crd.is_none() => {
                return Err(Stop::NotModelled("a strategic merge patch".into()));
            }
            _ => {
                return Err(Stop::new(
                    415,
                    "UnsupportedMediaType",
                    "the body of the request was in an unknown format",
                ));
            }
        }
        let (old, patch) = (self.stored()?, request.body()?);
        let mut new = match (patch_type, &old) {
            (_, None) if request.is_for_status() => return Err(resource.not_found(name)),
            (APPLY, _) => {
                let mut new = self.apply(old.as_ref().unwrap_or(&resource.empty_object()), &patch)?;
                if let Some(mismatch) = Decoder::complete(&resource.schema, &mut new).mismatch {
                    return Err(Stop::new(
                        500,
                        "",
                        format!("unable to convert unstructured object: {mismatch}"),
                    ));
                }
                new
            }
            (_, None) => return Err(resource.not_found(name)),
            (_, Some(old)) => {
                let mut new = patched(old, patch_type, &patch, &request.body)?;
                self.decode(&mut new).map_err(|problem| {
                    Stop::invalid(["", "", ""], &[FieldError::invalid("patch", &json!(""), &problem)])
                })?;
                self.check_kind(&new)?;
                self.track_update(old, &mut new)?;
                new
            }
        };
        if let Some(uid) = new["metadata"]["uid"].as_str().filter(|_| old.is_none()) {
            let cause = format!(
                "uid mismatch: the provided object specified UID {uid}, and no existing object was found"
            );
            return Err(resource.conflict(name, &cause));
        }
        self.set_namespace(&mut new)?;
        self.check_name(&new)?;
        match old {
            Some(old) => self.replace(&old, new),
            None => self.authorize("create").and_then(|()| self.insert(new)),
        }
    }

    fn decode_body(&self) -> Outcome<Value> {
        let (mut object, resource) = (self.request.body()?, self.resource);
        if resource.crd.is_none() && object.is_object() {
            for (name, value) in [("apiVersion", &resource.api_version), ("kind", &resource.kind)] {
                object[name] = json!(object[name].as_str().filter(|sent| !sent.is_empty()).unwrap_or(value));
            }
        }
        self.check_kind(&object)?;
        self.decode(&mut object).map_err(|problem| {
            let (kind, version) = (&resource.kind, resource.version());
            Stop::bad_request(format!(
                "{kind} in version {version:?} cannot be handled as a {kind}: {problem}"
            ))
        })?;
        self.set_namespace(&mut object).map(|()| object)
    }

    fn decode(&self, object: &mut Value) -> Result<(), String> {
        let Decoder { mismatch, unknown, .. } = Decoder::decode(&self.resource.schema, object);
        if !object.is_object() {
            return Err("it is not an object".into());
        } else if object["metadata"].is_null() {
            object["metadata"] = json!({});
        }
        let unknown = Vec::from_iter(unknown.iter().map(|path| format!("unknown field {path:?}")));
        let is_refused = !unknown.is_empty() && self.request.parameter("fieldValidation") == "Strict";
        mismatch
            .or_else(|| is_refused.then(|| format!("strict decoding error: {}", unknown.join(", "))))
            .map_or(Ok(()), Err)
    }

    fn check_kind(&self, object: &Value) -> Outcome<()> {
        let is_ours =
            object["apiVersion"] == *self.resource.api_version && object["kind"] == *self.resource.kind;
        let refusal = || {
            Stop::bad_request(format!(
                "the object is not a {} of {}",
                self.resource.kind, self.resource.api_version
            ))
        };
        is_ours.then_some(()).ok_or_else(refusal)
    }

    fn check_name(&self, object: &Value) -> Outcome<()> {
        let (sent, name) = (text_at(object, "/metadata/name"), self.request.name());
        let refusal = || {
            Stop::bad_request(format!(
                "the name of the object ({sent}) does not match the name on the URL ({name})"
            ))
        };
        (sent == name).then_some(()).ok_or_else(refusal)
    }

    fn set_namespace(&self, object: &mut Value) -> Outcome<()> {
        let (sent, wanted) =
            (object["metadata"]["namespace"].as_str(), self.request.info.namespace.as_deref());
        if sent.is_some() && wanted.is_some() && sent != wanted {
            let message =
                "the namespace of the provided object does not match the namespace sent on the request";
            return Err(Stop::bad_request(message));
        }
        set(&mut object["metadata"], "namespace", wanted.into());
        Ok(())
    }

    fn insert(&mut self, mut new: Value) -> Outcome<Reply> {
        let (request, resource) = (self.request, self.resource);
        SET_BY_THE_SERVER.iter().for_each(|name| set(&mut new["metadata"], name, Value::Null));
        self.check_open_for_creation(text_at(&new, "/metadata/name"))?;
        self.admit(Phase::Mutate, Some(&mut new), None)?;

        let (metadata, mut random) = (&mut new["metadata"], fastrand::Rng::with_seed(request.serial));
        if let (Value::Null, Value::String(prefix)) = (&metadata["name"], &metadata["generateName"]) {
            let suffix = (0..5)
                .filter_map(|_| random.choice(b"bcdfghjklmnpqrstvwxz2456789"))
                .map(|byte| *byte as char);
            metadata["name"] = json!(String::from_iter(prefix.chars().take(58).chain(suffix)));
        }
        metadata["uid"] = json!(format!("{:08x}-0000-4000-8000-{:012x}", random.u32(..), request.serial));
        metadata["creationTimestamp"] = request.timestamp();
        if resource.has_generation() {
            metadata["generation"] = json!(1);
        }
        resource.first_status().into_iter().for_each(|status| set(&mut new, "status", status));
        if resource.built_in_kind() == "Namespace" {
            new["spec"]["finalizers"] = json!(["kubernetes"]);
        }
        if resource.crd.is_none() {
            Decoder::decode(&resource.schema, &mut new);
        }
        self.prevent_escalation(&new, None)?;
        self.validate(&new, None)?;
        self.admit(Phase::Validate, Some(&mut new), None)?;

        let address = resource.address(request.info.namespace.as_deref(), text_at(&new, "/metadata/name"));
        if request.info.name.is_none() && new["metadata"]["resourceVersion"].is_string() && !self.is_dry_run()
        {
            return Err(Stop::new(500, "", "resourceVersion should not be set on objects to be created"));
        } else if let Some(other) = self.state.store.get(&address) {
            return Err(resource.already_exists(&address.name, is_being_deleted(other)));
        }
        Ok(Reply::Json(201, self.store(&address, new)?))
    }

    /// Refuses a new object whose namespace is missing, or whose namespace or CRD is being deleted.
    fn check_open_for_creation(&self, name: &str) -> Outcome<()> {
        let crd = self
            .resource
            .crd
            .as_ref()
            .and_then(|_| self.state.store.get(&crds::address(&self.resource.to_string())));
        if crd.is_some_and(|crd| is_being_deleted(crd)) {
            return Err(self
                .resource
                .forbidden(name, "create not allowed while custom resource definition is terminating"));
        }
        let Some(namespace) = &self.request.info.namespace else { return Ok(()) };
        match self.state.namespace(namespace) {
            None => Err(Stop::new(404, "NotFound", format!("namespaces {namespace:?} not found"))
                .with_details(json!({"kind": "namespaces", "name": namespace}))),
            Some(found) if is_being_deleted(found) => {
                let cause = format!(
                    "unable to create new content in namespace {namespace} because it is being terminated"
                );
                let mut refusal = self.resource.forbidden(name, &cause);
                if let Stop::Refused(status) = &mut refusal {
                    let message = format!("namespace {namespace} is being terminated");
                    status["details"]["causes"] = json!([{"reason": "NamespaceTerminating", "field": "metadata.namespace", "message": message}]);
                }
                Err(refusal)
            }
            Some(_) => Ok(()),
        }
    }

    fn replace(&mut self, old: &Value, mut new: Value) -> Outcome<Reply> {
        let (resource, name, address) = (self.resource, self.request.name(), self.address());
        self.admit(Phase::Mutate, Some(&mut new), Some(old))?;
        match &new["metadata"]["resourceVersion"] {
            Value::Null if resource.needs_version_to_update() => {
                let error = FieldError::invalid(
                    "metadata.resourceVersion",
                    &json!(0),
                    "must be specified for an update",
                );
                return Err(Stop::invalid([&resource.group, &resource.plural, name], &[error]));
            }
            Value::String(version) if *version != old["metadata"]["resourceVersion"] => {
                return Err(resource.conflict(name, MODIFIED));
            }
            _ => {}
        }
        let mut new =
            self.with_protected_fields(old, if is_same_but_for_times(old, &new) { old.clone() } else { new });
        self.prevent_escalation(&new, Some(old))?;
        self.validate(&new, Some(old))?;
        self.admit(Phase::Validate, Some(&mut new), Some(old))?;

        let is_released = finalizers(&new).next().is_none() && !self.is_held_by_the_cluster(old);
        if is_being_deleted(old) && is_released {
            let metadata = new["metadata"].clone();
            Decoder::prune(&resource.schema, &mut new);
            new["metadata"] = metadata;
            // The reply shows the object as it was sent, but a watch shows it as it was last stored.
            self.remove(&address);
            return Ok(Reply::Json(200, new));
        }
        Ok(Reply::Json(200, self.store(&address, new)?))
    }

    /// Restores the fields that this request may not change, and counts up the generation.
    fn with_protected_fields(&self, old: &Value, mut new: Value) -> Value {
        let (resource, kind, is_for_status) =
            (self.resource, self.resource.built_in_kind(), self.request.is_for_status());
        if is_for_status && resource.crd.is_some() {
            let mut sent = std::mem::replace(&mut new, old.clone());
            set(&mut new["metadata"], "managedFields", sent["metadata"]["managedFields"].take());
            set(&mut new, "status", sent["status"].take());
            return new;
        }
        if is_for_status || kind == "Namespace" {
            set(&mut new, "spec", old["spec"].clone());
        }
        if !is_for_status && resource.has_status() {
            set(&mut new, "status", old["status"].clone());
        }
        let sometimes =
            [("deletionTimestamp", is_being_deleted(old)), ("labels", is_for_status && kind == "Deployment")];
        let sometimes = sometimes.into_iter().filter_map(|(name, is_protected)| is_protected.then_some(name));
        for name in ["generation", "creationTimestamp", "resourceVersion"].into_iter().chain(sometimes) {
            set(&mut new["metadata"], name, old["metadata"][name].clone());
        }
        for name in ["uid", "deletionGracePeriodSeconds"] {
            if new["metadata"][name].is_null() {
                set(&mut new["metadata"], name, old["metadata"][name].clone());
            }
        }
        let names = || [old, &new].into_iter().filter_map(Value::as_object).flat_map(|object| object.keys());
        let is_changed = names().any(|name| name != "metadata" && old.get(name) != new.get(name))
            || (kind == "Deployment" && old["metadata"]["annotations"] != new["metadata"]["annotations"]);
        if is_changed && !is_for_status && resource.has_generation() {
            new["metadata"]["generation"] = json!(old["metadata"]["generation"].as_u64().unwrap_or(0) + 1);
        }
        new
    }

    fn validate(&self, new: &Value, old: Option<&Value>) -> Outcome<()> {
        let (resource, mut errors) = (self.resource, metadata::validate(self.resource, new, old));
        if resource.crd.is_some() {
            validation::validate(&resource.schema, (new, old), self.request.is_for_status(), &mut errors)?;
        } else if !self.request.is_for_status() {
            errors.extend(built_in::rules::validate(resource, new, old));
            errors.extend(
                (resource.kind == "CustomResourceDefinition")
                    .then(|| crds::validate(new))
                    .into_iter()
                    .flatten(),
            );
        }
        let refusal =
            || Stop::invalid([&resource.group, &resource.kind, text_at(new, "/metadata/name")], &errors);
        errors.is_empty().then_some(()).ok_or_else(refusal)
    }

    /// Returns `new` as etcd would have it, as it would be read from there, and as the reply would show it.
    pub(super) fn encode(&self, new: &Value) -> Outcome<[Value; 3]> {
        let storage = self.storage_version();
        let written = self.convert(new, storage)?.into_owned();
        let mut stored = written.clone();
        if storage.crd.is_some() {
            Decoder::decode(&storage.schema, &mut stored);
        }
        let reply = self.convert(&stored, self.resource)?.into_owned();
        Ok([written, stored, reply])
    }

    /// Stores `new`, unless it is unchanged or this is a dry run, and returns the object as it is then read.
    pub(super) fn store(&mut self, address: &Address, new: Value) -> Outcome<Value> {
        let [written, stored, mut reply] = self.encode(&new)?;
        let is_unchanged = self.state.store.get_undecoded(address) == Some(&written);
        if is_unchanged || self.is_dry_run() {
            return Ok(reply);
        } else if encoded_size(&stored) > LARGEST_OBJECT {
            return Err(Stop::new(500, "", "etcdserver: request is too large"));
        }
        let undecoded = Some(written).filter(|written| *written != stored);
        let resources = (self.resource.built_in_kind() == "CustomResourceDefinition")
            .then(|| Resource::all_of(&stored))
            .transpose()?;
        self.state.store.commit(address, Some(stored), self.request.user.number);
        reply["metadata"]["resourceVersion"] = json!(self.state.store.version().to_string());
        if let Some(mut undecoded) = undecoded {
            undecoded["metadata"]["resourceVersion"] = reply["metadata"]["resourceVersion"].clone();
            self.state.store.undecoded.insert(address.clone(), undecoded.into());
        }
        resources.into_iter().for_each(|resources| self.state.establish(address, resources));
        Ok(reply)
    }
}

/// A lower bound on the size of an object's JSON.
fn encoded_size(value: &Value) -> usize {
    match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(encoded_size).sum(),
        Value::Object(members) => {
            members.iter().map(|(name, member)| name.len() + encoded_size(member)).sum()
        }
        _ => 1,
    }
}

/// Whether the two objects differ only in the times of their `managedFields`.
fn is_same_but_for_times(old: &Value, new: &Value) -> bool {
    let is_same_but = |old: &Value, new: &Value, skipped: &str| {
        let (Some(old), Some(new)) = (old.as_object(), new.as_object()) else { return false };
        old.keys().chain(new.keys()).all(|name| name == skipped || old.get(name) == new.get(name))
    };
    let [olds, news] = [old, new]
        .map(|object| object["metadata"]["managedFields"].as_array().map_or(&[][..], Vec::as_slice));
    is_same_but(old, new, "metadata")
        && is_same_but(&old["metadata"], &new["metadata"], "managedFields")
        && olds.len() == news.len()
        && olds.iter().zip(news).all(|(old, new)| is_same_but(old, new, "time"))
}

/// `text` is the patch as it was sent. The server's `test` compares texts, and its own has `<`, `>` and `&` as escapes.
/// A value that the same patch has set is still as the patch spelled it.
fn patched(old: &Value, patch_type: &str, patch: &Value, text: &[u8]) -> Outcome<Value> {
    let has_markup = |text: &[u8]| text.iter().any(|byte| b"<>&".contains(byte));
    let can_pass = |operation: &Value, earlier: &[Value]| {
        let has_set = |other: &Value| {
            matches!(text_at(other, "/op"), "add" | "replace")
                && text_at(operation, "/path").starts_with(text_at(other, "/path"))
        };
        operation["op"] != "test"
            || earlier.iter().any(has_set)
            || !has_markup(text)
            || !has_markup(operation["value"].to_string().as_bytes())
    };
    let mut object = old.clone();
    match (patch_type, patch) {
        (MERGE_PATCH, Value::Object(_)) => json_patch::merge(&mut object, patch),
        (JSON_PATCH, Value::Array(operations)) => {
            for (position, operation) in operations.iter().enumerate() {
                apply_operation(&mut object, operation)
                    .filter(|()| can_pass(operation, &operations[..position]))
                    .ok_or_else(|| {
                        Stop::new(
                            422,
                            "Invalid",
                            "the server rejected our request due to an error in our request",
                        )
                        .with_details(json!({}))
                    })?;
            }
        }
        _ => return Err(Stop::bad_request("the body is not a patch of this type")),
    }
    Ok(object)
}

/// Unlike in RFC 6902, a missing member of a map passes a `test` for null, and a `replace` adds it.
pub(super) fn apply_operation(object: &mut Value, operation: &Value) -> Option<()> {
    let (path, mut operation) = (operation["path"].as_str()?, operation.clone());
    let is_in_map =
        path.rsplit_once('/').and_then(|(parent, _)| object.pointer(parent)).is_some_and(Value::is_object);
    if is_in_map && object.pointer(path).is_none() {
        match operation["op"].as_str()? {
            "test" if operation["value"].is_null() => return Some(()),
            "replace" => operation["op"] = json!("add"),
            _ => {}
        }
    }
    json_patch::patch(object, &[serde_json::from_value(operation).ok()?]).ok()
}
