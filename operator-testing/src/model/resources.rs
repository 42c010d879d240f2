//! The resources that the model serves: the built-in ones, and those of the CRDs in its store.

use std::{collections::BTreeMap, fmt, sync::Arc};

use serde_json::{Value, json};

use super::{
    built_in,
    decoding::zero_value,
    refusal::{Outcome, Stop},
    schema::Schema,
};
use crate::naming::{Address, group_of, text_at};

/// One API version of a kind.
pub(crate) struct Resource {
    pub(crate) api_version: String,
    pub(crate) group: String,
    pub(crate) kind: String,
    pub(crate) plural: String,
    pub(crate) is_namespaced: bool,
    pub(super) subresources: Vec<String>,
    pub(super) schema: Schema,
    /// `None` for a built-in kind.
    pub(super) crd: Option<CrdVersion>,
}

/// What a CRD says about one of its versions.
pub(super) struct CrdVersion {
    pub(super) is_served: bool,
    pub(super) is_stored: bool,
    pub(super) has_conversion_webhook: bool,
    pub(super) selectable_fields: Vec<String>,
    /// The `openAPIV3Schema`.
    pub(super) schema: Value,
}

impl Resource {
    pub(super) fn new(
        [api_version, kind, plural, scope]: [&str; 4],
        subresources: &[&str],
        schema: Schema,
    ) -> Self {
        Self {
            api_version: api_version.into(),
            group: group_of(api_version).into(),
            kind: kind.into(),
            plural: plural.into(),
            is_namespaced: scope == "Namespaced",
            subresources: subresources.iter().map(|&name| name.into()).collect(),
            schema,
            crd: None,
        }
    }

    /// One resource for each version of `crd`, whether or not the version is served.
    pub(super) fn all_of(crd: &Value) -> Outcome<Vec<Arc<Self>>> {
        let [group, kind, plural, scope] =
            ["/spec/group", "/spec/names/kind", "/spec/names/plural", "/spec/scope"]
                .map(|pointer| text_at(crd, pointer));
        let resource = |version: &Value| {
            let source = &version["schema"]["openAPIV3Schema"];
            let schema = Schema::of_custom_kind(source)
                .map_err(|error| Stop::NotModelled(format!("the schema of {plural}.{group} ({error})")))?;
            let subresources = Vec::from_iter(
                ["scale", "status"].into_iter().filter(|name| version["subresources"][name].is_object()),
            );
            let selectable = version["selectableFields"].as_array().into_iter().flatten();
            let crd = CrdVersion {
                is_served: version["served"] == true,
                is_stored: version["storage"] == true,
                has_conversion_webhook: crd["spec"]["conversion"]["strategy"] == "Webhook",
                selectable_fields: selectable
                    .map(|field| text_at(field, "/jsonPath").trim_start_matches('.').into())
                    .collect(),
                schema: source.clone(),
            };
            let api_version = format!("{group}/{}", text_at(version, "/name"));
            Ok(Arc::new(Self {
                crd: Some(crd),
                ..Self::new([&api_version, kind, plural, scope], &subresources, schema)
            }))
        };
        crd["spec"]["versions"].as_array().into_iter().flatten().map(resource).collect()
    }

    pub(super) fn version(&self) -> &str {
        self.api_version.rsplit('/').next().unwrap_or_default()
    }

    pub(crate) fn has_status(&self) -> bool {
        self.subresources.iter().any(|name| name == "status")
    }

    pub(super) fn is_served(&self) -> bool {
        self.crd.as_ref().is_none_or(|crd| crd.is_served)
    }

    pub(crate) fn is_stored_as_served(&self) -> bool {
        self.crd.as_ref().is_none_or(|crd| crd.is_stored || !crd.has_conversion_webhook)
    }

    pub(crate) fn address(&self, namespace: Option<&str>, name: &str) -> Address {
        let namespace = namespace.filter(|_| self.is_namespaced).map(Into::into);
        Address { group: self.group.clone(), plural: self.plural.clone(), namespace, name: name.into() }
    }

    /// The path of the object, or of the collection if `name` is empty.
    pub(crate) fn path(&self, namespace: Option<&str>, name: &str) -> String {
        let root = if self.group.is_empty() { "api" } else { "apis" };
        let namespace = namespace.filter(|_| self.is_namespaced).map(|name| format!("/namespaces/{name}"));
        let name = percent_encoding::utf8_percent_encode(name, percent_encoding::NON_ALPHANUMERIC);
        let path =
            format!("/{root}/{}{}/{}/{name}", self.api_version, namespace.unwrap_or_default(), self.plural);
        path.trim_end_matches('/').into()
    }

    /// What an object counts as before it is created.
    pub(super) fn empty_object(&self) -> Value {
        let mut object = if self.crd.is_some() { json!({}) } else { zero_value(&self.schema) };
        (object["apiVersion"], object["kind"]) = (json!(self.api_version), json!(self.kind));
        object["metadata"] = json!({});
        object
    }
}

/// The name that the API server's messages use, such as `deployments.apps`.
impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}{}", self.plural, if self.group.is_empty() { "" } else { "." }, self.group)
    }
}

#[derive(Clone, Default)]
pub(super) struct Resources {
    /// The versions of each CRD, by the CRD's name.
    pub(super) custom: BTreeMap<String, Vec<Arc<Resource>>>,
}

impl Resources {
    pub(super) fn served(&self) -> impl Iterator<Item = &Arc<Resource>> {
        self.custom.values().flatten().filter(|resource| resource.is_served()).chain(&*built_in::RESOURCES)
    }

    pub(super) fn find(&self, api_version: &str, plural: &str) -> Option<&Arc<Resource>> {
        self.served().find(|resource| resource.plural == plural && resource.api_version == api_version)
    }

    /// The resource through which the object at `address` is reached, in the version that it is stored in if possible.
    pub(super) fn of(&self, address: &Address, object: &Value) -> Option<&Arc<Resource>> {
        self.find(text_at(object, "/apiVersion"), &address.plural).or_else(|| {
            self.served()
                .find(|resource| resource.plural == address.plural && resource.group == address.group)
        })
    }

    /// Every version of the custom kind that `resource` is a version of. A built-in kind has none.
    pub(super) fn versions_of(&self, resource: &Resource) -> Vec<Arc<Resource>> {
        resource
            .crd
            .as_ref()
            .and_then(|_| self.custom.get(&resource.to_string()))
            .cloned()
            .unwrap_or_default()
    }
}
