//! The caches that an operator's controllers declare. The catalog is filled in before there is any cluster.

use std::{any::TypeId, collections::BTreeSet, sync::Arc};

use super::{
    StoreId,
    entry::{Decoder, Grouping, GroupingId},
    shared::WhenAbsent,
};
use crate::types::{Kind, KindInfo, View};

/// The stores and kinds that an operator's controllers declare.
#[derive(Default)]
pub(crate) struct Catalog {
    pub(super) stores: Vec<Declared>,
    /// Every kind that is read or written, in each of its versions.
    pub(super) used: Vec<Arc<KindInfo>>,
}

pub(super) struct Declared {
    type_id: TypeId,
    pub(super) view: View,
    pub(super) when_absent: WhenAbsent,
    pub(super) decoder: Decoder,
}

impl Catalog {
    pub(crate) fn store_of<K: Kind>(&mut self, view: View, when_absent: WhenAbsent) -> StoreId {
        let type_id = TypeId::of::<K>();
        let is_same = |known: &Declared| {
            known.type_id == type_id && known.view == view && known.when_absent == when_absent
        };
        StoreId(self.stores.iter().position(is_same).unwrap_or_else(|| {
            self.stores.push(Declared { type_id, view, when_absent, decoder: Decoder::of::<K>() });
            self.stores.len() - 1
        }))
    }

    pub(crate) fn note_use(&mut self, kind: &Arc<KindInfo>) {
        if !self.used.contains(kind) {
            self.used.push(kind.clone());
        }
    }

    pub(crate) fn view_of(&self, StoreId(position): StoreId) -> &View {
        &self.stores[position].view
    }

    /// Makes the store hash the parts of each object, which a hook with the option `changes` needs.
    pub(crate) fn compare_parts(&mut self, StoreId(position): StoreId) {
        self.stores[position].decoder.compares_parts = true;
    }

    pub(crate) fn add_grouping(&mut self, StoreId(position): StoreId, grouping: Grouping) -> GroupingId {
        self.stores[position].decoder.add_grouping(grouping)
    }
}

/// The namespaces that a view's defaults refer to.
pub(crate) struct Namespaces {
    pub(crate) own: Arc<str>,
    /// The watched namespaces. If the set is empty, all namespaces are watched.
    pub(crate) watched: BTreeSet<String>,
}
