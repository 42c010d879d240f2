//! Computes the result for all the Routes of one RouterConfig: one nginx file, and whether each Route is accepted.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
};

use k8s_openapi::api::core::v1::ConfigMap;
use operator_core::{ClusterError, ErrorKind, Undecodable, prelude::*};

use crate::{
    api::{Route, RouterConfig, Status},
    nginx::{Backend, Config, Host, Path},
};

const FILE: &str = "nginx.conf";
/// The size of the largest file that fits into a ConfigMap.
const LARGEST_FILE: usize = (1 << 20) - FILE.len();

/// The reason and the message of a condition that is `False`.
type Refusal = (&'static str, String);

/// What is to be stored for one RouterConfig and its Routes.
pub struct Plan {
    /// The ConfigMap's name and the file, or why nothing is published.
    outcome: Result<(String, String), Refusal>,
    refusals: HashMap<Key<Route>, Refusal>,
    has_router: bool,
    /// The error, if a webhook or a policy denied the ConfigMap. The run must then fail and be retried, because the
    /// ConfigMap may be allowed later and no event would trigger the hook.
    denial: Option<ClusterError>,
}

impl Plan {
    /// Renders the `routes` that name `router`, which may not exist.
    pub fn new<'a>(router: Option<&RouterConfig>, routes: impl IntoIterator<Item = &'a Route>) -> Self {
        let Some(router) = router.filter(|router| router.metadata.deletion_timestamp.is_none()) else {
            let refusal =
                ("RouterNotFound", "There is no such RouterConfig in this namespace. Create it.".into());
            return Self { outcome: Err(refusal), refusals: HashMap::new(), has_router: false, denial: None };
        };
        // Creation times have whole seconds. Among Routes of the same second, one that is already accepted counts as
        // older.
        let mut by_age = Vec::from_iter(routes);
        by_age.sort_by_key(|route| (route.creation_timestamp(), Reverse(is_accepted(route))));

        let mut config = Config { router: &router.spec, servers: BTreeMap::new() };
        let (mut holders, mut refusals) = (BTreeMap::new(), HashMap::new());
        for route in by_age {
            let added = parse(route).and_then(|(host, path, backend)| {
                let holder = *holders.entry((host.clone(), path.clone())).or_insert(route);
                if !std::ptr::eq(holder, route) {
                    return Err((
                        "Conflict",
                        format!("The older Route {} has this host and path.", holder.name_any()),
                    ));
                }
                config.servers.entry(host).or_default().insert(path, backend);
                Ok(())
            });
            refusals.extend(added.err().map(|refusal| (Key::of(route), refusal)));
        }
        let file = config.to_string();
        let outcome = if file.len() <= LARGEST_FILE {
            Ok((format!("{}-nginx", router.name_any()), file))
        } else {
            let message = "The file is too large for a ConfigMap (1 MiB), so the last good one stays. Move Routes to another RouterConfig.";
            Err(("ConfigTooLarge", message.into()))
        };
        Self { outcome, refusals, has_router: true, denial: None }
    }

    /// Returns the ConfigMap to publish, or `None` if nothing can be published.
    pub fn config_map(&self) -> Option<ConfigMap> {
        let (name, file) = self.outcome.clone().ok()?;
        let mut config_map = ConfigMap { data: Some([(FILE.into(), file)].into()), ..ConfigMap::default() };
        config_map.metadata.name = Some(name);
        Some(config_map)
    }

    /// Handles an error from publishing the ConfigMap. An error that only a person can fix is recorded for the
    /// statuses, and any other error is returned.
    pub fn absorb(&mut self, error: ClusterError) -> Result<(), ClusterError> {
        if !matches!(error.kind(), ErrorKind::NotOwned | ErrorKind::Invalid | ErrorKind::Denied) {
            return Err(error);
        }
        self.outcome = Err(("ConfigNotPublished", error.to_string()));
        self.denial = (error.kind() == ErrorKind::Denied).then_some(error);
        Ok(())
    }

    /// Returns an error if the run has to be retried.
    pub fn into_result(self) -> Result<(), ClusterError> {
        self.denial.map_or(Ok(()), Err)
    }

    /// Says whether the file is published.
    pub fn status_of_router(&self) -> Status {
        status("Ready", "Published", self.outcome.as_ref().err())
    }

    /// Says whether the Route is in the published file.
    pub fn status_of(&self, route: &Route) -> Status {
        // If the new file cannot be published, the last good file stays, so the Routes that are in that file remain
        // accepted.
        let unpublished = self.outcome.as_ref().err().filter(|_| !(self.has_router && is_accepted(route)));
        status("Accepted", "Accepted", self.refusals.get(&Key::of(route)).or(unpublished))
    }
}

/// Says which field of the Route does not decode.
pub fn status_of_undecodable(route: &Undecodable<Route>) -> Status {
    status("Accepted", "Accepted", Some(&("Undecodable", route.to_string())))
}

fn parse(route: &Route) -> Result<(Host, Path, Backend), Refusal> {
    let refusal = |reason| move |message: &str| (reason, message.to_owned());
    let host = route.spec.host.parse().map_err(refusal("InvalidHost"))?;
    let path = route.spec.path.parse().map_err(refusal("InvalidPath"))?;
    Ok((host, path, route.spec.backend.parse().map_err(refusal("InvalidBackend"))?))
}

/// Whether the Route's current generation has been accepted and published.
fn is_accepted(route: &Route) -> bool {
    let accepted = route.status.as_ref().and_then(|status| status.conditions.get("Accepted"));
    accepted.is_some_and(|accepted| {
        accepted.status == "True" && accepted.observed_generation == route.metadata.generation
    })
}

fn status(type_: &str, reason_if_true: &str, refusal: Option<&Refusal>) -> Status {
    let (reason, message) = refusal.map_or((reason_if_true, ""), |(reason, message)| (reason, message));
    Status { conditions: Conditions::new().with(type_, refusal.is_none(), reason, message) }
}
