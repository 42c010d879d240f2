//! Watching every change to some kinds, and putting the changes in the order in which they happened.
//!
//! The changes are sorted by resource version, which works across kinds because all kinds are stored in one etcd.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::{AsyncBufReadExt, TryStreamExt};
use kube::Client;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::task::JoinSet;

use super::state::{Resource, Snapshot};
use crate::{
    Cluster,
    cluster::writes::Journal,
    error::{Context, Error, Result},
    naming::{self, Address, group_of, stamp, text_at},
};

/// How long to wait before listing a kind that was not served, or before reopening a watch that has ended.
const PAUSE: Duration = Duration::from_millis(20);

/// The creation, update or removal of one object.
#[derive(Clone)]
pub(crate) struct Transition {
    pub(crate) version: u64,
    pub(crate) address: Address,
    pub(crate) new: Option<Arc<Value>>,
    /// The number of the replica that made the change, or 0 for the test. Only the model of the API server tells.
    pub(crate) author: Option<usize>,
}

impl Transition {
    /// Applies the transition to `objects`, and returns the previous version of the object.
    pub(crate) fn apply_to(&self, objects: &mut Snapshot) -> Option<Arc<Value>> {
        match &self.new {
            Some(object) => objects.insert(self.address.clone(), object.clone()),
            None => objects.remove(&self.address),
        }
    }
}

/// The state at the start, and each step from there.
#[derive(Default)]
pub(crate) struct Timeline {
    pub(crate) start: Snapshot,
    pub(crate) transitions: Vec<Transition>,
}

#[derive(Default)]
struct Track {
    objects: Snapshot,
    /// The resource version that the watch has reached. It is `None` while the kind is not served.
    version: Option<u64>,
    transitions: Vec<Transition>,
    /// Whether the watch has expired, in which case states may be missing.
    has_gap: bool,
}

pub(crate) struct Observer {
    start: Snapshot,
    tracks: BTreeMap<Resource, Arc<Mutex<Track>>>,
    _watches: JoinSet<()>,
}

impl Observer {
    pub(crate) async fn start(client: &Client, resources: &BTreeSet<Resource>) -> Result<Self> {
        let (mut start, mut tracks, mut watches) = (Snapshot::new(), BTreeMap::new(), JoinSet::new());
        for resource in resources {
            let (version, objects) = list(client, resource).await?.unzip();
            let objects = objects.unwrap_or_default();
            start.extend(objects.clone());
            let track = Arc::new(Mutex::new(Track { objects, version, ..Track::default() }));
            watches.spawn(follow(client.clone(), resource.clone(), track.clone()));
            tracks.insert(resource.clone(), track);
        }
        Ok(Self { start, tracks, _watches: watches })
    }

    /// Waits until the observer has seen every write so far, and returns the timeline.
    pub(crate) async fn finish(self, cluster: &Cluster, writes: &Journal) -> Result<Timeline> {
        let mut transitions = Vec::new();
        for (resource @ (api_version, plural), track) in &self.tracks {
            let is_ours =
                |address: &Address| address.group == group_of(api_version) && address.plural == *plural;
            let newest = writes
                .lock()
                .iter()
                .filter(|write| is_ours(&write.address))
                .filter_map(|write| write.version)
                .max();
            let is_current = async || {
                let Some((version, listed)) = list(&cluster.client(), resource).await.ok()? else {
                    return Some(());
                };
                let track = track.lock();
                let is_same = track
                    .objects
                    .values()
                    .map(|object| stamp(object))
                    .eq(listed.values().map(|object| stamp(object)));
                (track.version >= Some(version) || (is_same && track.version >= newest)).then_some(())
            };
            let caught_up = crate::wait::poll(crate::wait::PATIENCE, is_current).await;
            let mut track = track.lock();
            if caught_up.is_none() || track.has_gap {
                return Err(Error(format!(
                    "the sweep's own watch of {plural} broke, so it cannot check every state"
                )));
            }
            transitions.append(&mut track.transitions);
        }
        transitions.sort_by_key(|transition| transition.version);
        Ok(Timeline { start: self.start, transitions })
    }
}

async fn follow(client: Client, resource: Resource, track: Arc<Mutex<Track>>) {
    loop {
        let version = track.lock().version;
        match version {
            Some(version) => {
                if let Err(kube::Error::Api(status)) = watch(&client, &resource, version, &track).await {
                    let mut track = track.lock();
                    // A 410 with no known objects is not a gap. It happens when a CRD is reinstalled: the new kind has
                    // no history, and the old objects were deleted with the old CRD.
                    track.has_gap |= status.code == 410 && !track.objects.is_empty();
                    track.version = track.version.filter(|_| !matches!(status.code, 404 | 410));
                }
            }
            None => {
                if let Ok(Some((version, objects))) = list(&client, &resource).await {
                    let mut track = track.lock();
                    objects.into_iter().for_each(|(address, object)| {
                        track.note(naming::version_of(&object), address, Some(object))
                    });
                    track.version = Some(version);
                    continue;
                }
            }
        }
        tokio::time::sleep(PAUSE).await;
    }
}

impl Track {
    fn note(&mut self, version: u64, address: Address, new: Option<Arc<Value>>) {
        let transition = Transition { version, address, new, author: None };
        transition.apply_to(&mut self.objects);
        self.transitions.push(transition);
        self.version = Some(version);
    }
}

async fn watch(client: &Client, resource: &Resource, after: u64, track: &Mutex<Track>) -> kube::Result<()> {
    let request = http::Request::get(format!("{}?watch=true&resourceVersion={after}", path_of(resource)))
        .body(Vec::new());
    let mut lines =
        std::pin::pin!(client.request_stream(request.map_err(kube::Error::HttpError)?).await?.lines());
    while let Some(line) = lines.try_next().await.map_err(kube::Error::ReadEvents)? {
        let mut event: Value = serde_json::from_str(&line).map_err(kube::Error::SerdeError)?;
        let object = event["object"].take();
        if event["type"] == "ERROR" {
            return Err(kube::Error::Api(serde_json::from_value(object).map_err(kube::Error::SerdeError)?));
        }
        let (version, address) = (naming::version_of(&object), address_of(resource, &object));
        track.lock().note(version, address, (event["type"] != "DELETED").then(|| Arc::new(object)));
    }
    Ok(())
}

/// Returns the list's resource version and its objects, or `None` if the kind is not served.
async fn list(client: &Client, resource: &Resource) -> Result<Option<(u64, Snapshot)>> {
    let request = http::Request::get(path_of(resource)).body(Vec::new()).cannot("make a request")?;
    let mut list: Value = match client.request(request).await {
        Err(kube::Error::Api(status)) if status.code == 404 => return Ok(None),
        list => list.map_err(Error::from).cannot(format_args!("list {}", resource.1))?,
    };
    let (kind, items) = (text_at(&list, "/kind").trim_end_matches("List").to_owned(), list["items"].take());
    let objects =
        serde_json::from_value::<Vec<Value>>(items).unwrap_or_default().into_iter().map(|mut object| {
            // The items in a list of a built-in kind lack `apiVersion` and `kind`.
            (object["apiVersion"], object["kind"]) = (resource.0.as_str().into(), kind.as_str().into());
            (address_of(resource, &object), Arc::new(object))
        });
    Ok(Some((naming::version_of(&list), objects.collect())))
}

fn path_of((api_version, plural): &Resource) -> String {
    format!("/{}/{api_version}/{plural}", if api_version.contains('/') { "apis" } else { "api" })
}

fn address_of((api_version, plural): &Resource, object: &Value) -> Address {
    Address::of_object(group_of(api_version), plural, object)
}
