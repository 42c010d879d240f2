//! An entry is a record that is decoded as one Rust type. Decoding runs user code, so it must happen outside every
//! lock.
//!
//! A decoded object is several times the size of its JSON. So each version is decoded when it arrives, to validate it
//! and to find its groups, and is then decoded again for each read. An object stays decoded only if it is read often,
//! or in a list of its whole cache.

use std::{
    any::Any,
    fmt,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use kube::{api::DynamicObject, core::TypeMeta};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use super::{conditions::RefusalKeys, parts::PartDigests, record::Record};
use crate::types::{ClusterError, ErrorKind, HashSet, Kind, KindInfo, ObjectKey, marks};

pub(crate) type AnyObject = Arc<dyn Any + Send + Sync>;

/// Gives the groups of an object, for one `#[reconcile_all]` hook or index.
pub(crate) type Grouping = Box<dyn Fn(&AnyObject) -> Vec<ObjectKey> + Send + Sync>;

/// The position of a [`Grouping`] in its [`Decoder`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct GroupingId(pub(crate) usize);

impl GroupingId {
    /// The only grouping of [`Decoder::by_owner_label`].
    pub(crate) const BY_OWNER_LABEL: Self = Self(0);

    /// Groups the objects by the [headline](super::StatusCondition::headline) of their [`Record::refusal`].
    pub(crate) const BY_REFUSAL: Self = Self(usize::MAX);
}

/// An object stays decoded once it is read this many times between two calls of [`Entry::evict_unread`]. Init and the
/// first pass together read an object fewer times.
const READS_TO_KEEP: u8 = 4;

/// How many distinct lists of groups a [`Codec`] remembers, so that the members of a group share one list.
const MAX_SHARED_GROUPS: usize = 1024;

/// The groups that one object belongs to.
type Memberships = Arc<[(GroupingId, ObjectKey)]>;

#[derive(Clone)]
pub(crate) struct Entry {
    /// The newest version.
    pub(crate) record: Arc<Record>,
    /// The newest version that decoded.
    pub(crate) decoded: Option<Decoded>,
    /// Why the newest version did not decode.
    pub(crate) error: Option<Arc<DecodeError>>,
    /// The hashes of the object's parts. Present only if a hook on this store has the option `changes`.
    pub(crate) parts: Option<Box<PartDigests>>,
}

pub(crate) struct Decoded {
    record: Arc<Record>,
    codec: Arc<Codec>,
    groups: Memberships,
    /// The number of reads since the last eviction, and the decoded object if it is being kept.
    reads: Mutex<(u8, Option<AnyObject>)>,
}

impl Clone for Decoded {
    fn clone(&self) -> Self {
        Self {
            record: self.record.clone(),
            codec: self.codec.clone(),
            groups: self.groups.clone(),
            reads: Mutex::default(),
        }
    }
}

struct Codec {
    kind: Arc<KindInfo>,
    decode: fn(&Record, &KindInfo) -> Result<AnyObject, DecodeError>,
    /// The most recently decoded version. It is kept for one read, because a hook is probably about to read it.
    newest: Mutex<Option<(Arc<Record>, AnyObject)>>,
    memberships: Mutex<HashSet<Memberships>>,
}

impl Codec {
    fn shared(&self, groups: Vec<(GroupingId, ObjectKey)>) -> Memberships {
        if groups.is_empty() {
            return Memberships::default();
        }
        let mut known = self.memberships.lock();
        known.get(&*groups).cloned().unwrap_or_else(|| {
            if known.len() >= MAX_SHARED_GROUPS {
                known.clear();
            }
            let groups = Memberships::from(groups);
            known.insert(groups.clone());
            groups
        })
    }

    fn object_of(&self, record: &Arc<Record>) -> Result<AnyObject, DecodeError> {
        let newest = self.newest.lock().take_if(|(newest, _)| Arc::ptr_eq(newest, record));
        newest.map_or_else(|| (self.decode)(record, &self.kind), |(_, object)| Ok(object))
    }
}

impl Entry {
    /// An entry that only shows that the object exists. See [`residency`](super::residency).
    pub(super) fn stub(record: Record) -> Self {
        Self { record: Arc::new(record), decoded: None, error: None, parts: None }
    }

    /// Brings the JSON of entries that are about to be decoded into the processor's cache. In one short loop the
    /// reads from memory overlap, whereas decoding would wait for each in turn.
    pub(crate) fn prefetch(entries: &[Arc<Self>]) {
        std::hint::black_box(entries.iter().fold(0, |all, entry| all ^ entry.record.text.touch()));
    }

    pub(crate) fn is_stub(&self) -> bool {
        self.decoded.is_none() && self.error.is_none()
    }

    /// The newest version that decoded.
    pub(crate) fn object<K: Any + Send + Sync>(&self) -> Option<Arc<K>> {
        self.read(1).ok()
    }

    /// Like [`require`](Self::require), and the object stays decoded as if it had been read often.
    pub(crate) fn require_and_keep<K: Any + Send + Sync>(&self) -> Result<Arc<K>, ClusterError> {
        self.read(READS_TO_KEEP)
    }

    /// Like [`object`](Self::object), but returns the decoding error if no version has decoded.
    pub(crate) fn require<K: Any + Send + Sync>(&self) -> Result<Arc<K>, ClusterError> {
        self.read(1)
    }

    /// Drops the decoded object if it has not been read since the last call, and resets the count of reads.
    pub(crate) fn evict_unread(&self) {
        let Some(decoded) = &self.decoded else { return };
        let mut reads = decoded.reads.lock();
        let is_cold = std::mem::take(&mut reads.0) == 0;
        let _dropped_after_the_lock = reads.1.take_if(|_| is_cold);
        drop(reads);
    }

    fn read<K: Any + Send + Sync>(&self, weight: u8) -> Result<Arc<K>, ClusterError> {
        let misuse =
            || ClusterError::new(ErrorKind::Invalid, "a handle was used with another operator's context");
        let Some(Decoded { record, codec, reads, .. }) = &self.decoded else {
            let key = &self.record.key;
            let not_loaded = || ClusterError::new(ErrorKind::NotSynced, format!("{key} is not loaded yet"));
            return Err(self.error.as_ref().map_or_else(not_loaded, |error| error.about(key)));
        };
        let (count, kept) = {
            let mut reads = reads.lock();
            reads.0 = reads.0.saturating_add(weight);
            reads.clone()
        };
        let object = match kept {
            Some(kept) => kept,
            None => {
                let object = codec.object_of(record).map_err(|error| error.about(&record.key))?;
                if count >= READS_TO_KEEP {
                    reads.lock().1 = Some(object.clone());
                }
                object
            }
        };
        object.downcast().map_err(|_| misuse())
    }

    pub(crate) fn groups(&self) -> impl Iterator<Item = &(GroupingId, ObjectKey)> {
        self.decoded.iter().flat_map(|decoded| &*decoded.groups)
    }
}

/// Turns records into entries.
#[derive(Clone)]
pub(crate) struct Decoder {
    codec: Arc<Codec>,
    groupings: Vec<Arc<Grouping>>,
    pub(super) compares_parts: bool,
    /// Present if there is a status page, which needs [`GroupingId::BY_REFUSAL`].
    pub(super) refusals: Option<Arc<RefusalKeys>>,
}

impl Decoder {
    pub(crate) fn of<K: Kind>() -> Self {
        Self::new(KindInfo::of::<K>(), |record, kind| Ok(Arc::new(record.decode::<K>(kind)?)))
    }

    /// Decodes into `DynamicObject`, with `apiVersion` and `kind` taken from `kind`. The server omits both from the
    /// items of a built-in list, and a metadata-only list says `PartialObjectMetadata`.
    pub(crate) fn dynamic(kind: Arc<KindInfo>) -> Self {
        Self::new(kind, |record, kind| {
            let types = Some(TypeMeta { api_version: kind.api_version.clone(), kind: kind.kind.to_string() });
            Ok(Arc::new(DynamicObject { types, ..record.decode(kind)? }))
        })
    }

    /// A decoder that decodes nothing, for a store whose readers use only the records.
    pub(crate) fn none(kind: Arc<KindInfo>) -> Self {
        Self::new(kind, |_, _| Ok(Arc::new(())))
    }

    /// A decoder that decodes nothing, and indexes the records by the label [`marks::OWNER_UID`] under the grouping
    /// [`GroupingId::BY_OWNER_LABEL`].
    pub(crate) fn by_owner_label(kind: Arc<KindInfo>) -> Self {
        let mut decoder = Self::new(kind, |record, _| {
            Ok(Arc::new(record.label(marks::OWNER_UID).map(|uid| ObjectKey::new(None, uid))))
        });
        decoder.add_grouping(Box::new(|owner| {
            Vec::from_iter(owner.downcast_ref::<Option<ObjectKey>>().cloned().flatten())
        }));
        decoder
    }

    fn new(kind: Arc<KindInfo>, decode: fn(&Record, &KindInfo) -> Result<AnyObject, DecodeError>) -> Self {
        Self {
            codec: Arc::new(Codec { kind, decode, newest: Mutex::default(), memberships: Mutex::default() }),
            groupings: Vec::new(),
            compares_parts: false,
            refusals: None,
        }
    }

    pub(crate) fn add_grouping(&mut self, grouping: Grouping) -> GroupingId {
        self.groupings.push(Arc::new(grouping));
        GroupingId(self.groupings.len() - 1)
    }

    pub(crate) fn entry(&self, record: Arc<Record>) -> Entry {
        let decoded = catch_unwind(AssertUnwindSafe(|| self.decoded(&record)));
        let decoded = decoded.unwrap_or_else(|_| {
            Err(DecodeError {
                kind: self.codec.kind.kind.clone(),
                path: ".".into(),
                problem: "its `Deserialize` or a function that groups it panicked".into(),
            })
        });
        let parts = self.compares_parts.then(|| Box::new(PartDigests::of(&record)));
        match decoded {
            Ok(decoded) => Entry { record, decoded: Some(decoded), error: None, parts },
            Err(error) => Entry { record, decoded: None, error: Some(Arc::new(error)), parts },
        }
    }

    fn decoded(&self, record: &Arc<Record>) -> Result<Decoded, DecodeError> {
        let object = (self.codec.decode)(record, &self.codec.kind)?;
        let groups = self.groupings.iter().enumerate().flat_map(|(position, grouping)| {
            grouping(&object).into_iter().map(move |group| (GroupingId(position), group))
        });
        let refusal = self.refusals.as_ref().and_then(|keys| keys.of(record));
        let groups =
            self.codec.shared(groups.chain(refusal.map(|key| (GroupingId::BY_REFUSAL, key))).collect());
        let _dropped_after_the_lock = self.codec.newest.lock().replace((record.clone(), object));
        Ok(Decoded { record: record.clone(), codec: self.codec.clone(), groups, reads: Mutex::default() })
    }
}

impl Record {
    /// The object as hooks see it.
    pub(crate) fn decode<K: DeserializeOwned>(&self, kind: &KindInfo) -> Result<K, DecodeError> {
        self.read_json_for_hooks(|json| decode(json, kind))
    }
}

pub(crate) fn decode<K: DeserializeOwned>(json: &str, kind: &KindInfo) -> Result<K, DecodeError> {
    // Tracking the path costs time, so it is done only to explain a failure.
    serde_json::from_str(json).or_else(|_| {
        serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(json))
            .map_err(|error| DecodeError::new(kind, error.path().to_string(), &error.inner().to_string()))
    })
}

/// Where and why an object failed to decode. The error never quotes a value, which could come from a Secret.
#[derive(Debug)]
pub(crate) struct DecodeError {
    kind: Arc<str>,
    pub(crate) path: String,
    pub(crate) problem: String,
}

impl DecodeError {
    fn new(kind: &KindInfo, mut path: String, serde_message: &str) -> Self {
        path.truncate(path.floor_char_boundary(200));
        let message = serde_message.rsplit_once(" at line ").map_or(serde_message, |(message, _)| message);
        let quotes_nothing =
            ["missing field", "recursion limit"].iter().any(|start| message.starts_with(start));
        let is_serdes_own =
            ["invalid type", "invalid value", "invalid length", "unknown variant", "unknown field"]
                .iter()
                .any(|start| message.starts_with(start));
        let problem = match message.rsplit_once(", expected ") {
            _ if quotes_nothing => message.to_owned(),
            Some((_, expected)) if is_serdes_own => format!("expected {expected}"),
            _ => "the Rust type refuses the value".to_owned(),
        };
        Self { kind: kind.kind.clone(), path, problem }
    }

    pub(crate) fn about(&self, key: &ObjectKey) -> ClusterError {
        let message = format!("{} {key} does not decode: {self}. Correct or delete the object", self.kind);
        ClusterError::new(ErrorKind::Undecodable, message)
    }
}

impl fmt::Display for DecodeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "at `{}`, {}", self.path.escape_debug(), self.problem)
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::{Secret, Service};

    use super::*;

    fn error_of<K: Kind>(json: &str) -> String {
        decode::<K>(json, &KindInfo::of::<K>()).err().unwrap().to_string()
    }

    #[test]
    fn an_object_stays_decoded_only_while_it_is_read_often() {
        let entry = crate::testing::grouping_decoder().entry(crate::testing::record(1, "uid", 1, Some(1)));
        let is_kept =
            || Arc::strong_count(&entry.object::<k8s_openapi::api::core::v1::ConfigMap>().unwrap()) > 1;
        assert_eq!([(); 4].map(|()| is_kept()), [false, false, false, true]);
        entry.evict_unread();
        assert!(is_kept());
        entry.evict_unread();
        entry.evict_unread();
        assert!(!is_kept());
        entry.require_and_keep::<k8s_openapi::api::core::v1::ConfigMap>().unwrap();
        assert!(is_kept());
    }

    #[test]
    fn a_decode_error_names_the_field_and_never_the_value() {
        let service = r#"{"metadata":{"name":"a"},"spec":{"ports":[{"port":"marker"}]}}"#;
        assert_eq!(error_of::<Service>(service), "at `spec.ports[0].port`, expected i32");
        let secret = r#"{"metadata":{"name":"a"},"data":{"key":"marker, expected marker"}}"#;
        assert_eq!(error_of::<Secret>(secret), "at `data.key`, the Rust type refuses the value");
    }
}
