//! The watch that feeds both a store and a controller, in the programs on plain kube-rs.

use std::fmt::Debug;

use futures::Stream;
use k8s_openapi::NamespaceResourceScope;
use kube::{
    Api, Client, Resource,
    runtime::{
        WatchStreamExt,
        reflector::{self, Store},
        watcher,
    },
};
use serde::de::DeserializeOwned;

use crate::work::GIVEN;

pub trait Watched:
    Resource<DynamicType = (), Scope = NamespaceResourceScope>
    + Clone
    + Debug
    + DeserializeOwned
    + Send
    + Sync
    + 'static
{
}

impl<K> Watched for K where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>
        + Clone
        + Debug
        + DeserializeOwned
        + Send
        + Sync
        + 'static
{
}

/// The tuned variant strips `managedFields`.
pub fn watch<K: Watched>(
    client: &Client,
    config: watcher::Config,
) -> (Store<K>, impl Stream<Item = Result<K, watcher::Error>> + Send + use<K>) {
    let api = match &GIVEN.namespace {
        Some(namespace) => Api::namespaced(client.clone(), namespace),
        None => Api::all(client.clone()),
    };
    let strip = |object: &mut K| {
        if GIVEN.is_variant {
            object.meta_mut().managed_fields = None;
        }
    };
    let (store, writer) = reflector::store();
    (store, watcher(api, config).default_backoff().modify(strip).reflect(writer).touched_objects())
}
