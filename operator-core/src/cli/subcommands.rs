//! The subcommands, which an operator's binary performs instead of running the operator.

use std::{io::Write, process::ExitCode, time::Duration};

use clap::{ArgMatches, Command, Subcommand, ValueEnum, parser::ValueSource};
use serde_json::{Value, json};

use super::{ExitError, check, flags::StandardFlags, logging, migrate, plan, print, uninstall};
use crate::{
    env::{Env, threads::block_on},
    install::{InstallTarget, Workload, roles},
    observe::address::BindAddress,
    operator::Operator,
    runtime::shards::HANDOVER_TIME,
    types::names,
    webhook_server,
};

/// The flags that `manifests` does not copy into the Deployment, because they describe only the local invocation.
const NOT_FOR_PODS: [&str; 4] = ["kubeconfig", "context", "namespace", "leader-elect-identity"];

/// The flags that the roles depend on. They are copied into the Deployment even if an environment variable set them.
const AFFECT_ROLES: [&str; 11] = [
    "max-concurrent-restarts",
    "member-source",
    "member-namespace",
    "watch-namespace",
    "watch-namespace-selector",
    "shards",
    "webhook-url",
    "webhook-cert-dir",
    "leader-elect",
    "leader-elect-resource-lock",
    "leader-elect-resource-name",
];

const METRICS_PORT: u16 = 8080;
const PROBE_PORT: u16 = 8081;
/// The status page listens on loopback, so only `kubectl port-forward` reaches it.
const STATUS_PORT: u16 = 8082;

#[derive(Subcommand)]
pub(super) enum CliCommand {
    /// Print the operator's CustomResourceDefinitions as YAML
    Crds,
    /// Print its ServiceAccount, roles and bindings as YAML
    Rbac {
        /// Print those that it needs in each member cluster instead
        #[arg(long)]
        member: bool,
    },
    /// Print a whole installation as YAML. The flags that are given here go into the Deployment
    Manifests {
        /// The image whose entry point is this program
        #[arg(long, value_name = "IMAGE", value_parser = image)]
        image: String,
        /// The operator's own flags, which are passed on as they are
        #[arg(last = true, value_name = "FLAGS")]
        flags_for_pods: Vec<String>,
    },
    /// Print its controllers, and what each reads and writes
    Describe {
        /// What to print
        #[arg(long, default_value = "text")]
        format: Format,
    },
    /// Ask a cluster whether the CRDs and every needed right are there, and whether these CRDs can safely replace its
    /// own
    Check {
        /// Check the rights of a ServiceAccount in --namespace, and not your own [default: the one that `rbac` prints]
        #[arg(long, value_name = "NAME", num_args = 0..=1)]
        service_account: Option<Option<String>>,
    },
    /// Print what this binary would create, change, delete and restart in a cluster. It changes nothing
    Plan(plan::PlanFlags),

    /// Rewrite every custom object in the version that its CRD stores, so that older versions can be removed
    Migrate(migrate::MigrateFlags),

    /// Remove the operator, its roles and its webhooks from a cluster. The namespace, the CRDs and their objects stay
    Uninstall(uninstall::UninstallFlags),
}

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Format {
    Text,
    Json,
    Mermaid,
}

/// The command line, as it was declared and as it was typed.
pub(super) struct Invocation {
    pub(super) command: Command,
    pub(super) matches: ArgMatches,
    pub(super) flags: StandardFlags,
}

impl CliCommand {
    pub(super) fn perform(
        self,
        mut operator: Operator,
        invocation: &Invocation,
    ) -> Result<ExitCode, ExitError> {
        let Invocation { matches, flags, .. } = invocation;
        let done = |result: Result<(), String>| Ok(result.map(|()| ExitCode::SUCCESS)?);
        let usual = InstallTarget::usual_namespace(&operator.name);
        let target = || match operator.namespace_or(&usual) {
            namespace if names::is_label(namespace) => {
                Ok(InstallTarget { operator: &operator.name, namespace })
            }
            namespace => Err(format!("{namespace:?} is too long for a namespace. Pass --namespace")),
        };
        let roles = |target: InstallTarget| roles::objects(target, &operator.rights(target.namespace));

        let text = match self {
            Self::Crds => yaml(operator.installed_crds(operator.namespace_or(&usual)))?,
            Self::Rbac { member: false } if operator.uses_members() => {
                let hint = "# These roles are for the operator's own cluster. `rbac --member` prints those for each member.";
                format!("{hint}\n{}", yaml(roles(target()?))?)
            }
            Self::Rbac { member: false } => yaml(roles(target()?))?,
            Self::Rbac { member: true } if operator.uses_members() => {
                let (home, name) = (target()?, format!("{}-member", operator.name));
                let roles = roles::objects(
                    InstallTarget { operator: &name, ..home },
                    &operator.member_rights(home.namespace),
                );
                yaml(home.own_namespace().into_iter().chain(roles))?
            }
            Self::Rbac { member: true } => {
                return Err(ExitError::of_flag(format!(
                    "{} uses no member clusters. Remove --member",
                    operator.name
                )));
            }
            Self::Manifests { image, flags_for_pods } => {
                let target = target()?;
                let workload = invocation.workload(&operator, target, &image, flags_for_pods)?;
                let endpoint = operator.endpoint(target.namespace);
                let objects = [
                    Vec::from_iter(target.own_namespace()),
                    operator.installed_crds(target.namespace),
                    roles(target),
                    workload.objects(target),
                    Vec::from_iter(workload.webhook_port.map(|_| endpoint.service())),
                    operator.declarations.webhooks.configurations(&endpoint),
                ];
                yaml(objects.concat())?
            }
            Self::Describe { format: Format::Text } => operator.summary().to_string(),
            Self::Describe { format: Format::Json } => format!("{:#}\n", json!(operator.summary())),
            Self::Describe { format: Format::Mermaid } => {
                operator.summary().as_mermaid().map_err(|error| error.to_string())?
            }
            Self::Check { service_account } => {
                let account = match &service_account {
                    Some(name) => Some((target()?.namespace, name.as_deref().unwrap_or(&operator.name))),
                    None => None,
                };
                return done(block_on(|| check::run(&operator, flags, account)));
            }
            Self::Plan(settings) => {
                operator.declarations.values.parse(matches).unwrap_or_else(|error| error.exit());
                // The log speaks of writes as if they were stored, so it is shown only on request.
                if matches.value_source("log_level") == Some(ValueSource::CommandLine) {
                    logging::start(&Env::system(), flags.log_format, &flags.log_level);
                }
                return Ok(block_on(|| plan::run(operator, flags, settings))?);
            }
            Self::Migrate(settings) => {
                return done(block_on(|| migrate::run(&operator, flags, settings)));
            }
            Self::Uninstall(settings) => {
                let target = target()?;
                return done(block_on(|| uninstall::run(&operator, target, flags, settings)));
            }
        };
        done(print(&text))
    }
}

impl Invocation {
    fn workload<'a>(
        &self,
        operator: &Operator,
        target: InstallTarget,
        image: &'a str,
        own_flags: Vec<String>,
    ) -> Result<Workload<'a>, ExitError> {
        let mut arguments = self.flags_to_pass_on();
        let mut port = |flag: &str, chosen: &Option<BindAddress>, usual: u16| match chosen {
            Some(address) => address.public_port(),
            None => {
                arguments.push(format!("--{flag}=:{usual}"));
                Some(usual)
            }
        };
        let metrics_port = port("metrics-bind-address", &self.typed("metrics_bind_address"), METRICS_PORT);
        let probe_port =
            port("health-probe-bind-address", &self.typed("health_probe_bind_address"), PROBE_PORT);
        let has_webhooks = !operator.declarations.webhooks.is_empty();
        let webhook_port = has_webhooks
            .then(|| port("webhook-bind-address", &self.typed("webhook_bind_address"), webhook_server::PORT))
            .flatten();
        if has_webhooks && webhook_port.is_none() && operator.webhooks.url.is_none() {
            let problem = "no Service could reach the webhooks at that --webhook-bind-address. Use one such as :9443, or pass --webhook-url";
            return Err(ExitError::of_flag(problem.into()));
        }
        let ports = [metrics_port, probe_port, webhook_port];
        check_apart(ports).map_err(ExitError::of_flag)?;
        if self.typed("status_bind_address").is_none() {
            let port = (STATUS_PORT..STATUS_PORT + 4).find(|port| !ports.contains(&Some(*port)));
            arguments.extend(port.map(|port| format!("--status-bind-address=127.0.0.1:{port}")));
        }
        self.check_own_flags(&own_flags).map_err(ExitError::of_flag)?;
        arguments.extend(own_flags);
        self.check_required_flags(&arguments).map_err(ExitError::of_flag)?;
        let runs_alone = operator.needs_a_leader() && !operator.leader_elect;
        let handover = if operator.is_sharded() { HANDOVER_TIME } else { Duration::ZERO };
        let grace_period = handover + operator.timeouts.grace_period;
        let folder = operator.webhooks.cert_dir.as_ref().filter(|_| has_webhooks);
        if folder.is_some_and(|folder| !folder.has_root()) {
            return Err(ExitError::of_flag(
                "--webhook-cert-dir is where the pod mounts the Secret. Start it with a /".into(),
            ));
        }
        let certificate = folder
            .map(|folder| (operator.endpoint(target.namespace).secret_name(), folder.display().to_string()));
        Ok(Workload {
            image,
            arguments,
            metrics_port,
            probe_port,
            webhook_port,
            certificate,
            grace_period,
            runs_alone,
        })
    }

    fn typed(&self, id: &str) -> Option<BindAddress> {
        let is_typed = self.matches.value_source(id) == Some(ValueSource::CommandLine);
        self.matches.get_one(id).filter(|_| is_typed).cloned()
    }

    /// Returns the flags to copy into the Deployment. Values from environment variables could be secrets, and are
    /// copied only if the roles depend on them.
    fn flags_to_pass_on(&self) -> Vec<String> {
        let mut arguments = Vec::new();
        for flag in self.command.get_arguments() {
            let (id, Some(long)) = (flag.get_id().as_str(), flag.get_long()) else { continue };
            let is_wanted =
                match self.matches.try_contains_id(id).ok().and_then(|_| self.matches.value_source(id)) {
                    Some(ValueSource::CommandLine) => !NOT_FOR_PODS.contains(&long),
                    Some(ValueSource::EnvVariable) => flag.is_global_set() && AFFECT_ROLES.contains(&long),
                    _ => false,
                };
            if is_wanted && flag.get_action().takes_values() {
                let values = self.matches.get_raw(id).into_iter().flatten();
                arguments.extend(values.map(|value| format!("--{long}={}", value.display())));
            } else if is_wanted {
                let count =
                    self.matches.try_get_one::<u8>(id).ok().flatten().map_or(1, |count| usize::from(*count));
                arguments.extend(vec![format!("--{long}"); count]);
            }
        }
        arguments
    }

    /// Checks the names of the flags after `--`. The values are not parsed, since they may name files that exist only
    /// in the image.
    fn check_own_flags(&self, own_flags: &[String]) -> Result<(), String> {
        for name in own_flags.iter().filter_map(|flag| flag.strip_prefix("--")?.split('=').next()) {
            match self.command.get_arguments().find(|flag| is_named(flag, name)) {
                None => return Err(format!("the operator has no flag --{name}. Its `--help` lists them")),
                Some(flag) if flag.is_global_set() => {
                    return Err(format!(
                        "put --{name} before the `--`, so that the roles and probes agree with it"
                    ));
                }
                Some(_) => {}
            }
        }
        Ok(())
    }

    /// Fails if the pods would lack a required flag. A flag that has an environment variable causes only a warning,
    /// because the user may set the variable later, for example from a Secret.
    fn check_required_flags(&self, arguments: &[String]) -> Result<(), String> {
        for flag in self.command.get_arguments().filter(|flag| flag.is_required_set()) {
            let is_it = |argument: &String| match argument.strip_prefix("--") {
                Some(long) => is_named(flag, long.split('=').next().unwrap_or_default()),
                None => flag.get_short().is_some_and(|short| argument.starts_with(&format!("-{short}"))),
            };
            let Some(long) = flag.get_long().filter(|_| !arguments.iter().any(is_it)) else { continue };
            let problem = format!(
                "the pods cannot start without --{long}. Put it after a `--`, as in `-- --{long}=VALUE`"
            );
            let Some(variable) = flag.get_env() else { return Err(problem) };
            let _ = writeln!(
                std::io::stderr(),
                "warning: {problem}, or give them the variable {}",
                variable.display()
            );
        }
        Ok(())
    }
}

pub(super) fn is_named(flag: &clap::Arg, name: &str) -> bool {
    flag.get_long().into_iter().chain(flag.get_all_aliases().into_iter().flatten()).any(|long| long == name)
}

fn check_apart(ports: [Option<u16>; 3]) -> Result<(), String> {
    const SERVERS: [(&str, &str); 3] =
        [("metrics", "metrics"), ("probes", "health-probe"), ("webhooks", "webhook")];
    for (one, other) in [(0, 1), (0, 2), (1, 2)] {
        if let Some(port) = ports[one].filter(|port| Some(*port) == ports[other]) {
            let ((one, flag), (other, its_flag)) = (SERVERS[one], SERVERS[other]);
            return Err(format!(
                "the {one} and the {other} would both be on port {port}. Change --{flag}-bind-address or --{its_flag}-bind-address"
            ));
        }
    }
    Ok(())
}

fn image(text: &str) -> Result<String, &'static str> {
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "._-:/@[]".contains(letter);
    match !text.is_empty() && text.chars().all(is_allowed) {
        true => Ok(text.to_owned()),
        false => Err("Write an image as in registry.example.com/team/operator:1.0"),
    }
}

fn yaml(objects: impl IntoIterator<Item = Value>) -> Result<String, String> {
    let document = |object| serde_saphyr::to_string(&object).map(|text| format!("---\n{text}"));
    objects
        .into_iter()
        .map(document)
        .collect::<Result<_, _>>()
        .map_err(|error| format!("cannot write YAML: {error}"))
}
