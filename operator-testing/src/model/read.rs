//! Gets and lists, and the selectors that lists share with watches.

use std::{borrow::Cow, sync::Arc};

use operator_core::inspection;
use serde_json::{Value, json};

use super::{
    Exchange, Reply,
    metadata::set,
    refusal::{Outcome, Stop},
};
use crate::naming::Address;

impl Exchange<'_> {
    pub(super) fn get(&self) -> Outcome<Reply> {
        let object = self.stored()?.ok_or_else(|| self.resource.not_found(self.request.name()))?;
        Ok(Reply::Json(200, object))
    }

    pub(super) fn list(&self) -> Outcome<Reply> {
        let (request, store) = (self.request, &self.state.store);
        // A token is the version of the first page, and the key of the last object that has been sent.
        let (version, after) = match request.parameter("continue") {
            "" if request.parameter("resourceVersionMatch") == "Exact" => {
                (request.parameter("resourceVersion").parse().ok(), "")
            }
            "" => (Some(store.version()), ""),
            token => token.split_once(':').map_or((None, ""), |(version, key)| (version.parse().ok(), key)),
        };
        let version =
            version.ok_or_else(|| Stop::bad_request("the continue token or the version is not valid"))?;
        if version < store.compacted {
            return Err(Stop::expired());
        }
        let mut objects = self.selected(version)?;
        objects.retain(|(address, _)| after.is_empty() || address.key().as_str() > after);
        // The watch cache, which serves version 0, ignores the limit.
        let limit = request
            .parameter("limit")
            .parse()
            .ok()
            .filter(|limit| *limit > 0 && request.parameter("resourceVersion") != "0");
        let rest = objects.split_off(limit.unwrap_or(usize::MAX).min(objects.len()));
        let mut metadata = json!({"resourceVersion": version.to_string()});
        if let Some((last, _)) = objects.last().filter(|_| !rest.is_empty()) {
            metadata["continue"] = json!(format!("{version}:{}", last.key()));
            if request.parameter("labelSelector").is_empty() && request.parameter("fieldSelector").is_empty()
            {
                metadata["remainingItemCount"] = json!(rest.len());
            }
        }
        Ok(Reply::Json(200, self.list_of(objects.iter().map(|(_, object)| &**object), metadata)))
    }

    /// The objects that the request selected at `version`, in the request's API version.
    pub(super) fn selected(&self, version: u64) -> Outcome<Vec<(Address, Arc<Value>)>> {
        let (selects, mut selected) = (self.selector()?, Vec::new());
        for (address, stored) in
            self.state.store.objects_at(version, &self.resource.group, &self.resource.plural)
        {
            selected.extend(self.if_selected(&selects, &address, &stored)?.map(|object| (address, object)));
        }
        Ok(selected)
    }

    /// Returns `stored` in the request's API version, if the request selects the object.
    pub(super) fn if_selected(
        &self,
        selects: &impl Fn(&Value) -> bool,
        address: &Address,
        stored: &Arc<Value>,
    ) -> Outcome<Option<Arc<Value>>> {
        let namespace = &self.request.info.namespace;
        if namespace.is_some() && *namespace != address.namespace {
            return Ok(None);
        }
        // The metadata is the same in every version.
        let needs_conversion =
            !self.request.wants_only_metadata() || self.request.parameter("fieldSelector").contains("spec.");
        let object = match needs_conversion.then(|| self.convert(stored, self.resource)).transpose()? {
            Some(Cow::Owned(converted)) => Arc::new(converted),
            _ => stored.clone(),
        };
        Ok(selects(&object).then_some(object))
    }

    pub(super) fn selector(&self) -> Outcome<impl Fn(&Value) -> bool + use<>> {
        let [labels, fields] = ["labelSelector", "fieldSelector"].map(|name| self.request.parameter(name));
        if labels.contains(['<', '>']) || fields.contains('\\') {
            return Err(Stop::NotModelled("a selector with `<`, `>` or `\\`".into()));
        }
        let selects = inspection::matcher(labels, fields).map_err(Stop::bad_request)?;
        let selectable = self.resource.selectable_fields();
        let mut names = fields.split(',').filter_map(|term| term.split(['!', '=']).next()).map(str::trim);
        match names.find(|name| {
            !matches!(*name, "" | "metadata.name" | "metadata.namespace") && !selectable.contains(name)
        }) {
            Some(name @ ("source" | "status.successful")) => {
                Err(Stop::NotModelled(format!("a selector on `{name}`")))
            }
            Some(name) => Err(Stop::bad_request(format!("field label not supported: {name}"))),
            None => {
                // An absent field of a built-in kind has its zero value, but that of a custom kind is an empty text.
                let custom =
                    selectable.iter().filter(|path| self.resource.crd.is_some() && fields.contains(**path));
                let paths =
                    Vec::from_iter(custom.map(|path| path.split('.').map(str::to_owned).collect::<Vec<_>>()));
                Ok(move |object: &Value| {
                    let mut object = Cow::Borrowed(object);
                    for path in &paths {
                        let field = path.iter().fold(object.to_mut(), |value, name| &mut value[name]);
                        if field.is_null() {
                            *field = json!("");
                        }
                    }
                    selects(&object)
                })
            }
        }
    }

    pub(super) fn list_of<'o>(&self, objects: impl Iterator<Item = &'o Value>, mut metadata: Value) -> Value {
        let (resource, is_metadata_only) = (self.resource, self.request.wants_only_metadata());
        let items = Value::from_iter(objects.map(|object| {
            let mut item = self.shown(object).into_owned();
            // Only the items of a built-in kind lack their type.
            for name in
                ["apiVersion", "kind"].into_iter().filter(|_| resource.crd.is_none() && !is_metadata_only)
            {
                set(&mut item, name, Value::Null);
            }
            item
        }));
        let mut list = match is_metadata_only {
            true => json!({"apiVersion": "meta.k8s.io/v1", "kind": "PartialObjectMetadataList"}),
            false => json!({"apiVersion": resource.api_version, "kind": format!("{}List", resource.kind)}),
        };
        if resource.crd.is_some() && !is_metadata_only && metadata["continue"].is_null() {
            metadata["continue"] = json!("");
        }
        let is_null = is_metadata_only && items.as_array().is_some_and(Vec::is_empty);
        (list["metadata"], list["items"]) = (metadata, if is_null { Value::Null } else { items });
        list
    }

    /// The object in the form that the request accepts.
    pub(super) fn shown<'o>(&self, object: &'o Value) -> Cow<'o, Value> {
        match self.request.wants_only_metadata() && object["kind"] != "Status" {
            true => Cow::Owned(
                json!({"apiVersion": "meta.k8s.io/v1", "kind": "PartialObjectMetadata", "metadata": object["metadata"]}),
            ),
            false => Cow::Borrowed(object),
        }
    }
}
