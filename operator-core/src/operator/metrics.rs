//! `/metrics`. No label holds the name of an object, or of a kind that was chosen at run time, so the
//! number of series stays the same.

use std::{collections::BTreeMap, fmt, sync::Arc};

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, text},
    metrics::MetricType,
    registry::Registry,
};

use super::server::Page;
use crate::cache::{
    catalog::Caches,
    feed::{Feed, Origin, Presence},
};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub(super) fn pages(caches: Arc<Caches>) -> impl Fn(&str) -> Option<Page> {
    let mut registry = Registry::default();
    registry.register_collector(Box::new(Watches(caches)));
    move |path| {
        let mut text = (path == "/metrics").then(String::new)?;
        Some(Page {
            is_success: text::encode(&mut text, &registry).is_ok(),
            content_type: OPEN_METRICS,
            text,
        })
    }
}

struct Watches(Arc<Caches>);

/// The figures of one declared watch, or of all the others of one origin.
#[derive(Default)]
struct Figures {
    watches: usize,
    objects: usize,
    undecodable: usize,
    silence: f64,
}

impl Figures {
    fn add(&mut self, feed: &Feed) {
        let counts = feed.stores().into_iter().map(|shared| {
            let namespace = feed.shard.as_deref();
            shared.read(|store| {
                let objects =
                    if namespace.is_some() { store.entries(namespace).count() } else { store.len() };
                (store.undecodable().filter(|entry| entry.record.key.is_within(namespace)).count(), objects)
            })
        });
        let (undecodable, objects) = counts.max().unwrap_or_default();
        (self.objects, self.undecodable) = (self.objects + objects, self.undecodable + undecodable);
        if feed.presence() != Presence::Absent {
            self.watches += 1;
            self.silence = self.silence.max(feed.heard_at.lock().elapsed().as_secs_f64());
        }
    }
}

type Gauge = (&'static str, &'static str, fn(&Figures) -> f64);

const GAUGES: [Gauge; 4] = [
    ("operator_watches", "Watches that are running. That of an absent kind is not.", |all| {
        all.watches as f64
    }),
    ("operator_cache_objects", "Objects in the cache.", |all| all.objects as f64),
    ("operator_cache_undecodable_objects", "Objects whose newest version does not decode.", |all| {
        all.undecodable as f64
    }),
    ("operator_watch_silence_seconds", "Time since the watch last heard from the API server.", |all| {
        all.silence
    }),
];

impl Collector for Watches {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let (opened, crds) = ("(opened at run time)", "(CRDs of watched kinds)");
        let mut figures = BTreeMap::from([opened, crds].map(|name| (name.to_owned(), Figures::default())));
        for feed in self.0.held_feeds() {
            let name = match feed.origin {
                Origin::Declared => feed.to_string().replace(['"', '\\', '\n'], "_"),
                Origin::Opened => opened.to_owned(),
                Origin::Lookout => crds.to_owned(),
            };
            figures.entry(name).or_default().add(&feed);
        }
        for (name, help, value_of) in GAUGES {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            for (watch, figures) in &figures {
                family.encode_family(&[("watch", watch.as_str())])?.encode_gauge(&value_of(figures))?;
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Watches {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Watches")
    }
}
