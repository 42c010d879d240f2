//! `manifests`: the objects of a whole installation, whose Deployment has the flags that the command was given.

use std::{io::Write, path::PathBuf, time::Duration};

use clap::parser::ValueSource;
use serde_json::Value;

use super::{
    ExitError,
    subcommands::{Invocation, is_named},
};
use crate::{
    install::{InstallTarget, Workload, roles, workload::MountedSecret},
    observe::address::BindAddress,
    operator::Operator,
    runtime::shards::HANDOVER_TIME,
    types::names,
    webhook_server,
};

/// The flags that `manifests` does not copy into the Deployment, because they describe only the local invocation.
const NOT_FOR_PODS: [&str; 4] = ["kubeconfig", "context", "namespace", "leader-elect-identity"];

/// The flags that the other objects depend on. They are copied into the Deployment even if a variable set them.
const AFFECT_OBJECTS: [&str; 13] = [
    "max-concurrent-restarts",
    "metrics-secure",
    "metrics-cert-dir",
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
const SECURE_METRICS_PORT: u16 = 8443;
const PROBE_PORT: u16 = 8081;
/// The status page listens on loopback, so only `kubectl port-forward` reaches it.
const STATUS_PORT: u16 = 8082;

#[derive(clap::Args)]
pub(super) struct ManifestsFlags {
    /// The image whose entry point is this program
    #[arg(long, value_name = "IMAGE", value_parser = image)]
    image: String,

    /// With secure metrics: add a ServiceMonitor, for the Prometheus operator
    #[arg(long)]
    service_monitor: bool,

    /// With secure metrics: add a NetworkPolicy that lets only namespaces with the label metrics=enabled reach them
    #[arg(long)]
    network_policy: bool,

    /// The operator's own flags, which are passed on as they are
    #[arg(last = true, value_name = "FLAGS")]
    flags_for_pods: Vec<String>,
}

/// The ServiceAccount with its roles and bindings, and the role for those who read secure metrics.
pub(super) fn roles_of(operator: &Operator, target: InstallTarget) -> Vec<Value> {
    let mut objects = roles::objects(target, &operator.rights(target.namespace));
    objects.extend(operator.observing.metrics_secure.then(|| target.metrics_reader()));
    objects
}

pub(super) fn objects(
    operator: &Operator,
    target: InstallTarget,
    invocation: &Invocation,
    ManifestsFlags { image, service_monitor, network_policy, flags_for_pods }: ManifestsFlags,
) -> Result<Vec<Value>, ExitError> {
    let workload = invocation.workload(operator, target, &image, flags_for_pods)?;
    let has_secure_metrics = operator.observing.metrics_secure && workload.metrics_port.is_some();
    let service = target.metrics_name();
    if !has_secure_metrics && (service_monitor || network_policy) {
        let problem = "--service-monitor and --network-policy are for secure metrics. Pass --metrics-secure, and a --metrics-bind-address such as :8443";
        return Err(ExitError::of_flag(problem.into()));
    } else if has_secure_metrics
        && (!names::is_label(&service) || service.starts_with(|first: char| first.is_ascii_digit()))
    {
        return Err(format!("a Service cannot be called {service}. Give the operator a name of up to 55 characters that starts with a letter").into());
    }
    let endpoint = operator.endpoint(target.namespace);
    let has_certificate = operator.observing.metrics_cert_dir.is_some();
    Ok([
        Vec::from_iter(target.own_namespace()),
        operator.installed_crds(target.namespace),
        roles_of(operator, target),
        workload.objects(target),
        Vec::from_iter(workload.webhook_port.map(|_| endpoint.service())),
        Vec::from_iter(has_secure_metrics.then(|| target.metrics_service())),
        Vec::from_iter(service_monitor.then(|| target.service_monitor(has_certificate))),
        Vec::from_iter(network_policy.then(|| target.network_policy(&workload))),
        operator.declarations.webhooks.configurations(&endpoint),
    ]
    .concat())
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
        let usual = if operator.observing.metrics_secure { SECURE_METRICS_PORT } else { METRICS_PORT };
        let metrics_port = port("metrics-bind-address", &self.typed("metrics_bind_address"), usual);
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
        let certificates = [
            mounted(
                "webhook-cert",
                operator.endpoint(target.namespace).secret_name(),
                operator.webhooks.cert_dir.as_ref().filter(|_| has_webhooks),
            )?,
            mounted(
                "metrics-cert",
                target.metrics_secret_name(),
                operator.observing.metrics_cert_dir.as_ref(),
            )?,
        ];
        if let [Some(one), Some(other)] = &certificates
            && one.folder == other.folder
        {
            let problem = "two Secrets cannot be mounted on one folder. Change --webhook-cert-dir or --metrics-cert-dir";
            return Err(ExitError::of_flag(problem.into()));
        }
        Ok(Workload {
            image,
            arguments,
            metrics_port,
            probe_port,
            webhook_port,
            certificates: certificates.into_iter().flatten().collect(),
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
                    Some(ValueSource::EnvVariable) => flag.is_global_set() && AFFECT_OBJECTS.contains(&long),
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

/// The flag that names `folder` is `--VOLUME-dir`.
fn mounted(
    volume: &'static str,
    secret: String,
    folder: Option<&PathBuf>,
) -> Result<Option<MountedSecret>, ExitError> {
    if folder.is_some_and(|folder| !folder.has_root()) {
        return Err(ExitError::of_flag(format!(
            "--{volume}-dir is where the pod mounts the Secret. Start it with a /"
        )));
    }
    Ok(folder.map(|folder| MountedSecret { volume, secret, folder: folder.display().to_string() }))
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
