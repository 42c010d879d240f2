//! What the API server does when a CRD is written. The model serves the kind at once.

use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Value, json};

use super::{State, decoding::Decoder, refusal::FieldError, resources::Resource};
use crate::naming::{Address, text_at};

/// Keeps a deleted CRD until its objects are gone.
pub(super) const FINALIZER: &str = "customresourcecleanup.apiextensions.k8s.io";

pub(super) fn address(name: &str) -> Address {
    let (group, plural) = ("apiextensions.k8s.io".into(), "customresourcedefinitions".into());
    Address { group, plural, namespace: None, name: name.into() }
}

/// Checks what the model needs in order to serve the kind. It does not check that the schemas are structural.
pub(super) fn validate(crd: &Value) -> Vec<FieldError> {
    let (mut errors, versions) =
        (Vec::new(), crd["spec"]["versions"].as_array().map_or(&[][..], Vec::as_slice));
    if crd["metadata"]["name"]
        != format!("{}.{}", text_at(crd, "/spec/names/plural"), text_at(crd, "/spec/group"))
    {
        let rule = "must be spec.names.plural+\".\"+spec.group";
        errors.push(FieldError::invalid("metadata.name", &crd["metadata"]["name"], rule));
    }
    if versions.iter().filter(|version| version["storage"] == true).count() != 1 {
        let rule = "must have exactly one version marked as storage version";
        errors.push(FieldError::invalid("spec.versions", &json!(versions.len()), rule));
    }
    let bare =
        versions.iter().enumerate().filter(|(_, version)| !version["schema"]["openAPIV3Schema"].is_object());
    errors.extend(
        bare.map(|(index, _)| {
            FieldError::required(&format!("spec.versions[{index}].schema.openAPIV3Schema"))
        }),
    );
    errors
}

impl State {
    /// Serves the kind of the CRD that has just been stored at `address`, and says so in the CRD's status.
    pub(super) fn establish(&mut self, address: &Address, resources: Vec<Arc<Resource>>) {
        let Some(change) = self.store.changes_after(self.store.version() - 1).first().cloned() else {
            return;
        };
        let Some(mut crd) = change.new.as_deref().cloned() else { return };
        if change.old.is_some_and(|old| old["spec"] == crd["spec"]) {
            return;
        }
        // The new schema prunes and defaults the objects that already exist, when they are read.
        for resource in &resources {
            for (address, stored) in
                self.store.objects_at(self.store.version(), &resource.group, &resource.plural)
            {
                let mut object = Value::clone(&stored);
                if object["apiVersion"] == *resource.api_version {
                    Decoder::decode(&resource.schema, &mut object);
                }
                if object != *stored {
                    self.store.reinterpret(address, object);
                }
            }
        }
        let (mut status, now) = (crd["status"].clone(), json!(Time(self.now)));
        let mut stored = status["storedVersions"].as_array().cloned().unwrap_or_default();
        let storage =
            resources.iter().find(|resource| resource.crd.as_ref().is_some_and(|crd| crd.is_stored));
        stored.extend(
            storage.map(|resource| json!(resource.version())).filter(|version| !stored.contains(version)),
        );
        (status["storedVersions"], status["acceptedNames"]) = (stored.into(), crd["spec"]["names"].clone());
        if status["conditions"].is_null() {
            let conditions = [("NamesAccepted", "NoConflicts"), ("Established", "InitialNamesAccepted")];
            status["conditions"] = json!(conditions.map(
                |(type_, reason)| json!({"type": type_, "status": "True", "reason": reason, "lastTransitionTime": now})
            ));
        }
        self.resources.custom.insert(address.name.clone(), resources);
        if status != crd["status"] {
            crd["status"] = status;
            self.store.commit(address, Some(crd), None);
        }
    }
}
