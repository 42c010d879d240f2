//! The writes of `plan`, which are laid over the cluster and never stored.
//!
//! A client with an [`Overlay`] sends each write as a dry run, and answers later requests for that object as if the
//! write had been stored. The server knows nothing of an earlier dry run, so the changes of each further one are
//! rebased onto the planned object.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use kube::core::{Status, response::StatusDetails};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{
    api::{Call, Failure, Patch, Request},
    http::{ApiClient, no_details},
};
use crate::{
    diff::versions::rebase,
    types::{ErrorKind, KindInfo, ObjectKey},
};

/// Planned resource versions count up from here. They are above any real one, so the caches keep a planned object
/// whatever their watches deliver.
const FIRST_VERSION: u64 = 1 << 62;

/// An object's cluster-wide identity: its kind, its API version and its key.
type ObjectIdentity = (Arc<str>, String, ObjectKey);

/// The planned writes in one cluster.
#[derive(Default)]
pub(crate) struct Overlay {
    objects: Mutex<BTreeMap<ObjectIdentity, Arc<tokio::sync::Mutex<Option<PlannedObject>>>>>,
    members: Mutex<BTreeMap<Arc<str>, Arc<Self>>>,
    /// Why the latest write to an object was refused.
    refusals: Mutex<BTreeMap<ObjectIdentity, String>>,
    /// What hooks have asked for that a plan must not do, such as a call to an outside system.
    withheld: Mutex<Vec<String>>,
    versions: AtomicU64,
}

/// One object that a plan has written.
#[derive(Clone)]
pub(crate) struct PlannedObject {
    pub(crate) kind: Arc<KindInfo>,
    pub(crate) key: ObjectKey,
    /// The object on the server.
    pub(crate) stored: Option<Value>,
    /// The object after the writes.
    pub(crate) planned: Option<Value>,
    /// Whether the stored object is deleted and another takes its name. `planned` then lacks the server's defaults.
    pub(crate) is_replaced: bool,
    /// The result of each manager's last apply, by the manager and by whether it went to the status.
    applied: BTreeMap<(Option<Arc<str>>, bool), Value>,
}

impl Overlay {
    pub(crate) fn of_member(&self, name: Arc<str>) -> Arc<Self> {
        self.members.lock().entry(name).or_default().clone()
    }

    pub(crate) fn members(&self) -> BTreeMap<Arc<str>, Arc<Self>> {
        self.members.lock().clone()
    }

    /// Records that `action` was left out, and returns the error message for the hook.
    pub(crate) fn withhold(&self, action: impl std::fmt::Display) -> String {
        let message = format!("a plan does not {action}");
        self.withheld.lock().push(message.clone());
        message
    }

    /// The messages of the refused writes and of the withheld actions.
    pub(crate) fn problems(&self) -> Vec<String> {
        let refusals = Vec::from_iter(self.refusals.lock().values().cloned());
        [refusals, self.withheld.lock().clone()].concat()
    }

    /// How many planned writes have changed an object, here and in the members.
    pub(crate) fn writes(&self) -> u64 {
        self.versions.load(Ordering::Relaxed)
            + self.members().values().map(|member| member.writes()).sum::<u64>()
    }

    /// Removes and returns the planned objects, in the order of their kinds and keys.
    pub(crate) fn take_objects(&self) -> Vec<PlannedObject> {
        let objects = std::mem::take(&mut *self.objects.lock());
        objects.into_values().filter_map(|slot| slot.try_lock().ok()?.take()).collect()
    }

    pub(super) async fn send(
        &self,
        api: &ApiClient,
        request: &Request,
        timeout: Duration,
    ) -> Result<String, Failure> {
        let id = identity(&request.kind, &request.key);
        let known = self.objects.lock().get(&id).cloned();
        match (&request.call, known) {
            (Call::List { .. } | Call::GetSchema, _) | (Call::Get, None) => {
                api.send_to_server(request, timeout).await
            }
            (Call::Get, Some(slot)) => match &*slot.lock().await {
                Some(object) => object.planned.as_ref().map(Value::to_string).ok_or_else(|| missing(request)),
                None => api.send_to_server(request, timeout).await,
            },
            _ => {
                let result = self.write(DryRunner { api, request, timeout }).await;
                let refusal = result.as_ref().err().filter(|failure| !failure.may_be_a_race());
                match refusal.map(|failure| request.error(failure).to_string()) {
                    _ if request.is_dry_run => {}
                    Some(message) => drop(self.refusals.lock().insert(id, message)),
                    None => drop(self.refusals.lock().remove(&id)),
                }
                result
            }
        }
    }

    async fn write(&self, server: DryRunner<'_>) -> Result<String, Failure> {
        let Request { call, kind, key, is_dry_run, .. } = server.request;
        // The server makes up the name of an object that has `generateName`.
        let created = if key.name().is_empty() { Some(server.dry_run(call.clone()).await?) } else { None };
        let name = created.as_ref().and_then(|object| object["metadata"]["name"].as_str());
        let key = name.map_or(key.clone(), |name| ObjectKey::new(key.namespace(), name));
        let slot = self.objects.lock().entry(identity(kind, &key)).or_default().clone();
        let mut slot = slot.lock().await;

        let stored =
            if matches!(call, Call::Create(_)) && slot.is_none() { None } else { server.get().await? };
        if let Some(object) = slot.as_mut().filter(|object| version_of(&object.stored) != version_of(&stored))
        {
            object.follow(stored);
            self.stamp(&mut object.planned);
            return Err(refusal(409, "Conflict", "it has changed while it was being planned"));
        }
        let is_first = slot.is_none();
        let mut object = slot.clone().unwrap_or_else(|| PlannedObject {
            kind: kind.clone(),
            key,
            planned: stored.clone(),
            stored,
            is_replaced: false,
            applied: BTreeMap::new(),
        });
        let before = object.planned.clone();
        let mut after = match created {
            Some(created) => Some(created),
            None if is_first => object.after_first_write(&server).await?,
            None => object.after_further_write(&server).await?,
        };
        if let Some((before, after)) = before.as_ref().zip(after.as_mut()) {
            for name in ["uid", "creationTimestamp", "resourceVersion"] {
                let kept = before["metadata"].get(name).cloned();
                after["metadata"].as_object_mut().into_iter().zip(kept).for_each(|(metadata, kept)| {
                    metadata.insert(name.into(), kept);
                });
            }
        }
        // When the last finalizer goes, the server returns the object under its previous version.
        let is_gone = after.as_ref().is_none_or(|after| is_deleting(after) && !has_finalizers(after));
        if after != before && !is_dry_run {
            if !is_gone {
                self.stamp(&mut after);
            }
            object.planned = after.clone().filter(|_| !is_gone);
            *slot = Some(object);
        }
        Ok(after.unwrap_or_else(|| json!({"kind": "Status"})).to_string())
    }

    fn stamp(&self, object: &mut Option<Value>) {
        let version = (FIRST_VERSION + self.versions.fetch_add(1, Ordering::Relaxed)).to_string();
        if let Some(metadata) = object.as_mut().and_then(|object| object["metadata"].as_object_mut()) {
            metadata.entry("uid").or_insert_with(|| json!(format!("planned-{version}")));
            metadata.insert("resourceVersion".into(), version.into());
        }
    }
}

impl PlannedObject {
    /// Takes in a change that someone else has made on the server.
    fn follow(&mut self, stored: Option<Value>) {
        self.planned = match (&self.stored, &stored) {
            _ if self.is_replaced => self.planned.take(),
            (Some(old), Some(new)) if old["metadata"]["uid"] == new["metadata"]["uid"] => {
                rebase(Some(old), self.planned.as_ref(), Some(new))
            }
            _ => stored.clone(),
        };
        (self.stored, self.applied) = (stored, BTreeMap::new());
    }

    /// The server checks the write's preconditions, since the write was planned from a version that the server has.
    async fn after_first_write(&mut self, server: &DryRunner<'_>) -> Result<Option<Value>, Failure> {
        let call = &server.request.call;
        let result = server.dry_run(call.clone()).await?;
        if matches!(call, Call::Delete(_)) {
            return Ok(self.stored.clone().and_then(|stored| deleted(stored, server.api)));
        } else if self.stored.as_ref().is_some_and(|stored| version(stored) != version(&result)) {
            return Err(refusal(409, "Conflict", "it has changed while it was being planned"));
        } else if matches!(call, Call::Patch(Patch::Apply(_)) | Call::PatchStatus(Patch::Apply(_))) {
            self.applied.insert(server.applier(), result.clone());
        }
        Ok(Some(result))
    }

    async fn after_further_write(&mut self, server: &DryRunner<'_>) -> Result<Option<Value>, Failure> {
        let (request, mut call) = (server.request, server.request.call.clone());
        let expected = take_preconditions(&mut call);
        let Some(mut object) = self.planned.clone() else {
            let (Call::Create(body) | Call::Patch(Patch::Apply(body))) = &call else {
                return Err(missing(request));
            };
            self.applied.clear();
            self.is_replaced = self.stored.is_some();
            return Ok(Some(if self.is_replaced { body.clone() } else { server.dry_run(call).await? }));
        };
        if expected.is_some_and(|expected| expected != *version(&object)) {
            return Err(refusal(409, "Conflict", "an earlier step of the plan has changed it"));
        }
        let is_on_server = self.stored.is_some() && !self.is_replaced;
        match &call {
            Call::Create(_) => return Err(refusal(409, "AlreadyExists", "it already exists")),
            Call::Delete(_) => return Ok(deleted(object, server.api)),
            Call::Replace(body) => object = body.clone(),
            Call::Patch(patch) | Call::PatchStatus(patch) | Call::SetFinalizers(patch) => match patch {
                Patch::Json(operations) => patch_in_place(&mut object, operations)?,
                Patch::Merge(body) => {
                    if is_on_server {
                        server.dry_run(call.clone()).await?;
                    }
                    json_patch::merge(&mut object, body);
                }
                Patch::Apply(body) => {
                    let can_dry_run =
                        is_on_server || (self.stored.is_none() && matches!(call, Call::Patch(_)));
                    let result = if can_dry_run { server.dry_run(call.clone()).await? } else { body.clone() };
                    let last = self.applied.insert(server.applier(), result.clone());
                    let base = last.as_ref().or(self.stored.as_ref().filter(|_| is_on_server));
                    return Ok(rebase(base, Some(&result), Some(&object)));
                }
            },
            Call::Get | Call::List { .. } | Call::GetSchema => {}
        }
        Ok(Some(object))
    }
}

/// Sends the requests that one planned write needs.
struct DryRunner<'a> {
    api: &'a ApiClient,
    request: &'a Request,
    timeout: Duration,
}

impl DryRunner<'_> {
    async fn dry_run(&self, call: Call) -> Result<Value, Failure> {
        let request = Request { is_dry_run: !matches!(call, Call::Get), call, ..self.request.clone() };
        self.api.send_to_server(&request, self.timeout).await?.parse().map_err(Failure::undecodable_reply)
    }

    async fn get(&self) -> Result<Option<Value>, Failure> {
        match self.dry_run(Call::Get).await {
            Err(failure) if failure.is_missing_object() => Ok(None),
            reply => reply.map(Some),
        }
    }

    fn applier(&self) -> (Option<Arc<str>>, bool) {
        (self.request.manager.clone(), matches!(self.request.call, Call::PatchStatus(_)))
    }
}

/// Removes the preconditions from `call`, and returns the resource version that they ask for.
fn take_preconditions(call: &mut Call) -> Option<Value> {
    let conditions = match call {
        Call::Get | Call::List { .. } | Call::GetSchema | Call::Create(_) => return None,
        Call::Delete(options) => options.get_mut("preconditions"),
        Call::Replace(body) => body.get_mut("metadata"),
        Call::Patch(patch) | Call::PatchStatus(patch) | Call::SetFinalizers(patch) => match patch {
            Patch::Apply(body) | Patch::Merge(body) => body.get_mut("metadata"),
            Patch::Json(operations) => {
                let guard = operations.get(0).filter(|first| first["path"] == "/metadata/resourceVersion");
                return guard.map(|guard| guard["value"].clone());
            }
        },
    };
    let conditions = conditions?.as_object_mut()?;
    conditions.remove("uid");
    conditions.remove("resourceVersion")
}

fn patch_in_place(object: &mut Value, operations: &Value) -> Result<(), Failure> {
    for operation in operations.as_array().into_iter().flatten() {
        let is_done = if operation["op"] == "test" {
            // To the API server, a field that is absent equals null.
            let found = operation["path"].as_str().and_then(|path| object.pointer(path));
            *found.unwrap_or(&Value::Null) == operation["value"]
        } else {
            serde_json::from_value(operation.clone())
                .is_ok_and(|step| json_patch::patch(object, &[step]).is_ok())
        };
        if !is_done {
            return Err(refusal(409, "Conflict", "an earlier step of the plan has changed it"));
        }
    }
    Ok(())
}

/// What is left of an object after its deletion has been asked for.
fn deleted(mut object: Value, api: &ApiClient) -> Option<Value> {
    object["metadata"]["deletionTimestamp"] = json!(api.env.wall_time().strftime("%FT%TZ").to_string());
    has_finalizers(&object).then_some(object)
}

pub(crate) fn is_deleting(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

fn has_finalizers(object: &Value) -> bool {
    object["metadata"]["finalizers"].get(0).is_some()
}

fn version(object: &Value) -> &Value {
    &object["metadata"]["resourceVersion"]
}

fn version_of(object: &Option<Value>) -> Option<&Value> {
    object.as_ref().map(version)
}

fn identity(kind: &KindInfo, key: &ObjectKey) -> ObjectIdentity {
    (kind.kind.clone(), kind.api_version.clone(), key.clone())
}

fn refusal(code: u16, reason: &str, message: &str) -> Failure {
    Failure::Status(Status::failure(message, reason).with_code(code).boxed())
}

fn missing(request: &Request) -> Failure {
    let mut status = Status::failure("an earlier step of the plan has deleted it", "NotFound").with_code(404);
    status.details = Some(StatusDetails { name: request.key.name().into(), ..no_details() });
    Failure::Status(status.boxed())
}

/// Fails for a request that could change the cluster. Every request of a client with an overlay passes this check.
pub(super) fn check_harmless<Body>(request: &http::Request<Body>) -> Result<(), Failure> {
    let is_dry_run =
        request.uri().query().is_some_and(|query| query.split('&').any(|pair| pair == "dryRun=All"));
    let is_read =
        request.method() == http::Method::GET && !request.headers().contains_key(http::header::UPGRADE);
    if is_read || is_dry_run {
        return Ok(());
    }
    Err(Failure::NotSent(ErrorKind::Forbidden, "a plan sends only reads and dry runs".into()))
}
