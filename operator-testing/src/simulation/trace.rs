//! The requests of one run of a case. Comparing two runs shows where something that the seed does not control came in.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::Value;

use super::world::World;
use crate::{Request, Requests};

/// Each request, with the milliseconds since the case began.
pub(super) struct Trace(Vec<(u128, Request)>);

impl Trace {
    pub(super) fn of(world: &World) -> Self {
        let [requests, calls] =
            [Requests::all(), Requests::outside()].map(|requests| world.traffic.requests(&requests));
        let all = std::mem::take(&mut *world.test_writes.lock()).into_iter().chain(requests).chain(calls);
        let mut all = Vec::from_iter(
            all.map(|request| ((request.received - world.began.into_std()).as_millis(), request)),
        );
        all.sort_by_key(|(time, _)| *time);
        Self(all)
    }

    pub(super) fn digest(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.0.iter().for_each(|entry| (shape(entry), &entry.1.body).hash(&mut hasher));
        hasher.finish()
    }

    /// Whether the same requests were sent at the same times, whatever their bodies. A random password changes no more.
    pub(super) fn has_same_shape(&self, other: &Self) -> bool {
        self.0.iter().map(shape).eq(other.0.iter().map(shape))
    }

    /// Says where `other` first differs, and who is to blame. It shows no value, because a body may be a Secret.
    pub(super) fn first_difference(&self, other: &Self) -> String {
        let pairs = || self.0.iter().zip(&other.0);
        let alike = pairs().take_while(|(ours, theirs)| shape(ours) == shape(theirs)).count();
        let mut text = match [self, other].map(|trace| trace.0.get(alike).map(describe)) {
            [None, None] => "Both runs wrote to the same objects at the same times".into(),
            [ours, theirs] => {
                let [ours, theirs] =
                    [ours, theirs].map(|request| request.unwrap_or("no further request".into()));
                format!("Where one run has {ours}, the other has {theirs}")
            }
        };
        if let Some((first, second)) = pairs().take(alike).find(|(ours, theirs)| ours.1.body != theirs.1.body)
        {
            let [ours, theirs] =
                [first, second].map(|(_, request)| serde_json::from_str(&request.body).unwrap_or_default());
            text += &format!(
                ". The first value that differs is `{}` in {}",
                differing_field(&ours, &theirs),
                describe(first)
            );
        }
        text
    }
}

fn shape((time, request): &(u128, Request)) -> impl Hash + PartialEq {
    (time, request.sender, request.verb, &request.resource, &request.namespace, &request.name)
}

fn describe((time, request): &(u128, Request)) -> String {
    let controller = request.parameter("fieldManager").and_then(|manager| manager.split('/').nth(1));
    let sender = match (request.sender, controller) {
        (0, _) => "the scenario".into(),
        (replica, Some(controller)) => format!("the controller `{controller}` in replica {replica}"),
        (replica, None) => format!("replica {replica}"),
    };
    format!("`{request}` from {sender} at {:.3} s", *time as f64 / 1000.0)
}

fn differing_field(ours: &Value, theirs: &Value) -> String {
    let mut names =
        [ours, theirs].into_iter().filter_map(Value::as_object).flat_map(|members| members.keys());
    let Some(name) = names.find(|name| ours[name] != theirs[name]) else { return String::new() };
    format!("{name}.{}", differing_field(&ours[name], &theirs[name])).trim_end_matches('.').into()
}
