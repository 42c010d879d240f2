//! The caches that an operator's controllers declare. The catalog is filled in before there is any cluster.

use std::{any::TypeId, collections::BTreeSet, sync::Arc};

use k8s_openapi::api::core::v1::Namespace;

use super::{
    StoreId,
    entry::{Decoder, Grouping, GroupingId},
    residency::ShardRoutes,
    shared::WhenAbsent,
};
use crate::types::{Kind, KindInfo, Selectors, Source, View};

/// The stores and kinds that an operator's controllers declare.
#[derive(Clone, Default)]
pub(crate) struct Catalog {
    pub(super) stores: Vec<Declared>,
    /// Every kind that is read or written, in each of its versions.
    pub(super) used: Vec<Arc<KindInfo>>,
    /// The operator's namespace selector, and the store of the Namespaces.
    pub(super) selector: Option<(Selectors, StoreId)>,
}

#[derive(Clone)]
pub(super) struct Declared {
    type_id: TypeId,
    pub(super) view: View,
    pub(super) when_absent: WhenAbsent,
    pub(super) decoder: Decoder,
    pub(super) routes: Option<ShardRoutes>,
}

impl Catalog {
    pub(crate) fn store_of<K: Kind>(&mut self, view: View, when_absent: WhenAbsent) -> StoreId {
        let type_id = TypeId::of::<K>();
        let is_same = |known: &Declared| {
            known.type_id == type_id && known.view == view && known.when_absent == when_absent
        };
        StoreId::at(self.stores.iter().position(is_same).unwrap_or_else(|| {
            self.stores.push(Declared {
                type_id,
                view,
                when_absent,
                decoder: Decoder::of::<K>(),
                routes: None,
            });
            self.stores.len() - 1
        }))
    }

    /// Serves only the namespaces whose labels match `selector`.
    pub(crate) fn select_namespaces(&mut self, selector: Selectors) {
        self.selector = Some((selector, self.store_of_records(Namespaces::view())));
    }

    /// Adds a store for the runtime's own use, whose objects are not decoded.
    pub(crate) fn store_of_records(&mut self, view: View) -> StoreId {
        let (type_id, decoder) = (TypeId::of::<()>(), Decoder::none(view.source.kind.clone()));
        self.stores.push(Declared {
            type_id,
            view,
            when_absent: WhenAbsent::LastKnown,
            decoder,
            routes: None,
        });
        StoreId::at(self.stores.len() - 1)
    }

    /// Makes the store keep only stubs of the objects that no shard of this replica needs.
    pub(crate) fn divide(&mut self, store: StoreId, routes: ShardRoutes) {
        self.stores[store.position()].routes = Some(routes);
    }

    pub(crate) fn note_use(&mut self, kind: &Arc<KindInfo>) {
        if !self.used.contains(kind) {
            self.used.push(kind.clone());
        }
    }

    /// What each store of `kind` shows while the kind is not served.
    pub(crate) fn policies_of(&self, kind: &KindInfo) -> impl Iterator<Item = WhenAbsent> {
        self.stores
            .iter()
            .filter(move |store| *store.view.source.kind == *kind)
            .map(|store| store.when_absent)
    }

    /// The decoders of the stores that hold whole objects of `kind`.
    pub(crate) fn decoders_of(&self, kind: &KindInfo) -> impl Iterator<Item = &Decoder> {
        let holds_it =
            move |store: &&Declared| *store.view.source.kind == *kind && !store.view.source.metadata_only;
        self.stores.iter().filter(holds_it).map(|store| &store.decoder)
    }

    pub(crate) fn view_of(&self, store: StoreId) -> &View {
        &self.stores[store.position()].view
    }

    /// Makes the store hash the parts of each object, which a hook with the option `changes` needs.
    pub(crate) fn compare_parts(&mut self, store: StoreId) {
        self.stores[store.position()].decoder.compares_parts = true;
    }

    pub(crate) fn index_refusals(&mut self) {
        self.stores.iter_mut().for_each(|store| store.decoder.refusals = Some(Arc::default()));
    }

    pub(crate) fn add_grouping(&mut self, store: StoreId, grouping: Grouping) -> GroupingId {
        self.stores[store.position()].decoder.add_grouping(grouping)
    }
}

/// The namespaces that a view's defaults refer to.
#[derive(Clone)]
pub(crate) struct Namespaces {
    pub(crate) own: Arc<str>,
    /// The watched namespaces. If the set is empty, all namespaces are watched.
    pub(crate) watched: BTreeSet<String>,
}

impl Namespaces {
    /// What a namespace selector has to watch. A watch of only the matching Namespaces could not tell one that has
    /// stopped matching from one that was deleted.
    pub(crate) fn view() -> View {
        View::of(Source {
            kind: KindInfo::of::<Namespace>(),
            selectors: Selectors::default(),
            metadata_only: true,
        })
    }
}
