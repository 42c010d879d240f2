//! Checks a set's objects as a whole, and finds the kind and the key of each, before any of them is applied.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use serde::Deserialize;
use serde_json::Value;

use super::{SetField, members, order::ApplyStage};
use crate::{
    client::{BodyFields, body},
    context::{AnyCx, Cx, SetAccess},
    manifest::text_at,
    types::{
        ClusterError, ErrorKind, HashMap, KindInfo, ObjectKey,
        kind::{group_of, is_built_in_group},
    },
    write::children::Owner,
};

/// How often discovery is asked again for a kind that is not served. Without its plural, its CRD cannot be watched.
const DISCOVERY_INTERVAL: Duration = Duration::from_secs(10);

/// An object as the hook has given it.
pub(crate) struct Rendered {
    /// Where it came from, as in `the document at line 12 of metallb.yaml`.
    pub(crate) origin: String,
    pub(crate) object: Value,
}

pub(super) struct SetMember {
    pub(super) kind: Arc<KindInfo>,
    pub(super) key: ObjectKey,
    pub(super) desired: BodyFields,
}

impl Rendered {
    fn error(&self, reason: impl std::fmt::Display) -> ClusterError {
        let [kind, name] = ["/kind", "/metadata/name"].map(|pointer| text_at(&self.object, pointer));
        refusal(format_args!("{} ({} {name:?}) {reason}", self.origin, kind.escape_debug()))
    }
}

pub(crate) fn refusal(reason: impl std::fmt::Display) -> ClusterError {
    ClusterError::cannot(ErrorKind::Invalid, "apply the set", reason).and("Nothing was applied or pruned")
}

/// Returns the members in the order in which they are applied.
pub(super) async fn resolve(
    cx: &Cx,
    field: &SetField,
    owner: &Owner<'_>,
    rendered: &[Rendered],
) -> Result<Vec<SetMember>, ClusterError> {
    let (mut kinds, mut unserved) = (HashMap::default(), None);
    for kind in rendered.iter().flat_map(|Rendered { object, .. }| defined_by(object)) {
        kinds.insert((kind.api_version.clone(), kind.kind.to_string()), Some(kind));
    }
    let (mut members, mut origins) = (Vec::new(), HashMap::default());
    for given @ Rendered { origin, object } in rendered {
        let [api_version, name] = ["/apiVersion", "/kind"].map(|pointer| text_at(object, pointer).to_owned());
        let id = (api_version, name);
        if !kinds.contains_key(&id) {
            kinds.insert(id.clone(), find_kind(cx, field, given).await?);
        }
        let Some(Some(kind)) = kinds.get(&id).cloned() else {
            unserved.get_or_insert(id);
            continue;
        };
        if field.kinds.access_to(kind.resource()) != Some(SetAccess::Watch) {
            return Err(given.error(format_args!(
                "is of a kind that the field `{}` does not state. Add \"{kind}\" to its `kinds`",
                field.name.text
            )));
        }
        let key = key_of(cx, given, &kind, owner)?;
        cx.reader().check_selected(&kind, key.namespace()).or_else(|error| {
            if will_be_served(cx, rendered, key.namespace()) { Ok(()) } else { Err(error) }
        })?;
        if let Some(first) = origins.insert((kind.to_string(), key.clone()), origin) {
            return Err(given.error(format_args!("is the same object as {first}. Rename or remove one")));
        }
        let mut texts = object["stringData"].as_object().filter(|_| kind.is_secret()).into_iter().flatten();
        if let Some((name, _)) = texts.find(|(_, text)| !text.is_string() && !text.is_null()) {
            return Err(
                given.error(format_args!("has a value for {name:?} that is no string. Put it in quotes"))
            );
        }
        members.push(SetMember { desired: body::desired(object, &kind)?, kind, key });
    }
    if let Some((api_version, kind)) = unserved {
        cx.rerun_after(DISCOVERY_INTERVAL);
        return Err(members::not_served(&kind, &api_version)
            .and("Check the kind's spelling, and install its CRD or add that to the set"));
    }
    members.sort_by_key(|member| ApplyStage::of(member.kind.resource()));
    Ok(members)
}

/// The kind at each served version, if `object` is a CRD. Discovery would name them only after the CRD is applied.
fn defined_by(object: &Value) -> impl Iterator<Item = Arc<KindInfo>> {
    let is_crd =
        object["kind"] == "CustomResourceDefinition" && object["apiVersion"] == "apiextensions.k8s.io/v1";
    let versions = object["spec"]["versions"].as_array().filter(|_| is_crd).into_iter().flatten();
    versions.filter(|version| version["served"] == true).map(|version| {
        let [group, kind, plural] =
            ["/spec/group", "/spec/names/kind", "/spec/names/plural"].map(|pointer| text_at(object, pointer));
        let api_version = format!("{group}/{}", text_at(version, "/name"));
        KindInfo::new(&api_version, kind, plural, object["spec"]["scope"] == "Namespaced")
    })
}

/// `None` for a custom kind that the cluster does not serve, since it may be installed later.
async fn find_kind(
    cx: &Cx,
    field: &SetField,
    given: &Rendered,
) -> Result<Option<Arc<KindInfo>>, ClusterError> {
    let [api_version, name] = ["/apiVersion", "/kind"].map(|pointer| text_at(&given.object, pointer));
    let group = group_of(api_version);
    let found = members::discover(cx, group, Some(api_version), |kind| *kind.kind == *name, false).await?;
    match found {
        None if is_built_in_group(group) => Err(given.error(format_args!(
            "is of a kind that this cluster does not serve in {api_version:?}. Check `kind` and `apiVersion`"
        ))),
        None if field.kinds.current.iter().all(|stated| stated.group != group) => {
            Err(given.error(format_args!(
                "is of a kind that the field `{}` does not state. Add {group:?} to its `groups`",
                field.name.text
            )))
        }
        found => Ok(found),
    }
}

fn key_of(cx: &Cx, given: &Rendered, kind: &KindInfo, owner: &Owner) -> Result<ObjectKey, ClusterError> {
    let [name, stated] =
        ["/metadata/name", "/metadata/namespace"].map(|pointer| text_at(&given.object, pointer));
    let namespace = Some(stated).filter(|stated| !stated.is_empty()).or(owner.meta.namespace.as_deref());
    let watched = &cx.term().caches().namespaces.watched;
    let is_text = |value: &Value| value.is_null() || value.is_string();
    match namespace {
        _ if name.is_empty() => Err(given.error("has no name. Set `metadata.name`, and not `generateName`")),
        _ if !kind.namespaced => Ok(ObjectKey::new(None, name)),
        _ if !is_text(&given.object["metadata"]["namespace"]) => {
            Err(given.error("has a namespace that is no string. Put it in quotes"))
        }
        None => Err(given.error("has no namespace, and neither has its owner. Set `metadata.namespace`")),
        Some(namespace) if !watched.is_empty() && !watched.contains(namespace) => Err(given
            .error(format_args!("is in {namespace:?}, which is not watched. Add it to --watch-namespace"))),
        namespace => Ok(ObjectKey::new(namespace, name)),
    }
}

/// Whether the set has the Namespace `name` itself, with labels that the operator's selector chooses.
fn will_be_served(cx: &Cx, rendered: &[Rendered], name: Option<&str>) -> bool {
    let selector = cx.term().caches().selected_namespaces().map(|selected| &selected.selector);
    rendered.iter().any(|Rendered { object, .. }| {
        object["apiVersion"] == "v1"
            && object["kind"] == "Namespace"
            && object["metadata"]["name"].as_str() == name
            && selector.is_some_and(|selector| {
                let mut labels: BTreeMap<String, String> =
                    Deserialize::deserialize(&object["metadata"]["labels"]).unwrap_or_default();
                labels.extend(name.map(|name| ("kubernetes.io/metadata.name".into(), name.into())));
                selector.matches_labels(&labels)
            })
    })
}
