//! One state of the cluster, as an invariant sees it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

use operator_core::Kind;
use parking_lot::Mutex;
use serde_json::Value;

use crate::naming::{self, Address, Territory};

/// A kind, by its API version and its plural.
pub(crate) type Resource = (String, String);

pub(crate) type Snapshot = BTreeMap<Address, Arc<Value>>;

/// The cluster at one moment of a [`Sweep`](crate::Sweep) or a [`Simulation`](crate::Simulation). An invariant can ask
/// it for objects of any kind.
///
/// Name an object as `namespace/name`. The name alone is enough if the object is in the cluster's namespace or is
/// cluster-scoped. The invariant fails if it reads an object that does not decode as a `K`.
pub struct State<'a> {
    pub(crate) objects: &'a Snapshot,
    pub(crate) before: &'a Snapshot,
    pub(crate) territory: &'a Territory,
    /// Every kind that the invariant has read.
    pub(crate) asked: &'a Mutex<BTreeSet<Resource>>,
    /// The member cluster that this state shows, or `None` for the operator's own.
    pub(crate) member: Option<&'a str>,
    /// Whether `objects` has the objects of the members too.
    pub(crate) has_members: bool,
}

impl<'a> State<'a> {
    /// The member cluster of this name at the same moment. It is empty until the scenario has added that member.
    ///
    /// Only a simulation knows the order of changes across clusters, so in a sweep this fails the invariant.
    #[track_caller]
    pub fn member(&self, name: &'a str) -> Self {
        assert!(
            self.has_members,
            "only in a `Simulation` can an invariant see a member. Check it in the scenario instead"
        );
        Self { member: Some(name), ..*self }
    }
}

impl State<'_> {
    /// Every object of the kind, as in [`Cluster::list`](crate::Cluster::list).
    #[track_caller]
    pub fn list<K: Kind>(&self) -> Vec<K> {
        self.decoded(
            self.objects
                .iter()
                .filter(|(address, _)| {
                    address.member() == (self.member, &K::group(&()))
                        && address.plural == K::plural(&())
                        && self.territory.includes(address.namespace.as_ref())
                })
                .map(|(_, object)| object),
        )
    }

    /// Returns the object with this name, if it exists in this state.
    #[track_caller]
    pub fn get<K: Kind>(&self, name: &str) -> Option<K> {
        let address =
            self.member.into_iter().fold(Address::of::<K>(name, &self.territory.own), Address::in_member);
        self.decoded(self.objects.get(&address).into_iter()).pop()
    }

    /// Returns the previous state, which differs from this state in one object. Use it for invariants about change,
    /// such as "an address never moves". For the first state, this returns the first state itself.
    pub fn before(&self) -> Self {
        Self { objects: self.before, ..*self }
    }

    #[track_caller]
    fn decoded<'o, K: Kind>(&self, objects: impl Iterator<Item = &'o Arc<Value>>) -> Vec<K> {
        self.asked.lock().insert((K::api_version(&()).into(), K::plural(&()).into()));
        match objects.map(|object| naming::decode(object)).collect() {
            Ok(objects) => objects,
            Err(error) => panic!("{error}"),
        }
    }
}

impl fmt::Debug for State<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list()
            .entries(self.objects.keys().map(|address| format!("{} {}", address.plural, address.key())))
            .finish()
    }
}
