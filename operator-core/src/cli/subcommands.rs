//! The subcommands, which an operator's binary performs instead of running the operator.

use std::process::ExitCode;

use clap::{ArgMatches, Command, Subcommand, ValueEnum, parser::ValueSource};
use serde_json::{Value, json};

use super::{ExitError, check, flags::StandardFlags, logging, manifests, migrate, plan, print, uninstall};
use crate::{
    env::{Env, threads::block_on},
    install::{InstallTarget, roles},
    operator::Operator,
    types::names,
};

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
    Manifests(manifests::ManifestsFlags),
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
        let roles = |target: InstallTarget| manifests::roles_of(&operator, target);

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
            Self::Manifests(settings) => {
                yaml(manifests::objects(&operator, target()?, invocation, settings)?)?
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

pub(super) fn is_named(flag: &clap::Arg, name: &str) -> bool {
    flag.get_long().into_iter().chain(flag.get_all_aliases().into_iter().flatten()).any(|long| long == name)
}

fn yaml(objects: impl IntoIterator<Item = Value>) -> Result<String, String> {
    let document = |object| serde_saphyr::to_string(&object).map(|text| format!("---\n{text}"));
    objects
        .into_iter()
        .map(document)
        .collect::<Result<_, _>>()
        .map_err(|error| format!("cannot write YAML: {error}"))
}
