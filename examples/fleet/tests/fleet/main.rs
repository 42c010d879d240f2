//! The tests of the `fleet` example.

mod cluster;
mod commands;
mod faults;
#[path = "../../../plan_check.rs"]
mod plan_check;
mod upgrade;

use fleet::api::Broadcast;
use serde_json::{Value, json};

fn broadcast(name: &str, text: &str, region: Option<&str>) -> Value {
    let mut spec = json!({"data": {"text": text}});
    region.iter().for_each(|region| spec["clusterSelector"] = json!({"matchLabels": {"region": region}}));
    json!({"apiVersion": "fleet.example.com/v1", "kind": "Broadcast", "metadata": {"name": name}, "spec": spec})
}

/// The members that the status names, each with why it has no current copy.
fn standings(broadcast: &Broadcast) -> Vec<(&str, Option<&str>)> {
    let members = broadcast.status.iter().flat_map(|status| &status.members);
    members.map(|member| (member.name.as_str(), member.message.as_deref())).collect()
}

fn is_ready(broadcast: &Broadcast) -> bool {
    let ready = broadcast.status.as_ref().and_then(|status| status.conditions.get("Ready"));
    ready.is_some_and(|ready| {
        ready.status == "True" && ready.observed_generation == broadcast.metadata.generation
    })
}
