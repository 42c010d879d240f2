//! What is known of each member, and which cluster it leads to.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use futures::future::BoxFuture;
use tokio::sync::mpsc;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{MemberSetup, connection::MemberConnection};
use crate::{
    client::Connector,
    controller::ControllerSpec,
    member::{MemberConfig, Reachability, probe::keep_probing},
    runtime::{failure::in_one_line, groups::IN_MEMBER, supervisor::Supervisor},
    term::{EndReason, ListedMember, ListedMembers, MemberStanding, Term},
};

/// A finding about one revision of a member's kubeconfig.
pub(super) struct ProbeReport {
    name: Arc<str>,
    revision: u64,
    found: Reachability,
}

/// The work in one cluster. It ends with the cluster's UID, and with whether its hooks have stopped.
pub(super) type ConnectionWork = BoxFuture<'static, (Arc<str>, bool)>;

struct DirectoryEntry {
    config: MemberConfig,
    /// Absent if the kubeconfig was refused.
    probed: Option<ProbedKubeconfig>,
    uid: Option<Arc<str>>,
    standing: MemberStanding,
    is_probed: bool,
    listed_at: Instant,
}

struct ProbedKubeconfig {
    revision: u64,
    connector: Arc<Connector>,
    _probes: AbortOnDropHandle<()>,
}

impl DirectoryEntry {
    /// The member's connector, if its last probe has succeeded.
    fn working_connector(&self) -> Option<&Arc<Connector>> {
        let is_working = self.is_probed && self.standing == MemberStanding::Reached;
        self.probed.as_ref().filter(|_| is_working).map(|probed| &probed.connector)
    }
}

pub(super) struct MemberDirectory<'a> {
    supervisor: &'a Supervisor,
    setup: &'a MemberSetup,
    home: &'a Arc<Term>,
    specs: &'a [Arc<ControllerSpec>],
    hooks_stopped: &'a CancellationToken,
    reporter: mpsc::UnboundedSender<ProbeReport>,
    entries: BTreeMap<Arc<str>, DirectoryEntry>,
    source_digest: Option<u64>,
    /// By the cluster's UID. A connection that is closing stays here, so that no second writer starts beside it.
    connections: BTreeMap<Arc<str>, MemberConnection>,
    revisions: u64,
    connections_opened: u32,
}

impl<'a> MemberDirectory<'a> {
    pub(super) fn new(
        supervisor: &'a Supervisor,
        setup: &'a MemberSetup,
        home: &'a Arc<Term>,
        specs: &'a [Arc<ControllerSpec>],
        hooks_stopped: &'a CancellationToken,
        reporter: mpsc::UnboundedSender<ProbeReport>,
    ) -> Self {
        let (entries, source_digest, connections, revisions, connections_opened) = Default::default();
        Self {
            supervisor,
            setup,
            home,
            specs,
            hooks_stopped,
            reporter,
            entries,
            source_digest,
            connections,
            revisions,
            connections_opened,
        }
    }

    /// Takes a new list of all the members.
    pub(super) fn list(&mut self, configs: Vec<MemberConfig>, digest: Option<u64>) {
        let mut before = std::mem::take(&mut self.entries);
        for config in configs {
            let name = config.member.name.clone();
            if self.entries.contains_key(&name) {
                tracing::warn!("the source of members lists {name:?} twice. Only the first counts");
                continue;
            }
            let entry = match before.remove(&name) {
                Some(known) if known.config.kubeconfig == config.kubeconfig => {
                    DirectoryEntry { config, ..known }
                }
                known => self.try_kubeconfig(config, known),
            };
            self.entries.insert(name, entry);
        }
        self.source_digest = digest;
        for gone in before.values() {
            if gone.uid.is_none() || self.entries.values().all(|other| other.uid != gone.uid) {
                self.warn(
                    &gone.config,
                    "MemberGivenUp",
                    "it is given up. What the operator has written there stays, and no owner waits for it",
                );
            }
        }
    }

    /// Until the new kubeconfig has been probed, the member stands as it did. So new credentials disturb nothing.
    fn try_kubeconfig(&mut self, config: MemberConfig, known: Option<DirectoryEntry>) -> DirectoryEntry {
        let (env, cluster) = (self.home.env(), self.home.cluster());
        let (uid, standing, listed_at) = known
            .map_or((None, MemberStanding::Connecting, env.now()), |known| {
                (known.uid, known.standing, known.listed_at)
            });
        match config.connect(&cluster.connector, &cluster.caches.operator, &self.setup.allowed) {
            Ok((connector, api)) => {
                self.revisions += 1;
                let (name, revision, reporter) =
                    (config.member.name.clone(), self.revisions, self.reporter.clone());
                let report =
                    move |found| _ = reporter.send(ProbeReport { name: name.clone(), revision, found });
                let _probes = env.spawn_supervised("probes a member cluster", keep_probing(api, report));
                let probed = Some(ProbedKubeconfig { revision, connector: Arc::new(connector), _probes });
                DirectoryEntry { config, probed, uid, standing, is_probed: false, listed_at }
            }
            Err(problem) => {
                self.warn(&config, "KubeconfigRefused", &problem);
                let standing = MemberStanding::Refused(problem.into());
                DirectoryEntry { config, probed: None, uid, standing, is_probed: true, listed_at }
            }
        }
    }

    pub(super) fn note(&mut self, ProbeReport { name, revision, found }: ProbeReport) {
        let is_current =
            |entry: &DirectoryEntry| entry.probed.as_ref().is_some_and(|probed| probed.revision == revision);
        let Some(entry) = self.entries.get_mut(&name).filter(|entry| is_current(entry)) else { return };
        let (standing, uid) = match found {
            Reachability::Reached(uid) => (MemberStanding::Reached, Some(uid)),
            Reachability::Unreachable(reason) => {
                (MemberStanding::Unreachable(in_one_line(&reason).into()), entry.uid.clone())
            }
            Reachability::Unauthorized(reason) => {
                (MemberStanding::Unauthorized(in_one_line(&reason).into()), entry.uid.clone())
            }
        };
        entry.is_probed = true;
        let before =
            (std::mem::replace(&mut entry.standing, standing), std::mem::replace(&mut entry.uid, uid));
        let entry = &self.entries[&name];
        if entry.standing != before.0 {
            match entry.standing.problem() {
                Some(problem) => self.warn(&entry.config, "MemberUnavailable", problem),
                None => tracing::info!(cluster = &*name, "the member {name} answers"),
            }
        }
        if entry.uid != before.1 {
            if before.1.is_some() && self.entries.values().all(|other| other.uid != before.1) {
                self.warn(
                    &entry.config,
                    "MemberGivenUp",
                    "it is another cluster now. What the operator has written to the earlier one stays there",
                );
            }
            if let Some((other, _)) =
                self.entries.iter().find(|(other, known)| **other != name && known.uid == entry.uid)
            {
                self.warn(
                    &entry.config,
                    "DuplicateMember",
                    &format!("it is the same cluster as {other}, so the two count as one"),
                );
            }
        }
    }

    pub(super) fn note_closed(&mut self, uid: &str) {
        self.connections.remove(uid);
    }

    /// Brings the connections in line with the members, and tells the hooks. Returns the work of each new connection.
    pub(super) fn update(&mut self) -> Vec<ConnectionWork> {
        let mut by_cluster = BTreeMap::<&Arc<str>, Vec<&DirectoryEntry>>::new();
        for (uid, entry) in self.entries.values().filter_map(|entry| Some((entry.uid.as_ref()?, entry))) {
            by_cluster.entry(uid).or_default().push(entry);
        }
        self.connections
            .iter()
            .filter(|(uid, _)| !by_cluster.contains_key(uid))
            .for_each(|(_, connection)| connection.close());
        let (mut opened, mut changed) = (Vec::new(), Vec::new());
        for (uid, entries) in &by_cluster {
            let aliases = Vec::from_iter(entries.iter().map(|entry| entry.config.member.clone()));
            let working = Vec::from_iter(entries.iter().filter_map(|entry| entry.working_connector()));
            match (self.connections.get_mut(*uid), working.first()) {
                (Some(connection), _) if connection.is_closing() => {}
                (Some(connection), _) => {
                    let standings = Vec::from_iter(entries.iter().map(|entry| &entry.standing));
                    changed.extend(connection.follow(aliases, &working, &standings).then(|| (*uid).clone()));
                }
                (None, Some(connector)) => {
                    self.connections_opened += 1;
                    let cluster =
                        crate::member::MemberCluster::new((*uid).clone(), self.connections_opened, aliases);
                    match MemberConnection::open(
                        self.supervisor,
                        self.setup,
                        (self.home, self.specs),
                        cluster,
                        connector,
                        self.hooks_stopped,
                    ) {
                        Ok((connection, work)) => {
                            self.connections.insert((*uid).clone(), connection);
                            opened.push(work);
                        }
                        Err(problem) => self.home.end(EndReason::Fatal(problem)),
                    }
                }
                (None, None) => {}
            }
        }
        // A member that has never answered in this term may be the cluster that some stored groups belong to.
        if let Some(annotations) =
            self.home.annotations().filter(|_| self.entries.values().all(|entry| entry.uid.is_some()))
        {
            let is_kept = |hook: &str| {
                hook.split_once(IN_MEMBER).is_none_or(|(_, uid)| by_cluster.contains_key(&Arc::from(uid)))
            };
            annotations.edit_groups(|groups| groups.retain(|hook, _| is_kept(hook)));
        }
        self.publish(&changed);
        opened
    }

    /// Shows the members to the hooks, and wakes the keys that are affected. `changed` are the UIDs of the clusters
    /// whose connections have changed.
    fn publish(&self, changed: &[Arc<str>]) {
        let Some(table) = self.home.members() else { return };
        let listed = self.entries.iter().map(|(name, entry)| {
            let connection = entry.uid.as_ref().and_then(|uid| self.connections.get(uid));
            let term = connection
                .filter(|connection| !connection.is_closing())
                .map(|connection| connection.remote.clone());
            let DirectoryEntry { config, uid, standing, is_probed, listed_at, .. } = entry;
            let (member, uid, standing) = (config.member.clone(), uid.clone(), standing.clone());
            (
                name.clone(),
                ListedMember { member, uid, standing, is_probed: *is_probed, listed_at: *listed_at, term },
            )
        });
        let by_name = BTreeMap::from_iter(listed);
        let before = table
            .replace(Some(ListedMembers { by_name: by_name.clone(), source_digest: self.source_digest }));
        // Each name whose keys have to run again, with whether a list of the members is affected too.
        let mut news = Vec::from_iter(before.is_none().then(|| (Arc::from("*"), true)));
        let before = before.as_ref().map(|before| &before.by_name);
        news.extend(
            before
                .into_iter()
                .flatten()
                .filter(|(name, _)| !by_name.contains_key(*name))
                .map(|(name, _)| (name.clone(), true)),
        );
        for (name, new) in &by_name {
            match before.and_then(|before| before.get(name)) {
                Some(old)
                    if (&old.member, &old.uid, old.is_probed) == (&new.member, &new.uid, new.is_probed) =>
                {
                    let has_changed = old.standing != new.standing
                        || old.term.is_some() != new.term.is_some()
                        || new.uid.as_ref().is_some_and(|uid| changed.contains(uid));
                    news.extend(has_changed.then(|| (name.clone(), false)));
                }
                _ => news.push((name.clone(), true)),
            }
        }
        let now = self.home.env().now();
        self.home.queues().schedule(|scheduler| {
            news.iter()
                .for_each(|(name, is_listed_anew)| scheduler.member_changed(now, name, *is_listed_anew))
        });
    }

    /// Logs a sentence about a member, and records it as an Event on the member's Secret.
    fn warn(&self, MemberConfig { member, secret, .. }: &MemberConfig, reason: &str, sentence: &str) {
        let name = in_one_line(member.name());
        let source =
            String::from_iter(secret.iter().map(|secret| format!(", from the Secret {}", secret.key)));
        let note = format!("the member {name}{source}: {sentence}");
        tracing::warn!(cluster = name, "{note}");
        if let Some(secret) = secret {
            self.home.recorder().warn(secret.clone(), &self.home.caches().operator, reason, note);
        }
    }
}
