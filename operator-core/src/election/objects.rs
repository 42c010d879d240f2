//! The Lease and the ConfigMap of a lock, in the formats that client-go reads and writes.

use std::{sync::Arc, time::Duration};

use k8s_openapi::{
    api::{coordination::v1::Lease, core::v1::ConfigMap},
    jiff::Timestamp,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    annotations::ASSIGNMENT,
    record::{LockRecord, Snapshot, Stored},
    settings::{ElectionError, Lock, LockType, LockUse, MEMBER_OF, Timings},
    sharded::{LockWriter, SHARDED_LEADER, ShardedLeader},
};
use crate::{
    client::{ApiClient, BodyFields, Call, Failure, Request, body},
    types::{ClusterError, ErrorKind, KindInfo, ObjectKey},
};

const LEADER_ANNOTATION: &str = "control-plane.alpha.kubernetes.io/leader";
const HANDOVER_ANNOTATION: &str = "operator-core/handover";
const MANAGER: &str = "leader-election";

/// How one kind of object serializes the lock record.
struct RecordFormat {
    transitions: &'static str,
    time_format: &'static str,
}

/// A Lease's times need exactly six fractional digits.
const LEASE: RecordFormat =
    RecordFormat { transitions: "leaseTransitions", time_format: "%Y-%m-%dT%H:%M:%S.%6fZ" };
const CONFIG_MAP: RecordFormat =
    RecordFormat { transitions: "leaderTransitions", time_format: "%Y-%m-%dT%H:%M:%SZ" };

impl RecordFormat {
    fn read(&self, fields: &Value) -> LockRecord {
        let text = |name| fields.get(name).and_then(Value::as_str);
        let number =
            |name| fields.get(name).and_then(Value::as_i64).and_then(|number| i32::try_from(number).ok());
        let seconds = number("leaseDurationSeconds").and_then(|seconds| u64::try_from(seconds).ok());
        LockRecord {
            holder: text("holderIdentity").unwrap_or_default().to_owned(),
            duration: Duration::from_secs(seconds.unwrap_or_default()),
            acquired: text("acquireTime").and_then(|time| time.parse().ok()),
            renewed: text("renewTime").and_then(|time| time.parse().ok()),
            transitions: number(self.transitions).unwrap_or_default(),
        }
    }

    fn write(&self, record: &LockRecord) -> Value {
        json!({
            "holderIdentity": record.holder,
            "leaseDurationSeconds": record.duration.as_secs(),
            "acquireTime": self.time(record.acquired),
            "renewTime": self.time(record.renewed),
            self.transitions: record.transitions,
        })
    }

    fn time(&self, time: Option<Timestamp>) -> Option<String> {
        time.map(|time| time.strftime(self.time_format).to_string())
    }
}

/// The note that a departing leader leaves on the Lease. Another program can hold and release the lock without erasing
/// the note, so `released` has the time of the release that the note belongs to.
#[derive(Serialize, Deserialize)]
struct HandoverNote {
    released: String,
    caches: Value,
}

pub(super) enum LockError {
    Conflict,
    Transient(ClusterError),
    Fatal(ElectionError),
}

struct LockObject {
    kind: Arc<KindInfo>,
    is_lease: bool,
    /// The object as last seen, so that a write keeps whatever else it holds.
    seen: Option<BodyFields>,
}

pub(super) struct LockObjects {
    api: ApiClient,
    key: ObjectKey,
    identity: String,
    timings: Timings,
    usage: LockUse,
    objects: Vec<LockObject>,
}

impl LockObjects {
    pub(super) fn new(api: ApiClient, key: ObjectKey, lock: &Lock, identity: String) -> Self {
        let config_map = LockObject { kind: KindInfo::of::<ConfigMap>(), is_lease: false, seen: None };
        let lease = LockObject { kind: KindInfo::of::<Lease>(), is_lease: true, seen: None };
        let objects = match lock.lock_type {
            LockType::Leases => vec![lease],
            LockType::ConfigMapsLeases => vec![config_map, lease],
        };
        Self { api, key, identity, timings: lock.timings, usage: lock.usage.clone(), objects }
    }

    pub(super) async fn read(&mut self) -> Result<Snapshot, LockError> {
        for object in &mut self.objects {
            let request = Request::new(Call::Get, &object.kind, &self.key);
            object.seen = match exchange(&self.api, &request, self.timings.call_timeout()).await {
                Err(failure) if failure.is_missing_object() => None,
                reply => Some(reply.map_err(|failure| LockError::Transient(request.error(&failure)))?),
            };
        }
        let has_field = |name| self.lease().and_then(|lease| lease.get("spec")?.get(name)).is_some();
        if has_field("strategy") || has_field("preferredHolder") {
            return Err(LockError::Fatal(ElectionError(format!(
                "the Lease {} has a `strategy` or `preferredHolder`, so it belongs to coordinated leader election. \
                 Choose another name for the lock",
                self.key
            ))));
        }
        Ok(self.snapshot())
    }

    /// Writes `record` to every object. `caches` becomes the hand-over note, and `None` erases the
    /// previous leader's note.
    pub(super) async fn write(
        &mut self,
        record: &LockRecord,
        caches: Option<&Value>,
    ) -> Result<Snapshot, LockError> {
        let is_sharded = self.usage == LockUse::ShardedLeader;
        // An unsharded replica may lead once no shard is assigned. It gets no note, which would not cover the shards.
        let is_for_anyone = record.holder.is_empty() && self.annotation(ASSIGNMENT).is_none();
        let sharded = (is_sharded && !is_for_anyone)
            .then(|| ShardedLeader::writing(record, &self.identity, self.timings));
        let record = sharded.as_ref().map_or(record, |(_, stored)| stored);
        let note = LEASE.time(record.renewed).zip(caches.filter(|_| !(is_sharded && is_for_anyone)).cloned());
        let note = note.map(|(released, caches)| json!(HandoverNote { released, caches }).to_string());
        for object in &mut self.objects {
            let mut fields = object
                .seen
                .clone()
                .unwrap_or_else(|| body::identified(BodyFields::new(), &object.kind, &self.key));
            if object.is_lease {
                fields.insert("spec".into(), LEASE.write(record));
                annotate(&mut fields, HANDOVER_ANNOTATION, note.clone());
                annotate(
                    &mut fields,
                    SHARDED_LEADER,
                    sharded.as_ref().map(|(leader, _)| json!(leader).to_string()),
                );
                if let (LockUse::Member(lock), None) = (&self.usage, &object.seen) {
                    body::edit_metadata(&mut fields, |metadata| {
                        _ = metadata.insert("labels".into(), json!({MEMBER_OF: lock}))
                    });
                }
            } else {
                annotate(&mut fields, LEADER_ANNOTATION, Some(CONFIG_MAP.write(record).to_string()));
            }
            let call = if object.seen.is_some() {
                Call::Replace(fields.into())
            } else {
                Call::Create(fields.into())
            };
            let request =
                Request { manager: Some(MANAGER.into()), ..Request::new(call, &object.kind, &self.key) };
            object.seen = Some(exchange(&self.api, &request, self.timings.call_timeout()).await.map_err(
                |failure| {
                    let error = request.error(&failure);
                    match error.kind() {
                        ErrorKind::Stale | ErrorKind::AlreadyExists => LockError::Conflict,
                        _ => LockError::Transient(error),
                    }
                },
            )?);
        }
        Ok(self.snapshot())
    }

    /// The previous leader's hand-over note, if the lock is still exactly as that leader released it.
    pub(super) fn handover(&self) -> Option<Value> {
        let note: HandoverNote =
            serde_json::from_str(annotation(self.lease()?, HANDOVER_ANNOTATION)?).ok()?;
        let released = note.released.parse().ok();
        let is_that_release = |object: &LockObject| {
            let format = if object.is_lease { LEASE } else { CONFIG_MAP };
            let record = self.understood(object).map(|stored| stored.record);
            record.is_some_and(|record| {
                record.holder.is_empty() && format.time(record.renewed) == format.time(released)
            })
        };
        (released.is_some() && self.objects.iter().all(is_that_release)).then_some(note.caches)
    }

    pub(super) fn annotation(&self, name: &str) -> Option<&str> {
        annotation(self.lease()?, name)
    }

    /// Sets an annotation of the Lease that the next write will send.
    pub(super) fn annotate(&mut self, name: &str, text: Option<String>) {
        if let Some(lease) = self.objects.last_mut().and_then(|lease| lease.seen.as_mut()) {
            annotate(lease, name, text);
        }
    }

    pub(super) fn writer(&self) -> LockWriter {
        let stored = self.objects.last().and_then(LockObject::stored);
        let of =
            |stored: Stored| LockWriter::of(&stored.record, self.annotation(SHARDED_LEADER), self.timings);
        stored.map(of).unwrap_or_default()
    }

    /// What the object means to this candidate.
    fn understood(&self, object: &LockObject) -> Option<Stored> {
        let mut stored = object.stored()?;
        let annotation = self.annotation(SHARDED_LEADER).filter(|_| self.usage == LockUse::ShardedLeader);
        if let Some(leader) = ShardedLeader::of(&stored.record, annotation) {
            stored.record = leader.meaning(stored.record);
        }
        Some(stored)
    }

    fn lease(&self) -> Option<&BodyFields> {
        self.objects.last()?.seen.as_ref()
    }

    fn snapshot(&self) -> Snapshot {
        Snapshot(self.objects.iter().map(|object| self.understood(object)).collect())
    }
}

impl LockObject {
    fn stored(&self) -> Option<Stored> {
        let object = self.seen.as_ref()?;
        let meta = |name| {
            object.get("metadata").and_then(|metadata| metadata.get(name)?.as_str()).unwrap_or_default()
        };
        let record = if self.is_lease {
            object.get("spec").map(|spec| LEASE.read(spec))
        } else {
            let annotation =
                annotation(object, LEADER_ANNOTATION).and_then(|text| serde_json::from_str(text).ok());
            annotation.map(|fields| CONFIG_MAP.read(&fields))
        };
        Some(Stored {
            uid: meta("uid").into(),
            version: meta("resourceVersion").into(),
            record: record.unwrap_or_default(),
        })
    }
}

async fn exchange(api: &ApiClient, request: &Request, timeout: Duration) -> Result<BodyFields, Failure> {
    serde_json::from_str(&api.send(request, timeout).await?).map_err(Failure::undecodable_reply)
}

fn annotation<'a>(object: &'a BodyFields, name: &str) -> Option<&'a str> {
    object.get("metadata")?.get("annotations")?.get(name)?.as_str()
}

fn annotate(object: &mut BodyFields, name: &str, value: Option<String>) {
    body::edit_metadata(object, |metadata| {
        if let Value::Object(annotations) = metadata.entry("annotations").or_insert_with(|| json!({})) {
            match value {
                Some(value) => annotations.insert(name.into(), value.into()),
                None => annotations.remove(name),
            };
        }
    });
}
