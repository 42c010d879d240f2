//! One session of `dev`: its cluster, and the build of the operator that is currently running.

use std::{
    collections::BTreeSet,
    convert::Infallible,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail};
use heck::ToShoutySnakeCase;
use operator_testing::{
    Binary, Cluster, Replica, Requests, Signal, external_crds, free_port, programs::Program,
};
use serde_json::Value;

use super::{
    Settings,
    overview::{self, Overview},
    say,
};
use crate::{
    print,
    project::Executable,
    samples::{Sample, identity},
    shell_word,
};

/// How often an idle session checks whether there is something new to report.
const GLANCE: Duration = Duration::from_millis(100);
/// The same interval on the user's own cluster, where each check has to list every kind that the operator uses.
const REMOTE_GLANCE: Duration = Duration::from_secs(2);

/// An HTTP server of the operator: the flag that sets its address, its title, and the path to show to the user.
type Server = (&'static str, &'static str, &'static str);

const SERVERS: [Server; 3] = [
    ("status-bind-address", "the status page", "/"),
    ("metrics-bind-address", "the metrics", "/metrics"),
    ("health-probe-bind-address", "the probes", "/readyz?verbose"),
];

pub(super) struct Session<'a> {
    settings: &'a Settings,
    operator: Option<Replica>,
    cluster: Cluster,
    /// The operator's CRDs and the samples, as they were last applied. An object is applied again only when its source
    /// changes, so edits that were made in the cluster are kept.
    crds: Vec<Value>,
    samples: Vec<Value>,
    package: PathBuf,
    /// The CRDs of other projects, as they were last installed.
    external_crds: Vec<Value>,
    /// The kinds that the operator declares, as kubectl names them.
    resources: Vec<String>,
    /// The state at the time of the last report.
    reported: Option<News>,
    /// The objects as the reports have shown them since the operator started.
    shown: Overview,
    has_greeted: bool,
    /// Whether any build of this session has had webhooks.
    has_had_webhooks: bool,
    /// The servers for which the user has not set an address, each with the address chosen for it. The addresses stay
    /// the same when the operator restarts.
    addresses: Vec<(Server, String)>,
}

#[derive(PartialEq)]
struct News {
    is_running: bool,
    problems: Vec<String>,
    /// The number of the operator's writes. On the user's own cluster, where writes are not counted, the text of the
    /// overview.
    progress: String,
}

impl<'a> Session<'a> {
    /// Sets up the cluster and installs the CRDs, but does not start the operator.
    pub(super) async fn start(
        settings: &'a Settings,
        package: &Path,
        executable: &Executable,
    ) -> Result<Self> {
        let mut setup = Cluster::builder().crds_of(binary(settings, executable, &[]));
        if let Some(kubeconfig) = &settings.kubeconfig {
            setup = setup.as_found(kubeconfig, settings.context.clone());
        } else {
            say("starting a local control plane");
            let collector = Program::KUBE_CONTROLLER_MANAGER.find().await;
            if let Err(error) = &collector {
                say(&format!(
                    "going on without garbage collection, so children outlive their owners: {error}"
                ));
            }
            setup = setup.dedicated().garbage_collection(collector.is_ok());
        }
        let cluster = setup.second_pass(false).patience(*settings.timeout).start().await?;
        if settings.kubeconfig.is_some() {
            say(&format!("using the namespace {} of {}", cluster.namespace(), cluster.config().cluster_url));
        }
        for name in &settings.member {
            say(&format!("starting a control plane for the member {name}"));
            cluster.add_member(name).await?;
        }
        let crds = executable.objects(&["crds"]).await?;
        Ok(Self {
            settings,
            operator: None,
            cluster,
            crds,
            samples: Vec::new(),
            package: package.into(),
            external_crds: Vec::new(),
            resources: Vec::new(),
            reported: None,
            shown: Overview::default(),
            has_greeted: false,
            has_had_webhooks: overview::has_webhooks(&executable.outline().await?),
            addresses: free_addresses(settings)?,
        })
    }

    /// Applies the samples and starts the operator. The samples are applied first, so that the operator's first pass
    /// covers them all. If the operator has webhooks, which must see the samples, only Namespaces and CRDs are applied
    /// first.
    pub(super) async fn start_operator(
        &mut self,
        executable: &Executable,
        samples: Vec<Sample>,
    ) -> Result<()> {
        self.install_external_crds().await?;
        let (early, late) =
            samples.into_iter().partition(|sample| !self.has_had_webhooks || sample.holds_others());
        self.apply_samples(early).await?;
        self.replace_operator(executable).await?;
        self.apply_samples(late).await
    }

    /// Applies the samples that are new or have changed.
    pub(super) async fn apply_samples(&mut self, samples: Vec<Sample>) -> Result<()> {
        let mut count = 0;
        for (position, sample) in samples.iter().enumerate() {
            // Several samples with the same `generateName` can be equal, so compare how many equal ones have been
            // applied.
            let equal_before =
                samples[..position].iter().filter(|other| other.object == sample.object).count();
            if self.samples.iter().filter(|old| **old == sample.object).count() <= equal_before {
                if self.settings.kubeconfig.is_some()
                    && identity(&sample.object).is_some()
                    && !sample.holds_others()
                {
                    self.cluster.check_not_foreign(&sample.object).await.with_context(|| sample.place())?;
                }
                self.cluster.apply(&sample.object).await.with_context(|| sample.place())?;
                self.samples
                    .retain(|old| identity(old).is_none() || identity(old) != identity(&sample.object));
                self.samples.push(sample.object.clone());
                count += 1;
            }
        }
        if count > 0 {
            say(&format!("samples applied: {count}"));
            self.reported = None;
        }
        Ok(())
    }

    /// Applies the new build's CRDs, and restarts the operator from that build. If the CRDs are refused, the previous
    /// build keeps running.
    pub(super) async fn replace_operator(&mut self, executable: &Executable) -> Result<()> {
        let outline = executable.outline().await?;
        let crds = executable.objects(&["crds"]).await?;
        let applied = self.cluster.apply_all(crds.iter().filter(|crd| !self.crds.contains(crd))).await;
        applied.map_err(|error| anyhow!("{error}\nA CRD's scope and stored version cannot change. For that, start `dev` again, or delete the CRD"))?;
        self.crds = crds;
        self.install_external_crds().await?;
        self.stop_operator().await;
        say("starting the operator");
        self.has_had_webhooks |= overview::has_webhooks(&outline);
        (self.resources, self.reported) = (overview::resources_in(&outline), None);
        self.shown = Overview::default();
        self.operator = Some(self.cluster.run(binary(self.settings, executable, &self.addresses)).await?);
        Ok(())
    }

    /// Installs those of other projects' CRDs that are new or have changed.
    async fn install_external_crds(&mut self) -> Result<()> {
        let all = external_crds::read(&self.package)?;
        let changed = Vec::from_iter(all.iter().filter(|crd| !self.external_crds.contains(crd)).cloned());
        self.cluster.install_external_crds(&changed).await?;
        for member in self.cluster.members() {
            member.apply_all(&changed).await?;
        }
        self.external_crds = all;
        Ok(())
    }

    pub(super) fn is_running(&self) -> bool {
        self.operator.as_ref().is_some_and(|operator| operator.status().is_none())
    }

    /// Sends SIGTERM and waits for the operator to exit, with no timeout, because the operator sets its own grace
    /// period.
    pub(super) async fn stop_operator(&mut self) {
        let Some(operator) = &self.operator else { return };
        operator.signal(Signal::Terminate);
        while operator.status().is_none() {
            tokio::time::sleep(GLANCE).await;
        }
        self.operator = None;
    }

    /// Waits for the operator to settle, and prints the overview. Returns an error if the operator does not settle.
    pub(super) async fn report(&mut self) -> Result<()> {
        let settled = self.cluster.settle().await;
        let news = self.news().await;
        let News { problems, .. } = self.reported.insert(news);
        let verdict = match settled {
            Ok(()) if problems.is_empty() => Ok(()),
            Ok(()) => Err(anyhow!("not settled:\n- {}", problems.join("\n- "))),
            Err(error) => Err(error.into()),
        };
        match self.operator.as_ref().map(|operator| operator.status()) {
            Some(None) => {
                let overview = self.overview().await?;
                print(&format!("\n{}", overview.changes_since(&self.shown)));
                self.shown = overview;
            }
            Some(Some(status)) => bail!("the operator stopped ({status}). Its log is above"),
            None => bail!("the operator is not running"),
        }
        verdict?;
        match self.settings.kubeconfig {
            Some(_) => say("settled"),
            None => say(&format!("settled (writes so far: {})", self.writes())),
        }
        Ok(())
    }

    /// Prints a new report each time that the state changes.
    pub(super) async fn follow(&mut self) -> Infallible {
        loop {
            while self.reported.is_some() && self.reported == Some(self.news().await) {
                tokio::time::sleep(if self.settings.kubeconfig.is_some() { REMOTE_GLANCE } else { GLANCE })
                    .await;
            }
            if let Err(error) = self.report().await {
                say(&format!("{error:#}"));
            }
            if !std::mem::replace(&mut self.has_greeted, true) {
                self.addresses
                    .iter()
                    .for_each(|((_, title, path), address)| say(&format!("{title}: http://{address}{path}")));
                say("waiting for edits. Press Ctrl-C to stop");
                if self.settings.kubeconfig.is_none() {
                    let path = shell_word(&self.cluster.kubeconfig().to_string_lossy());
                    say(&format!(
                        "for kubectl, run this in another shell:\n\n    export KUBECONFIG={path}\n"
                    ));
                }
                for member in self.cluster.members() {
                    let path = shell_word(&member.kubeconfig().to_string_lossy());
                    say(&format!("for the member {}, use `kubectl --kubeconfig {path}`", member.name()));
                }
            }
        }
    }

    fn writes(&self) -> usize {
        let in_members: usize =
            self.cluster.members().iter().map(|member| member.count(Requests::writes())).sum();
        self.cluster.count(Requests::writes()) + in_members
    }

    /// Suppresses the next report until the state changes, so that the last message stays at the bottom of the screen.
    pub(super) async fn hold_report(&mut self) {
        self.reported = Some(self.news().await);
    }

    pub(super) async fn end(self) {
        if self.settings.kubeconfig.is_some() && self.has_had_webhooks {
            say(&match self.cluster.remove_webhooks().await {
                Ok(()) => "removed the operator's webhooks".into(),
                Err(error) => format!("{error}\nA webhook that stays refuses requests until you remove it"),
            });
        }
        if let Err(error) = self.cluster.check_rights() {
            say(&error.to_string());
        }
        drop(self.cluster);
        say(match self.settings.kubeconfig {
            Some(_) => {
                "the CRDs, the samples and what the operator wrote are still in the cluster, and so is any finalizer that it has added"
            }
            None => "removed the control plane",
        });
    }

    async fn news(&self) -> News {
        let progress = match self.settings.kubeconfig {
            Some(_) => self.overview().await.unwrap_or_default().changes_since(&Overview::default()),
            None => self.writes().to_string(),
        };
        News { is_running: self.is_running(), problems: self.cluster.problems().await, progress }
    }

    async fn overview(&self) -> Result<Overview> {
        let operator = self.operator.as_ref().map_or("", Replica::operator_name);
        // On the user's own cluster, show only the operator's kinds. Most of what is there has nothing to do with the
        // operator.
        let only = self.settings.kubeconfig.as_ref().map(|_| self.resources.as_slice());
        overview::of(self.cluster.client(), operator, only).await
    }
}

fn free_addresses(settings: &Settings) -> Result<Vec<(Server, String)>> {
    let is_chosen = |flag: &str| {
        let mut typed = settings.flags.iter().map(|typed| typed.to_string_lossy());
        typed.any(|typed| typed.starts_with(&format!("--{flag}")))
            || std::env::var_os(flag.to_shouty_snake_case()).is_some()
    };
    let mut ports = BTreeSet::new();
    while ports.len() < SERVERS.len() {
        ports.insert(free_port()?);
    }
    let servers = SERVERS.into_iter().filter(|(flag, ..)| !is_chosen(flag));
    Ok(servers.zip(ports.iter().map(|port| format!("127.0.0.1:{port}"))).collect())
}

fn binary(settings: &Settings, Executable(path): &Executable, addresses: &[(Server, String)]) -> Binary {
    let addresses = addresses.iter().map(|((flag, ..), address)| format!("--{flag}={address}"));
    let mut binary = Binary::new(path);
    // The address that `dev` chooses for the metrics is on loopback, and is meant for a browser.
    if addresses.clone().any(|flag| flag.starts_with("--metrics-"))
        && std::env::var_os("METRICS_SECURE").is_none()
    {
        binary = binary.env("METRICS_SECURE", "false");
    }
    binary.args(addresses).args(&settings.flags).inherit_output()
}
