//! Compiles the code in the README and the manual.

macro_rules! pages {
    ($($name:ident: $file:literal,)*) => {$(
        #[cfg(doctest)]
        #[doc = include_str!($file)]
        mod $name {}
    )*};
}

pages! {
    readme: "../../README.md",
    architecture: "../../docs/architecture.md",
    children: "../../docs/children.md",
    cli: "../../docs/cli.md",
    clusters: "../../docs/clusters.md",
    upgrading: "../../docs/upgrading.md",
    coming_from: "../../docs/coming-from.md",
    contributing: "../../docs/contributing.md",
    deploying: "../../docs/deploying.md",
    controllers: "../../docs/controllers.md",
    external_types: "../../docs/external-types.md",
    getting_started: "../../docs/getting-started.md",
    guarantees: "../../docs/guarantees.md",
    leadership: "../../docs/leadership.md",
    scaling: "../../docs/scaling.md",
    lifecycle: "../../docs/lifecycle.md",
    metrics: "../../docs/metrics.md",
    observing: "../../docs/observing.md",
    outside_systems: "../../docs/outside-systems.md",
    performance: "../../docs/performance.md",
    reading: "../../docs/reading.md",
    reconciling: "../../docs/reconciling.md",
    reference: "../../docs/reference.md",
    running: "../../docs/running.md",
    sets: "../../docs/sets.md",
    simulation: "../../docs/simulation.md",
    status: "../../docs/status.md",
    steps: "../../docs/steps.md",
    sweeps: "../../docs/sweeps.md",
    testing: "../../docs/testing.md",
    troubleshooting: "../../docs/troubleshooting.md",
    webhooks: "../../docs/webhooks.md",
    writing: "../../docs/writing.md",
}

#[cfg(test)]
mod tutorial {
    include!(concat!(env!("OUT_DIR"), "/tutorial.rs"));
}
