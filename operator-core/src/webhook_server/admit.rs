//! Answering an AdmissionReview. Whatever a hook does, only its own request is refused.

use std::{sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use k8s_openapi::api::authentication::v1::UserInfo;
use kube::core::GroupVersionKind;
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};
use tracing::Instrument;

use super::{
    admitted::AdmittedWrites,
    meters::Counter,
    request::{HttpError, review_in},
    verdict::{AdmissionResult, LifecycleUpdate},
};
use crate::{
    cache::{Caches, NamespaceStanding, SharedStore},
    client::ApiClient,
    context::{AdmissionCx, AdmissionNotes},
    runtime::{HookFailure, failure::attempt},
    telemetry::{Subject, Telemetry},
    types::{ObjectKey, Operation, Severity},
    webhook::{Admission, ReviewedObjects},
};

const KIND: (&str, &str) = ("admission.k8s.io/v1", "AdmissionReview");

/// The state that all the admission hooks of a process share.
pub(super) struct AdmissionShared {
    pub(super) caches: Arc<Caches>,
    pub(super) api: ApiClient,
    pub(super) admitted: AdmittedWrites,
    pub(super) telemetry: Arc<Telemetry>,
    pub(super) panics: Counter,
}

pub(super) struct AdmissionHandler {
    pub(super) admission: Admission,
    pub(super) time_for_caches: Duration,
    pub(super) shared: Arc<AdmissionShared>,
}

/// Used instead of kube's type, which would decode the objects and reject the whole review if an object did not decode.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct AdmissionRequest<'a> {
    uid: String,
    kind: GroupVersionKind,
    operation: Operation,
    sub_resource: Option<String>,
    namespace: Option<String>,
    name: Option<String>,
    #[serde(default)]
    user_info: UserInfo,
    dry_run: Option<bool>,
    #[serde(borrow)]
    object: Option<&'a RawValue>,
    #[serde(borrow)]
    old_object: Option<&'a RawValue>,
}

impl AdmissionHandler {
    pub(super) async fn answer(self: Arc<Self>, body: Vec<u8>) -> Result<Value, HttpError> {
        let (request, rule): (AdmissionRequest, _) = (review_in(&body, KIND)?, &self.admission.rule);
        let kind = &rule.view.source.kind;
        if (&request.kind.api_version(), &*request.kind.kind) != (&kind.api_version, &*kind.kind) {
            return Err(HttpError::malformed(format_args!(
                "this webhook takes only a {} of {}",
                kind.kind, kind.api_version
            )));
        }
        let objects = match (request.operation, request.object, request.old_object) {
            (Operation::Delete, _, Some(deleted)) => ReviewedObjects { new: deleted.get(), old: None },
            (Operation::Create | Operation::Update, Some(new), old) => {
                ReviewedObjects { new: new.get(), old: old.map(RawValue::get) }
            }
            _ => return Err(HttpError::malformed("the review has no object")),
        };
        let key = ObjectKey::new(
            request.namespace.as_deref().filter(|_| kind.namespaced),
            &request.name.unwrap_or_default(),
        );
        let cx = AdmissionCx {
            caches: self.shared.caches.clone(),
            api: self.shared.api.clone(),
            operation: request.operation,
            subresource: request.sub_resource.filter(|name| !name.is_empty()),
            user: request.user_info,
            is_dry_run: request.dry_run.unwrap_or_default(),
            notes: Default::default(),
        };
        let span = tracing::error_span!("webhook", controller = rule.controller, hook = rule.hook, kind = &*kind.kind, %key, operation = ?cx.operation);
        let lifecycle = LifecycleUpdate::of(objects);
        let only_releases_deleted = lifecycle.as_ref().is_some_and(|update| update.only_releases_deleted);
        let mut response = match rule.operations.contains(&cx.operation) && !only_releases_deleted {
            true => self.run_hook(&cx, objects, key, lifecycle).instrument(span).await?,
            false => json!({"allowed": true}),
        };
        response["uid"] = json!(request.uid);
        Ok(json!({"apiVersion": KIND.0, "kind": KIND.1, "response": response}))
    }

    async fn run_hook(
        &self,
        cx: &AdmissionCx,
        objects: ReviewedObjects<'_>,
        key: ObjectKey,
        lifecycle: Option<LifecycleUpdate>,
    ) -> Result<Value, HttpError> {
        let Admission { rule, call, .. } = &self.admission;
        self.await_caches().await?;
        self.await_namespace(key.namespace()).await?;
        self.shared.admitted.catch_up(cx, &self.admission, &key).await;
        let ask = async |objects| {
            let result = attempt(rule.timeout, call(cx, objects)).await;
            AdmissionResult { result, notes: std::mem::take(&mut *cx.notes.lock()) }
        };
        let mut verdict = ask(objects).await;
        if let Some(stored) =
            objects.old.filter(|_| lifecycle.is_some_and(|update| verdict.may_be_waived_for(&update)))
        {
            verdict = verdict.beyond(&ask(ReviewedObjects { new: stored, old: Some(stored) }).await);
        }
        let AdmissionResult { result, notes: AdmissionNotes { denials, warnings, .. } } = verdict;
        let mut response = match result {
            Err(failure) => json!({"allowed": false, "status": self.status_of(&failure, key)}),
            Ok(_) if !denials.is_empty() => {
                tracing::debug!("denied, for {:?}", Vec::from_iter(denials.iter().map(|(field, _)| field)));
                json!({"allowed": false, "status": self.status_for(&denials, &key)})
            }
            Ok(patch) => {
                if !cx.is_dry_run {
                    self.shared.admitted.note(rule, cx, objects);
                }
                match patch {
                    Some(patch) => {
                        json!({"allowed": true, "patchType": "JSONPatch", "patch": BASE64_STANDARD.encode(patch)})
                    }
                    None => json!({"allowed": true}),
                }
            }
        };
        if !warnings.is_empty() {
            response["warnings"] = json!(warnings);
        }
        Ok(response)
    }

    /// Waits for the hook's caches. A cache that is not yet listed would look empty, and the hook could wrongly allow a
    /// write.
    async fn await_caches(&self) -> Result<(), HttpError> {
        let deadline = (self.shared.api.env.now() + self.time_for_caches).into();
        for (id, is_required) in &self.admission.stores {
            let store: &SharedStore = self.shared.caches.store(*id);
            let mut updates = store.updates.subscribe();
            while !(if *is_required { store.is_listed() } else { store.is_readable() }) {
                if store.is_absent() && store.last_error().is_none() && *is_required {
                    return Err(HttpError::of_server(format!(
                        "the hook reads {}, which the cluster does not serve. Install its CRD",
                        store.kind
                    )));
                } else if tokio::time::timeout_at(deadline, updates.changed()).await.is_err() {
                    let reason =
                        store.last_error().map_or("Try again".into(), |last_error| last_error.to_string());
                    return Err(HttpError::of_server(format!(
                        "the operator has not listed {} yet. {reason}",
                        store.kind
                    )));
                }
            }
        }
        Ok(())
    }

    /// Formats denials like the API server's own validation errors, so that kubectl lists the fields.
    /// Waits until the caches show the namespaces that match the operator's selector. The API server may know before
    /// the operator does that the object's own namespace has started to match.
    async fn await_namespace(&self, namespace: Option<&str>) -> Result<(), HttpError> {
        let (caches, Admission { rule, stores, .. }) = (&self.shared.caches, &self.admission);
        let Some(selected) = stores.keys().find_map(|id| caches.store(*id).selected_namespaces()) else {
            return Ok(());
        };
        let own = namespace.filter(|_| rule.view.follows_the_operator());
        let is_served = || own.is_none_or(|name| selected.standing(name) == NamespaceStanding::Served);
        let known = async { (selected.until_known(caches).await, selected.until(is_served).await) };
        let not_loaded = |_| {
            HttpError::of_server(
                "the operator has not loaded the namespaces that it serves yet. Try again".to_owned(),
            )
        };
        tokio::time::timeout(self.time_for_caches, known).await.map(drop).map_err(not_loaded)
    }

    fn status_for(&self, denials: &[(String, String)], key: &ObjectKey) -> Value {
        let lines = denials.iter().map(|(field, reason)| match field.as_str() {
            "" => reason.clone(),
            field => format!("{field}: {reason}"),
        });
        let (kind, message) = (&self.admission.rule.view.source.kind, Vec::from_iter(lines).join("; "));
        if denials.iter().all(|(field, _)| field.is_empty()) {
            return json!({"code": 403, "reason": "Forbidden", "message": message});
        }
        let causes = denials
            .iter()
            .map(|(field, reason)| json!({"reason": "FieldValueInvalid", "field": field, "message": reason}));
        let details = json!({"group": kind.group, "kind": *kind.kind, "name": key.name(), "causes": Vec::from_iter(causes)});
        json!({"code": 422, "reason": "Invalid", "message": message, "details": details})
    }

    fn status_of(&self, failure: &HookFailure, key: ObjectKey) -> Value {
        let rule = &self.admission.rule;
        let message = match failure {
            HookFailure::Error(error) if error.severity() == Severity::Permanent => {
                return json!({"code": 403, "reason": "Forbidden", "message": error.to_string()});
            }
            HookFailure::Panic(_) => {
                self.shared.panics.inc();
                "the hook panicked. The operator's log says why".to_owned()
            }
            failure => format!("the hook {failure}"),
        };
        let subject = Subject { controller: rule.controller, queue: None, key, member: None };
        self.shared.telemetry.log_failure(
            &subject,
            &format!("`{}` {failure}", rule.phase.name()),
            "The request is denied",
        );
        json!({"code": 500, "reason": "InternalError", "message": message})
    }
}
