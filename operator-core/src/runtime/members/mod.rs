//! Connects a term at home to the member clusters, for as long as that term lasts.
//!
//! The [`directory`] follows the source of members and the probes of their kubeconfigs. It opens one [`connection`] for
//! each cluster, however many members lead there. All of it belongs to the term, so a new leader lists each member
//! anew, and thereby sees what every earlier leader wrote.

mod connection;
mod directory;

use std::sync::Arc;

use futures::{StreamExt, stream::FuturesUnordered};
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;

use self::directory::{ConnectionWork, MemberDirectory};
use super::supervisor::Supervisor;
use crate::{
    cache::{Catalog, SharedStore, StoreId},
    controller::ControllerSpec,
    member::{MemberConfig, MemberFeed, kubeconfig::KubeconfigFeature, source::SecretLayout},
    term::Term,
    types::digest,
};

/// What a process needs in order to work in member clusters.
pub(crate) struct MemberSetup {
    pub(crate) feed: MemberFeed,
    pub(crate) allowed: Vec<KubeconfigFeature>,
    /// The caches that each member gets.
    pub(crate) catalog: Catalog,
    /// The values of `--kube-api-qps` and `--kube-api-burst`, which apply to each member separately.
    pub(crate) rate_limit: (f64, u32),
}

impl MemberSetup {
    /// The store of the members' Secrets, if the members come from Secrets.
    pub(crate) fn secrets(&self) -> Option<StoreId> {
        if let MemberFeed::Secrets(store, _) = self.feed { Some(store) } else { None }
    }
}

/// One term's view of the source of members.
enum MemberLists<'a> {
    Secrets {
        store: &'a SharedStore,
        layout: SecretLayout,
        own_namespace: &'a str,
        updates: watch::Receiver<()>,
    },
    Given(watch::Receiver<Option<Vec<MemberConfig>>>),
}

impl<'a> MemberLists<'a> {
    fn new(feed: &MemberFeed, home: &'a Term) -> Self {
        match feed {
            MemberFeed::Secrets(store, layout) => {
                let (store, own_namespace) = (home.caches().store(*store), &home.caches().namespaces.own);
                let mut updates = store.updates.subscribe();
                updates.mark_changed();
                Self::Secrets { store, layout: *layout, own_namespace, updates }
            }
            MemberFeed::Lists(lists) => {
                let mut lists = lists.clone();
                lists.mark_changed();
                Self::Given(lists)
            }
        }
    }

    /// Waits for the next whole list. For Secrets, also returns their digest.
    async fn next(&mut self) -> (Vec<MemberConfig>, Option<u64>) {
        match self {
            Self::Secrets { store, layout, own_namespace, updates } => {
                while updates.changed().await.is_ok() {
                    // A Secret that cannot be seen must not pass for deleted.
                    if store.is_listed() && store.denied_informers().next().is_none() {
                        let (entries, digest) = store.read(|store| {
                            (
                                Vec::from_iter(store.entries(None).cloned()),
                                digest::of_objects(store.stamps(None)),
                            )
                        });
                        let members =
                            entries.iter().filter_map(|entry| layout.member_in(&entry.record, own_namespace));
                        return (members.collect(), Some(digest));
                    }
                }
            }
            Self::Given(lists) => {
                while lists.changed().await.is_ok() {
                    if let Some(list) = lists.borrow_and_update().clone() {
                        return (list, None);
                    }
                }
            }
        }
        std::future::pending().await
    }
}

/// Works in the members until `home` ends, and then waits until no write to a member can land any more. `specs` are the
/// controllers of `home`. Returns whether all the hooks in the members have stopped.
pub(super) async fn serve(
    supervisor: &Supervisor,
    setup: &MemberSetup,
    home: &Arc<Term>,
    specs: &[Arc<ControllerSpec>],
    hooks_stopped: &CancellationToken,
) -> bool {
    let (reporter, mut reports) = mpsc::unbounded_channel();
    let mut directory = MemberDirectory::new(supervisor, setup, home, specs, hooks_stopped, reporter);
    let (mut lists, mut connections, mut have_stopped) =
        (MemberLists::new(&setup.feed, home), FuturesUnordered::<ConnectionWork>::new(), true);
    loop {
        tokio::select! {
            biased;
            () = home.closing().cancelled() => break,
            Some((uid, has_stopped)) = connections.next() => {
                have_stopped &= has_stopped;
                directory.note_closed(&uid);
            }
            (configs, digest) = lists.next() => directory.list(configs, digest),
            Some(first) = reports.recv() => {
                let others = std::iter::from_fn(|| reports.try_recv().ok());
                [first].into_iter().chain(others).for_each(|report| directory.note(report));
            }
        }
        connections.extend(directory.update());
    }
    connections.fold(have_stopped, async |all, (_, has_stopped)| all && has_stopped).await
}
