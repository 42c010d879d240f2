//! The flags that release 0.1 did not have. A program may use such a name for a flag or a variable of its own, and
//! then keeps it.

use clap::{Arg, ArgMatches, Command};

use crate::{
    operator::{Operator, SHARDS_RULE},
    types::{MAX_SHARDS, Selectors},
};

const SELECTOR: &str = "operator-core.watch-namespace-selector";
const SHARDS: &str = "operator-core.shards";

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
    [(selector, Some("WATCH_NAMESPACE_SELECTOR")), (shards, shards_variable)]
        .into_iter()
        .fold(command, add_if_free)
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
}
