//! The flags that release 0.1 did not have. A program may use such a name for a flag or a variable of its own, and
//! then keeps it.

use std::path::PathBuf;

use clap::{Arg, ArgAction, ArgMatches, Command, builder::BoolishValueParser, value_parser};

use crate::{
    member::{kubeconfig::KubeconfigFeature, source::SecretLayout},
    operator::{Operator, SHARDS_RULE},
    types::{MAX_SHARDS, Selectors, names},
};

const SELECTOR: &str = "operator-core.watch-namespace-selector";
const SHARDS: &str = "operator-core.shards";
const RESTARTS: &str = "operator-core.max-concurrent-restarts";
const METRICS_SECURE: &str = "operator-core.metrics-secure";
const METRICS_CERT_DIR: &str = "operator-core.metrics-cert-dir";
const VERSION: &str = "operator-core.version";
const MEMBER_SOURCE: &str = "operator-core.member-source";
const MEMBER_NAMESPACE: &str = "operator-core.member-namespace";
const MEMBER_ALLOW: &str = "operator-core.member-kubeconfig-allow";

/// Adds the flags to `command`, which must already have the program's own.
pub(super) fn add(command: Command, operator: &Operator) -> Command {
    let selector = Arg::new(SELECTOR)
        .long("watch-namespace-selector")
        .value_name("SELECTOR")
        .value_parser(parse_selector)
        .help_heading("Cluster")
        .help("Serve only the namespaces with these labels, such as `team=shop,!legacy`, for as long as they have them");
    let shards = Arg::new(SHARDS)
        .long("shards")
        .value_name("NUMBER")
        .value_parser(|text: &str| text.trim().parse::<u32>().ok().filter(|count| (1..=MAX_SHARDS).contains(count)).ok_or(SHARDS_RULE))
        .allow_negative_numbers(true)
        .help_heading("Leader election")
        .help("Into how many shards to divide the sharded controllers. The replicas share them out [default: 1]");
    // Without a sharded controller, a variable called `SHARDS` is meant for something else.
    let shards_variable = operator.specs.iter().any(|spec| spec.sharded).then_some("SHARDS");
    let of_members = member_flags().into_iter().filter(|_| operator.uses_members());
    let restarts = Arg::new(RESTARTS)
        .long("max-concurrent-restarts")
        .value_name("NUMBER")
        .value_parser(|text: &str| text.trim().parse::<usize>().map_err(|_| "Use a whole number, or 0 for no limit"))
        .allow_negative_numbers(true)
        .help_heading("Cluster")
        .help(format!(
            "How many workloads may restart at once while their owners are unchanged. 0 means no limit [default: {}]",
            operator.max_concurrent_restarts
        ));
    let version = Arg::new(VERSION).long("version").action(ArgAction::Version).help("Print the version");
    let has_own_version = command.get_arguments().any(|own| super::subcommands::is_named(own, "version"));
    let command = match has_own_version {
        true => command,
        false => command.version(operator.version_text().to_owned()).disable_version_flag(true).arg(version),
    };
    [
        (selector, Some("WATCH_NAMESPACE_SELECTOR")),
        (shards, shards_variable),
        (restarts, Some("MAX_CONCURRENT_RESTARTS")),
    ]
    .into_iter()
    .chain(metrics_flags(operator))
    .chain(of_members)
    .fold(command, add_if_free)
}

fn metrics_flags(operator: &Operator) -> [(Arg, Option<&'static str>); 2] {
    let flag = |id: &'static str| {
        Arg::new(id).long(id.trim_start_matches("operator-core.")).help_heading(super::flags::OBSERVING)
    };
    let secure = flag(METRICS_SECURE)
        .value_name("BOOL")
        .num_args(0..=1)
        .default_missing_value("true")
        .value_parser(BoolishValueParser::new())
        .hide_possible_values(true)
        .help(format!(
            "Serve the metrics over TLS, and only to callers that may get the URL /metrics [default: {}]",
            operator.observing.metrics_secure
        ));
    let folder = flag(METRICS_CERT_DIR)
        .value_name("FOLDER")
        .value_parser(value_parser!(PathBuf))
        .help("Serve the metrics with tls.crt and tls.key from this folder, and reload them [default: a self-signed pair]");
    // In a program that is built without secure metrics, these variables are meant for something else.
    let variable = |name| cfg!(feature = "secure-metrics").then_some(name);
    [(secure, variable("METRICS_SECURE")), (folder, variable("METRICS_CERT_DIR"))]
}

fn member_flags() -> [(Arg, Option<&'static str>); 3] {
    let flag = |id: &'static str| {
        Arg::new(id).long(id.trim_start_matches("operator-core.")).help_heading("Member clusters")
    };
    let source = flag(MEMBER_SOURCE)
        .value_name("SOURCE")
        .value_parser(value_parser!(SecretLayout))
        .help("Which Secrets name the members [default: secrets]");
    let namespaces = flag(MEMBER_NAMESPACE)
        .value_name("NAME")
        .action(ArgAction::Append)
        .value_delimiter(',')
        .value_parser(|text: &str| Some(text.trim().to_owned()).filter(|name| names::is_label(name)).ok_or(names::LABEL_RULE))
        .help("Where those Secrets are. Repeat it, or use commas, for several [default: the operator's own namespace]");
    let allowed = flag(MEMBER_ALLOW)
        .value_name("FEATURE")
        .action(ArgAction::Append)
        .value_delimiter(',')
        .value_parser(value_parser!(KubeconfigFeature))
        .help("What a member's kubeconfig may use besides an address, an authority, and a token or a certificate");
    [
        (source, Some("MEMBER_SOURCE")),
        (namespaces, Some("MEMBER_NAMESPACE")),
        (allowed, Some("MEMBER_KUBECONFIG_ALLOW")),
    ]
}

fn parse_selector(text: &str) -> Result<String, String> {
    match Selectors::parse(text, "")?.is_empty() {
        true => Err("it is empty. To serve every namespace, leave the flag out".into()),
        false => Ok(text.into()),
    }
}

fn add_if_free(command: Command, (flag, variable): (Arg, Option<&'static str>)) -> Command {
    if command
        .get_arguments()
        .any(|own| flag.get_long().is_some_and(|long| super::subcommands::is_named(own, long)))
    {
        return command;
    }
    let is_free =
        |name: &&str| command.get_arguments().all(|own| own.get_env().is_none_or(|used| used != *name));
    // Manifests often set a variable to the empty string, to mean that it is not set.
    let variable =
        variable.filter(is_free).filter(|name| std::env::var_os(name).is_none_or(|value| !value.is_empty()));
    command.arg(variable.into_iter().fold(flag.global(true), Arg::env))
}

/// Overrides the settings that `operator` was built with.
pub(super) fn apply(matches: &ArgMatches, operator: &mut Operator) {
    if let Ok(Some(selector)) = matches.try_get_one::<String>(SELECTOR) {
        operator.namespace_selector.clone_from(selector);
    }
    if let Ok(Some(count)) = matches.try_get_one(SHARDS) {
        operator.candidacy.shards = *count;
    }
    if let Ok(Some(limit)) = matches.try_get_one(RESTARTS) {
        operator.max_concurrent_restarts = *limit;
    }
    if let Ok(Some(is_secure)) = matches.try_get_one(METRICS_SECURE) {
        operator.observing.metrics_secure = *is_secure;
    }
    if let Ok(Some(folder)) = matches.try_get_one::<PathBuf>(METRICS_CERT_DIR) {
        operator.observing.metrics_cert_dir = Some(folder.clone());
    }
    if let Ok(Some(layout)) = matches.try_get_one(MEMBER_SOURCE) {
        let source = operator.member_source.get_or_insert_default();
        (source.layout, source.stream) = (*layout, None);
    }
    if let Ok(Some(names)) = matches.try_get_many::<String>(MEMBER_NAMESPACE) {
        operator.member_source.get_or_insert_default().namespaces = names.cloned().collect();
    }
    if let Ok(Some(features)) = matches.try_get_many::<KubeconfigFeature>(MEMBER_ALLOW) {
        operator.member_source.get_or_insert_default().allowed = features.copied().collect();
    }
}
