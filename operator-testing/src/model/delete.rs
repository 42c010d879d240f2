//! Deletions. An object with finalizers is only marked, and goes when an update removes the last of them.

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::SignedDuration};
use serde_json::{Value, json};

use super::{
    Exchange, Reply, crds,
    metadata::{FOREGROUND, ORPHAN, finalizers, is_being_deleted, set},
    refusal::{FieldError, Outcome, Stop, details},
    webhooks::Phase,
};
use crate::naming::{Address, text_at};

impl Exchange<'_> {
    pub(super) fn delete(&mut self) -> Outcome<Reply> {
        let (options, address) = (self.delete_options()?, self.address());
        let old = self.stored()?.ok_or_else(|| self.resource.not_found(&address.name))?;
        let new = self.plan_deletion(&old, &options)?;
        self.carry_out_deletion(&address, old, new).map(|reply| Reply::Json(200, reply))
    }

    pub(super) fn delete_collection(&mut self) -> Outcome<Reply> {
        let (options, doomed) = (self.delete_options()?, self.selected(self.state.store.version())?);
        // Every webhook must have answered before the first change, because the request starts again after each answer.
        let plans =
            doomed.iter().map(|(_, old)| self.plan_deletion(old, &options)).collect::<Outcome<Vec<_>>>()?;
        plans.iter().flatten().try_for_each(|new| self.encode(new).map(drop))?;
        let list = self.list_of(
            doomed.iter().map(|(_, object)| &**object),
            json!({"resourceVersion": self.state.store.version().to_string()}),
        );
        for ((address, old), new) in doomed.into_iter().zip(plans) {
            self.carry_out_deletion(&address, (*old).clone(), new)?;
        }
        Ok(Reply::Json(200, list))
    }

    /// Whether the object has to stay until its namespace is empty, or until a kubelet has stopped it.
    pub(super) fn is_held_by_the_cluster(&self, object: &Value) -> bool {
        match self.resource.built_in_kind() {
            "Namespace" => object["spec"]["finalizers"].is_array(),
            _ => object["metadata"]["deletionGracePeriodSeconds"].as_i64() > Some(0),
        }
    }

    pub(super) fn remove(&mut self, address: &Address) {
        if !self.is_dry_run() {
            self.state.store.commit(address, None, self.request.user.number);
            if self.resource.built_in_kind() == "CustomResourceDefinition" {
                self.state.resources.custom.remove(&address.name);
            }
        }
    }

    /// The options are in the body, or in the query if there is no body.
    fn delete_options(&self) -> Outcome<Value> {
        let mut options = self.request.body()?;
        if !options.is_object() {
            let policy =
                Some(self.request.parameter("propagationPolicy")).filter(|policy| !policy.is_empty());
            let seconds = self.request.parameter("gracePeriodSeconds").parse::<i64>().ok();
            options = json!({"propagationPolicy": policy, "gracePeriodSeconds": seconds});
        }
        if !options["orphanDependents"].is_null() {
            return Err(Stop::NotModelled("the option `orphanDependents`".into()));
        } else if !matches!(
            options["propagationPolicy"].as_str(),
            None | Some("Background" | "Foreground" | "Orphan")
        ) {
            let error = FieldError::new("FieldValueNotSupported", "propagationPolicy", "Unsupported value");
            return Err(Stop::invalid(["meta.k8s.io", "DeleteOptions", ""], &[error]));
        }
        Ok(options)
    }

    /// Returns the object as it is marked for deletion, or `None` if it goes at once.
    fn plan_deletion(&self, old: &Value, options: &Value) -> Outcome<Option<Value>> {
        let (resource, kind, name) =
            (self.resource, self.resource.built_in_kind(), text_at(old, "/metadata/name"));
        if kind == "Namespace" && matches!(name, "default" | "kube-system" | "kube-public") {
            return Err(resource.forbidden(name, "this namespace may not be deleted"));
        }
        for field in ["uid", "resourceVersion"] {
            let (wanted, found) = (&options["preconditions"][field], &old["metadata"][field]);
            if !wanted.is_null() && wanted != found {
                let message = format!(
                    "Operation cannot be fulfilled on {} {name:?}: the {field} in the precondition ({wanted}) does not \
                     match the one in record ({found})",
                    resource.kind
                );
                return Err(Stop::new(409, "Conflict", message).with_details(details(
                    &resource.group,
                    &resource.kind,
                    name,
                )));
            }
        }
        self.admit(Phase::Mutate, None, Some(old))?;
        self.admit(Phase::Validate, None, Some(old))?;

        let mut kept = Vec::from_iter(finalizers(old));
        let wanted = match options["propagationPolicy"].as_str() {
            Some("Orphan") => Some(ORPHAN),
            Some("Foreground") => Some(FOREGROUND),
            Some(_) => None,
            None => kept
                .iter()
                .copied()
                .find(|name| matches!(*name, ORPHAN | FOREGROUND))
                .or(resource.orphans_by_default().then_some(ORPHAN)),
        };
        kept.retain(|name| !matches!(*name, ORPHAN | FOREGROUND) || Some(*name) == wanted);
        let cleanup =
            (kind == "CustomResourceDefinition" && !is_being_deleted(old)).then_some(crds::FINALIZER);
        let added = Vec::from_iter(wanted.into_iter().chain(cleanup).filter(|name| !kept.contains(name)));
        kept.extend(added);

        let mut new = old.clone();
        let is_running = old["spec"]["nodeName"].is_string()
            && !matches!(text_at(old, "/status/phase"), "Succeeded" | "Failed");
        let grace = [&options["gracePeriodSeconds"], &old["spec"]["terminationGracePeriodSeconds"]];
        let grace =
            grace.into_iter().find_map(Value::as_i64).filter(|_| kind == "Pod" && is_running).unwrap_or(0);
        let metadata = &mut new["metadata"];
        set(metadata, "finalizers", Some(kept.clone()).filter(|kept| !kept.is_empty()).into());
        if !is_being_deleted(old) {
            let due = self.request.time.checked_add(SignedDuration::from_secs(grace));
            metadata["deletionTimestamp"] = json!(Time(due.unwrap_or(self.request.time)));
        }
        match kind {
            "Namespace" => new["status"]["phase"] = json!("Terminating"),
            "CustomResourceDefinition" => {}
            _ => {
                metadata["deletionGracePeriodSeconds"] = json!(grace);
                if let Some(generation) = metadata["generation"].as_u64().filter(|_| !is_being_deleted(old)) {
                    metadata["generation"] = json!(generation + 1);
                }
            }
        }
        Ok((!kept.is_empty() || self.is_held_by_the_cluster(&new)).then_some(new))
    }

    fn carry_out_deletion(
        &mut self,
        address: &Address,
        mut old: Value,
        new: Option<Value>,
    ) -> Outcome<Value> {
        match new {
            Some(new) => return self.store(address, new),
            None => self.remove(address),
        }
        if self.resource.returns_the_deleted() {
            if !self.is_dry_run() {
                old["metadata"]["resourceVersion"] = json!(self.state.store.version().to_string());
            }
            return Ok(old);
        }
        let mut details = details(&address.group, &address.plural, &address.name);
        details["uid"] = old["metadata"]["uid"].take();
        Ok(
            json!({"apiVersion": "v1", "kind": "Status", "metadata": {}, "status": "Success", "details": details}),
        )
    }
}
