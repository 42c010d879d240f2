//! Tests the guarantees in `docs/guarantees.md` against a real API server. Each test has a cluster to itself.

mod support;

// Order
mod binary;
mod contexts;
mod deletion;
mod failures;
mod groups;
mod init;
mod progress;
mod queue;
mod selection;

// Leadership
mod election;
mod leadership;
mod migration;
mod terms;

// Scaling out
mod selected_namespaces;
mod shards;

// Caches
mod kinds;
mod narrowing;
mod reads;
mod recovery;
mod undecodable;
mod values;
mod watches;

// Writes
mod children;
mod deletions;
mod dropped_writes;
mod events;
mod kept;
mod leftovers;
mod limits;
mod obstacles;
mod outside;
mod own_writes;
mod random_writes;
mod readiness;
mod rest;
mod sets;
mod shared_status;
mod skipping;
mod status;
mod steps;
mod writes;

// Webhooks
mod admission;
mod certificates;
mod conversion;
mod reviews;

// Installation
mod installations;
mod kubeconfigs;
mod schemas;

// Upgrades
mod pacing;
mod upgrades;

// Observing
mod logs;
mod members;
mod metrics;
mod probes;
mod secure_metrics;
mod status_page;
mod status_page_in_a_browser;
