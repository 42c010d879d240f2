//! Answers the operator's requests from the [`Table`], in the API server's place.

use std::{collections::BTreeSet, sync::Arc};

use http::Response;
use operator_core::{
    Verb,
    inspection::{self, RequestInfo},
};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{
    discovery, kinds, merge,
    table::{Change, Edit, Manager, Table},
};
use crate::{
    naming::{Address, group_of, is_crd, stamp, text_at},
    proxy::relay::{Body, Broken, json_reply, lines_body, status},
};

/// The status code and the body.
type Answer = (u16, Value);

/// Which objects a list or a watch asks for, and in which form.
struct Query<Matcher> {
    intent: RequestInfo,
    matches: Matcher,
    is_metadata_only: bool,
}

pub(super) async fn answer(
    table: Arc<Mutex<Table>>,
    request: http::Request<kube::client::Body>,
) -> Result<Response<Body>, Broken> {
    let (head, body) = request.into_parts();
    let body = body.collect_bytes().await?;
    // The body of an apply is YAML. It is usually valid JSON too, but not if it has a very long key.
    let body: Value =
        serde_json::from_slice(&body).or_else(|_| serde_saphyr::from_slice(&body)).unwrap_or_default();
    let header = |name| head.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let is_metadata_only = header(http::header::ACCEPT).contains("as=PartialObjectMetadata");
    let query = query_of(&head.method, &head.uri, is_metadata_only)?;
    let (intent, parameter) = (query.intent.clone(), |name| parameter(&head.uri, name));
    let (code, reply) = match intent.verb {
        _ if head.uri.path() == "/version" => (200, json!({"gitVersion": "(none: this is a harness)"})),
        _ if head.uri.path().starts_with("/openapi/v3/") => (200, schemas(&table.lock())),
        _ if intent.plural.is_empty() => (200, discovery::document(&table.lock(), head.uri.path())),
        // A review, or a dry run of anything but a patch.
        verb if intent.stores_nothing && !verb.is_read() && verb != Verb::Patch => {
            (200, body_or_nothing(body))
        }
        Verb::Watch => match parameter("resourceVersion").parse() {
            Ok(after) => return Ok(Response::new(query.watch(table, after))),
            Err(_) => (422, status(422, "Invalid", "a harness watches only from a version")),
        },
        Verb::List => query.list(&table.lock()),
        Verb::DeleteCollection => query.delete_all(&mut table.lock()),
        _ => {
            let manager = Manager {
                name: parameter("fieldManager"),
                to_status: intent.subresource.is_some(),
                is_apply: header(http::header::CONTENT_TYPE).contains("apply-patch"),
            };
            about_one(&mut table.lock(), &intent, manager, body)
        }
    };
    Ok(json_reply(code, &reply)?)
}

/// Returns the digest of the objects that a list request to `path` would return.
pub(super) fn digest(table: &Table, path: &str) -> Option<u64> {
    let query = query_of(&http::Method::GET, &path.parse().ok()?, true).ok()?;
    let listed = table.objects().filter(|(address, object)| query.covers(address, object));
    Some(inspection::digest(listed.map(|(_, object)| stamp(object))))
}

fn query_of(
    method: &http::Method,
    uri: &http::Uri,
    is_metadata_only: bool,
) -> Result<Query<impl Fn(&Value) -> bool + use<>>, String> {
    let matches = inspection::matcher(&parameter(uri, "labelSelector"), &parameter(uri, "fieldSelector"))?;
    Ok(Query { intent: RequestInfo::of(method, uri), matches, is_metadata_only })
}

/// Returns the value of a query parameter, or an empty string if the parameter is absent.
fn parameter(uri: &http::Uri, wanted: &str) -> String {
    let mut query = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
    query.find(|(name, _)| name == wanted).map(|(_, value)| value.into_owned()).unwrap_or_default()
}

/// Returns an OpenAPI document in which every kind that has objects in the table shares one schema.
fn schemas(table: &Table) -> Value {
    let kinds = BTreeSet::from_iter(
        table.objects().map(|(_, object)| ["/apiVersion", "/kind"].map(|pointer| text_at(object, pointer))),
    );
    let mut schema = merge::schema();
    schema["x-kubernetes-group-version-kind"] = Value::from_iter(kinds.into_iter().map(|[api_version, kind]| {
        json!({"group": group_of(api_version), "version": api_version.rsplit('/').next(), "kind": kind})
    }));
    json!({"components": {"schemas": {"any": schema}}})
}

/// Applies a JSON patch. As on the API server, a `test` for null passes if the member is absent.
fn json_patched(mut object: Value, operations: &Value) -> Option<Value> {
    for operation in operations.as_array()? {
        let is_absent = object.pointer(text_at(operation, "/path")).is_none();
        if !(operation["op"] == "test" && operation["value"].is_null() && is_absent) {
            json_patch::patch(&mut object, &[serde_json::from_value(operation.clone()).ok()?]).ok()?;
        }
    }
    Some(object)
}

fn about_one(table: &mut Table, intent: &RequestInfo, manager: Manager, mut body: Value) -> Answer {
    let name = intent.name.clone().unwrap_or_else(|| match text_at(&body, "/metadata/name") {
        "" => format!("{}{:05}", text_at(&body, "/metadata/generateName"), table.version()),
        name => name.into(),
    });
    let address = Address {
        group: intent.group().into(),
        plural: intent.plural.clone(),
        namespace: intent.namespace.clone(),
        name,
    };
    let refusal = |code, reason, what| {
        let mut refusal = status(code, reason, &format!("{} {:?} {what}", address.plural, address.name));
        refusal["details"] = json!({"name": address.name});
        (code, refusal)
    };
    let (subresource, current) = (intent.subresource.as_deref(), table.get(&address).cloned());
    let may_create = subresource.is_none() && (intent.verb == Verb::Create || manager.is_apply);
    let guards = if intent.verb == Verb::Delete { &body["preconditions"] } else { &body["metadata"] };
    let edit = match (intent.verb, current) {
        (_, None) if !may_create => return refusal(404, "NotFound", "not found"),
        (Verb::Create, Some(_)) if may_create => return refusal(409, "AlreadyExists", "already exists"),
        (_, Some(_)) if !matches!(subresource, None | Some("status")) => return (200, body_or_nothing(body)),
        (Verb::Get, current) => return (200, current.unwrap_or_default()),
        _ if !table.is_as_expected(&address, guards) => return refusal(409, "Conflict", "has been modified"),
        (Verb::Delete, _) => Edit::Delete,
        (Verb::Patch, Some(object)) if body.is_array() => match json_patched(object, &body) {
            Some(object) if table.is_as_expected(&address, &object["metadata"]) => {
                Edit::Replace(manager, object)
            }
            Some(_) => return refusal(409, "Conflict", "has been modified"),
            None => return refusal(422, "Invalid", "does not take that patch"),
        },
        (Verb::Patch, _) if manager.is_apply => Edit::Apply(manager, body),
        (Verb::Patch, _) => Edit::Merge(manager, body),
        _ => {
            merge::drop_nulls(&mut body);
            Edit::Replace(manager, body)
        }
    };
    if intent.stores_nothing {
        return (200, table.dry_run(&address, edit));
    }
    let is_deletion = matches!(edit, Edit::Delete);
    let object = table.edit(&address, edit);
    if is_crd(&object) && object.get("status").is_none() && !is_deletion {
        let server = Manager { name: "kube-apiserver".into(), to_status: true, is_apply: false };
        table.edit(&address, Edit::Merge(server, json!({"status": kinds::established()})));
    }
    if is_deletion && table.get(&address).is_none() {
        return (200, json!({"apiVersion": "v1", "kind": "Status", "status": "Success", "code": 200}));
    }
    (200, object)
}

/// The reply to a review, or to a subresource such as `scale`. A harness cannot compute the real reply, so it returns
/// the body of the request.
fn body_or_nothing(body: Value) -> Value {
    if body.is_object() { body } else { json!({}) }
}

impl<Matcher: Fn(&Value) -> bool + Send + 'static> Query<Matcher> {
    fn covers(&self, address: &Address, object: &Value) -> bool {
        address.group == self.intent.group()
            && address.plural == self.intent.plural
            && (self.intent.namespace.is_none() || self.intent.namespace == address.namespace)
            && (self.matches)(object)
    }

    fn shown(&self, object: &Value) -> Value {
        match self.is_metadata_only {
            true => {
                json!({"apiVersion": "meta.k8s.io/v1", "kind": "PartialObjectMetadata", "metadata": object["metadata"]})
            }
            false => object.clone(),
        }
    }

    fn list(&self, table: &Table) -> Answer {
        let items = table.objects().filter(|(address, object)| self.covers(address, object));
        let items = Vec::from_iter(items.map(|(_, object)| self.shown(object)));
        (
            200,
            json!({"apiVersion": "v1", "kind": "List", "metadata": {"resourceVersion": table.version().to_string()}, "items": items}),
        )
    }

    fn delete_all(&self, table: &mut Table) -> Answer {
        let answer = self.list(table);
        let doomed = table.objects().filter(|(address, object)| self.covers(address, object));
        for address in Vec::from_iter(doomed.map(|(address, _)| address.clone())) {
            table.edit(&address, Edit::Delete);
        }
        answer
    }

    fn watch(self, table: Arc<Mutex<Table>>, after: u64) -> Body {
        let news = table.lock().news.subscribe();
        lines_body(futures::stream::unfold(
            (self, table, news, after),
            |(query, table, mut news, mut after)| async move {
                loop {
                    news.mark_unchanged();
                    let next = {
                        let table = table.lock();
                        let unseen = table
                            .changes
                            .iter()
                            .skip(table.changes.partition_point(|change| change.version <= after));
                        unseen.inspect(|change| after = change.version).find_map(|change| query.event(change))
                    };
                    match next {
                        Some(event) => return Some((event.to_string(), (query, table, news, after))),
                        None => news.changed().await.ok()?,
                    }
                }
            },
        ))
    }

    fn event(&self, Change { version, address, old, new }: &Change) -> Option<Value> {
        let [old, new] = [old, new].map(|side| side.as_ref().filter(|object| self.covers(address, object)));
        let mut object = self.shown(new.or(old)?);
        object["metadata"]["resourceVersion"] = json!(version.to_string());
        let type_ = if new.is_none() {
            "DELETED"
        } else if old.is_none() {
            "ADDED"
        } else {
            "MODIFIED"
        };
        Some(json!({"type": type_, "object": object}))
    }
}
