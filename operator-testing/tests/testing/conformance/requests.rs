//! Random requests. They are written with the model's UIDs and resource versions.

use fastrand::Rng;
use serde_json::{Value, json};

use super::kinds::{CONFIG_MAP, Kind, fill};

pub const APPLY: &str = "application/apply-patch+yaml";
const MERGE_PATCH: &str = "application/merge-patch+json";
const METADATA_LIST: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";

pub const LABEL_SELECTORS: [&str; 5] =
    ["tier=web", "tier!=web", "tier in (web,db),stage", "!stage", "tier notin (db)"];

#[derive(Clone, Debug)]
pub struct Request {
    pub method: &'static str,
    pub path: String,
    pub query: Vec<(&'static str, String)>,
    /// The content type of a write, or the accepted type of a read.
    pub media_type: &'static str,
    pub body: Value,
}

impl Request {
    pub fn new(method: &'static str, path: impl Into<String>, body: Value) -> Self {
        Self { method, path: path.into(), query: Vec::new(), media_type: "application/json", body }
    }

    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.query.push((name, value.to_string()));
        self
    }

    pub fn patch(media_type: &'static str, path: impl Into<String>, body: Value) -> Self {
        Self { media_type, ..Self::new("PATCH", path, body) }
    }

    pub fn to_http(&self) -> http::Request<Vec<u8>> {
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(&self.query).finish();
        let header = if self.method == "GET" { "accept" } else { "content-type" };
        let request = http::Request::builder().method(self.method).uri(format!("{}?{query}", self.path));
        let body = if self.body.is_null() { Vec::new() } else { self.body.to_string().into() };
        request.header(header, self.media_type).body(body).unwrap()
    }
}

/// What one request is about.
pub struct Target<'a> {
    pub kind: &'a Kind,
    pub version: &'static str,
    pub collection: String,
    pub name: &'static str,
    /// The object as the model has it, or null.
    pub current: Value,
    /// References to owners that are never deleted.
    pub owners: &'a [Value],
    /// The metadata of objects as they were earlier.
    pub earlier: &'a [Value],
    /// The last list of this collection, if it has a further page.
    pub next_page: Option<Request>,
}

pub fn object_of(kind: &Kind, version: &str, metadata: Value, random: &mut Rng) -> Value {
    let mut object = fill(&(kind.template)(version), random);
    let api_version = version.trim_start_matches("/apis/").trim_start_matches("/api/");
    (object["apiVersion"], object["kind"], object["metadata"]) =
        (json!(api_version), json!(kind.kind), metadata);
    object
}

impl Target<'_> {
    pub fn random_request(self, random: &mut Rng) -> Request {
        let has_status = (self.kind.template)(self.version).get("status").is_some();
        let to_status = if random.u8(..100) < if has_status { 25 } else { 1 } { "/status" } else { "" };
        let (path, mut object) =
            (format!("{}/{}{to_status}", self.collection, self.name), self.object(random));
        let write = match random.u8(..100) {
            ..5 => return Request::new("GET", path, Value::Null),
            5..13 => return self.list(random),
            13..21 => Request::new("POST", &self.collection, object),
            21..31 => Request::new("PUT", path, self.edited(object, random)),
            31..66 => {
                self.add_guards(&mut object["metadata"], 10, random);
                Request::patch(APPLY, path, object).with("force", random.u8(..3) > 0)
            }
            66..78 => {
                self.add_guards(&mut object["metadata"], 20, random);
                let doomed = self.pointers(&object);
                random
                    .choice(doomed)
                    .into_iter()
                    .for_each(|pointer| *object.pointer_mut(&pointer).unwrap() = Value::Null);
                Request::patch(MERGE_PATCH, path, object)
            }
            78..90 => Request::patch("application/json-patch+json", path, self.json_patch(&object, random)),
            90..97 => {
                let mut options =
                    json!({"preconditions": {}, "dryRun": (random.u8(..10) == 0).then_some(["All"])});
                self.add_guards(&mut options["preconditions"], 30, random);
                return Request::new("DELETE", format!("{}/{}", self.collection, self.name), options);
            }
            97 => {
                return Request::new("DELETE", &self.collection, Value::Null)
                    .with("labelSelector", "tier=db");
            }
            98 => Request::patch(
                "application/strategic-merge-patch+json",
                path,
                json!({"metadata": {"labels": {"a": "b"}}}),
            ),
            _ => return Request::new("GET", format!("{}/{}/scale", self.collection, self.name), Value::Null),
        };
        let mut write = write.with("fieldManager", random.choice(["a", "b", "c"]).unwrap());
        write.query.extend((random.u8(..10) == 0).then(|| ("dryRun", "All".into())));
        write.query.extend(random.bool().then(|| ("fieldValidation", "Strict".into())));
        write
    }

    fn object(&self, random: &mut Rng) -> Value {
        let template = json!({
            "name!": ["?", self.name, self.name, self.name, "Not_A_Name"],
            "labels": {"tier": ["?", ["|", "web", "db"], "-"], "stage": "test"},
            "annotations": {"example.com/note": ["|", "1", "2"], "unknown key": ""},
            "finalizers": ["&", "example.com/a", ["?", "example.com/b", "b", "not a name"]],
            "unknown": 1,
        });
        let mut metadata = fill(&template, random);
        // The server stores an empty map of a custom object, but never shows it. A write that only removes such a map
        // gets a new version there, and none in the model.
        if self.version.contains("example.com") {
            metadata.as_object_mut().unwrap().retain(|_, member| *member != json!({}));
        }
        if random.u8(..4) == 0 {
            metadata["ownerReferences"] = self.owners.iter().filter(|_| random.bool()).cloned().collect();
        }
        object_of(self.kind, self.version, metadata, random)
    }

    /// Adds a UID or a resource version with these odds in percent. Each is usually the current one.
    fn add_guards(&self, guards: &mut Value, odds: u8, random: &mut Rng) {
        for field in ["uid", "resourceVersion"] {
            let source = if random.u8(..4) > 0 {
                Some(&self.current["metadata"])
            } else {
                random.choice(self.earlier)
            };
            if let Some(value) =
                source.and_then(|metadata| metadata.get(field)).filter(|_| random.u8(..100) < odds)
            {
                guards[field] = value.clone();
            }
        }
    }

    /// The body of an update: the current object, perhaps with some parts of `other`.
    fn edited(&self, mut other: Value, random: &mut Rng) -> Value {
        if self.current.is_null() || random.u8(..4) == 0 {
            self.add_guards(&mut other["metadata"], 70, random);
            return other;
        }
        let mut object = self.current.clone();
        // The two sides may differ by a second, so the server would take these for a change.
        object["metadata"].as_object_mut().unwrap().retain(|name, _| !name.ends_with("Timestamp"));
        for (parent, name) in
            [("", "spec"), ("", "data"), ("", "status"), ("/metadata", "labels"), ("/metadata", "finalizers")]
        {
            if let Some(part) = other.pointer(&format!("{parent}/{name}")).filter(|_| random.u8(..3) == 0) {
                object.pointer_mut(parent).unwrap()[name] = part.clone();
            }
        }
        object
    }

    fn json_patch(&self, other: &Value, random: &mut Rng) -> Value {
        let operation = |random: &mut Rng| {
            let (source, operation) = random.choice([
                (other, "add"),
                (other, "replace"),
                (&self.current, "remove"),
                (&self.current, "test"),
            ])?;
            let path = random.choice(self.pointers(source))?;
            Some(json!({"op": operation, "value": source.pointer(&path), "path": path}))
        };
        let mut guards = json!({});
        self.add_guards(&mut guards, 20, random);
        let tests = guards.as_object().unwrap().iter().map(
            |(field, value)| json!({"op": "test", "path": format!("/metadata/{field}"), "value": value}),
        );
        tests.chain((0..random.u8(1..=2)).filter_map(|_| operation(random))).collect()
    }

    /// The places that a patch may set or remove. Most of a workload's spec is left out, since the model does not check
    /// that the required fields remain.
    fn pointers(&self, object: &Value) -> Vec<String> {
        fn walk(pointer: String, value: &Value, found: &mut Vec<String>) {
            for (name, member) in value.as_object().into_iter().flatten() {
                walk(format!("{pointer}/{}", name.replace('/', "~1")), member, found);
            }
            found.push(pointer);
        }
        let rest: &[_] = match self.version {
            "/apis/apps/v1" => &[
                "/spec/replicas",
                "/spec/template/spec/nodeSelector",
                "/spec/template/spec/containers/0/env",
                "/status/conditions",
            ],
            _ if self.kind.kind == "Gizmo" => &["/spec/size", "/spec/colour", "/spec/length"],
            _ => &["/spec", "/data", "/status"],
        };
        let mut found = Vec::new();
        for root in
            ["/metadata/labels", "/metadata/annotations", "/metadata/finalizers", "/metadata/ownerReferences"]
                .iter()
                .chain(rest)
        {
            object.pointer(root).into_iter().for_each(|value| walk((*root).into(), value, &mut found));
        }
        found
    }

    fn list(self, random: &mut Rng) -> Request {
        if let Some(next_page) = self.next_page {
            return next_page;
        }
        let mut list = Request::new("GET", &self.collection, Value::Null);
        list.media_type = if random.u8(..4) == 0 { METADATA_LIST } else { list.media_type };
        let fields = random.choice(Vec::from_iter(
            self.kind.field_selectors.iter().chain(&["metadata.name=a", "metadata.name!=a"]),
        ));
        match random.u8(..4) {
            0 => list.with("labelSelector", random.choice(LABEL_SELECTORS).unwrap()),
            1 => list.with("fieldSelector", fields.unwrap()),
            2 => list.with("limit", 1),
            _ => list,
        }
    }
}

/// A request that gives the garbage collector work. `pages` are the ConfigMaps so far, of which some may be gone.
///
/// The real collector's result must not depend on timing. So an owner comes before its dependents, a page with a
/// finalizer has one owner and no dependent, and only pages that form trees are deleted in the foreground, one tree at
/// a time.
pub fn for_the_collector(
    collection: &str,
    pages: &[Value],
    are_trees: bool,
    is_waiting: bool,
    random: &mut Rng,
) -> Request {
    let path = |page: &Value| format!("{collection}/{}", page["metadata"]["name"].as_str().unwrap());
    let is_held = |page: &Value| page["metadata"]["finalizers"].is_array();
    match (random.u8(..10), random.choice(pages).filter(|_| pages.len() > 3)) {
        (..4, Some(page)) => {
            let may_wait = are_trees && !is_waiting && !is_held(page);
            let policy =
                random.choice([if may_wait { "Foreground" } else { "Background" }, "Background", "Orphan"]);
            Request::new("DELETE", path(page), json!({"propagationPolicy": policy}))
        }
        (..6, Some(page)) if is_held(page) => {
            Request::patch(MERGE_PATCH, path(page), json!({"metadata": {"finalizers": null}}))
        }
        _ => {
            let finalizers = Vec::from_iter((random.u8(..4) == 0).then_some("example.com/a"));
            let count = if are_trees || !finalizers.is_empty() { 1 } else { random.usize(..3) };
            // The real collector can take minutes to notice a new dependent of an owner that waits for its dependents.
            let owners =
                random.choose_multiple(pages.iter().filter(|page| !is_held(page) && !is_waiting), count);
            let owners = Value::from_iter(owners.into_iter().map(reference_to));
            let metadata = json!({"name": format!("page-{}", pages.len()), "ownerReferences": owners, "finalizers": finalizers});
            Request::new(
                "POST",
                collection,
                json!({"apiVersion": "v1", "kind": CONFIG_MAP.kind, "metadata": metadata}),
            )
        }
    }
}

pub fn reference_to(owner: &Value) -> Value {
    let metadata = &owner["metadata"];
    json!({"apiVersion": "v1", "kind": owner["kind"], "name": metadata["name"], "uid": metadata["uid"], "blockOwnerDeletion": true})
}
