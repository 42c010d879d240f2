//! Compiles the code in the README and the manual.

macro_rules! pages {
    ($($name:ident: $file:literal,)*) => {$(
        #[cfg(doctest)]
        #[doc = include_str!($file)]
        mod $name {}
    )*};
}

pages! {
    readme: "../README.md",
    architecture: "architecture.md",
    children: "children.md",
    cli: "cli.md",
    coming_from: "coming-from.md",
    contributing: "contributing.md",
    deploying: "deploying.md",
    controllers: "controllers.md",
    getting_started: "getting-started.md",
    guarantees: "guarantees.md",
    leadership: "leadership.md",
    lifecycle: "lifecycle.md",
    metrics: "metrics.md",
    observing: "observing.md",
    outside_systems: "outside-systems.md",
    performance: "performance.md",
    reading: "reading.md",
    reconciling: "reconciling.md",
    reference: "reference.md",
    running: "running.md",
    status: "status.md",
    sweeps: "sweeps.md",
    testing: "testing.md",
    troubleshooting: "troubleshooting.md",
    webhooks: "webhooks.md",
    writing: "writing.md",
}

#[cfg(test)]
mod tutorial {
    include!(concat!(env!("OUT_DIR"), "/tutorial.rs"));
}
