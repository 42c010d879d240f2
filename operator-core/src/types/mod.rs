//! The types that every other module uses: kinds, keys, versions, selectors, views, errors and rate limits.
//!
//! Nothing here does I/O or depends on another module of the crate.

pub(crate) mod backoff;
pub(crate) mod borrowed_str;
pub(crate) mod cause;
pub(crate) mod cluster_error;
pub(crate) mod conditions;
pub(crate) mod digest;
pub(crate) mod error;
pub(crate) mod expiring_map;
pub(crate) mod hash;
pub(crate) mod key;
pub(crate) mod kind;
pub(crate) mod managers;
pub(crate) mod marks;
pub(crate) mod names;
pub(crate) mod need;
pub(crate) mod operation;
pub(crate) mod part;
pub(crate) mod request_info;
pub(crate) mod resource_name;
pub(crate) mod seal;
pub(crate) mod selectors;
pub(crate) mod shard;
pub(crate) mod small_map;
pub(crate) mod token_bucket;
pub(crate) mod verb;
pub(crate) mod version;
pub(crate) mod view;

pub(crate) use self::{
    backoff::{Backoff, LONGEST_DELAY},
    borrowed_str::BorrowedStr,
    cause::{Cause, ChangedObject},
    cluster_error::{ClusterError, ErrorKind, NotReady, RefusedField},
    conditions::Conditions,
    digest::Digest,
    error::{Error, Result, Severity},
    expiring_map::ExpiringMap,
    hash::{HashMap, HashSet},
    key::{IntoKey, Key, ObjectKey},
    kind::{AsObject, Kind, KindInfo, Namespaced},
    need::{Action, Need},
    operation::Operation,
    part::Part,
    request_info::RequestInfo,
    resource_name::ResourceName,
    seal::Seal,
    selectors::{LabelTest, Selectors},
    shard::{MAX_SHARDS, Shard, ShardSet, shard_of},
    small_map::SmallMap,
    token_bucket::TokenBucket,
    verb::Verb,
    version::Version,
    view::{Selection, Source, View},
};
