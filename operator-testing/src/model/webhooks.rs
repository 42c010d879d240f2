//! Calls the operator's admission and conversion webhooks.

use std::borrow::Cow;

use base64::{Engine, prelude::BASE64_STANDARD};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Selector, SelectorExt};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Exchange, cel,
    decoding::Decoder,
    metadata::set,
    refusal::{Outcome, Review, Stop, status},
    resources::Resource,
    write::apply_operation,
};
use crate::naming::text_at;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    Mutate,
    Validate,
}

/// The webhooks of the operators under test. The model calls no others.
#[derive(Clone, Default)]
pub(super) struct Webhooks {
    pub(super) configurations: Vec<Value>,
    /// The names of the CRDs whose versions an operator converts.
    pub(super) converted: Vec<String>,
}

/// The path at which the operator serves `webhook`.
pub(super) fn path_of(webhook: &Value) -> &str {
    let config = &webhook["clientConfig"];
    let path = config["url"].as_str().unwrap_or(text_at(config, "/service/path"));
    &path[path.rfind('/').unwrap_or(0)..]
}

impl<'a> Exchange<'a> {
    /// Passes a write to each webhook of this phase that asks for it. A deletion has no `new`, and a creation no `old`.
    pub(super) fn admit(
        &self,
        phase: Phase,
        mut new: Option<&mut Value>,
        old: Option<&Value>,
    ) -> Outcome<()> {
        let kind = if phase == Phase::Mutate {
            "MutatingWebhookConfiguration"
        } else {
            "ValidatingWebhookConfiguration"
        };
        let configurations = self.state.webhooks.configurations.iter().filter(|found| found["kind"] == kind);
        for webhook in configurations.flat_map(|found| found["webhooks"].as_array().into_iter().flatten()) {
            let Some((version, request)) = self.review_for(webhook, new.as_deref(), old)? else { continue };
            let name = text_at(webhook, "/name");
            let mut object = request["object"].clone();
            let body =
                json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request});
            let response = match self.ask(path_of(webhook), body)? {
                Ok(review) => &review["response"],
                Err(_) if webhook["failurePolicy"] == "Ignore" => continue,
                Err(problem) => {
                    return Err(Stop::internal(format_args!("failed calling webhook {name:?}: {problem}")));
                }
            };
            if response["allowed"] != true {
                let (theirs, code) =
                    (&response["status"], response["status"]["code"].as_u64().unwrap_or(0).clamp(400, 599));
                let message =
                    format!("admission webhook {name:?} denied the request: {}", text_at(theirs, "/message"));
                let mut refusal = status(code as u16, text_at(theirs, "/reason"), message);
                set(&mut refusal, "details", theirs["details"].clone());
                return Err(Stop::Refused(refusal));
            } else if let (Some(new), Some(patch)) = (new.as_deref_mut(), response["patch"].as_str()) {
                let operations = BASE64_STANDARD
                    .decode(patch)
                    .ok()
                    .and_then(|patch| serde_json::from_slice::<Vec<Value>>(&patch).ok());
                operations
                    .and_then(|operations| {
                        operations.iter().try_for_each(|operation| apply_operation(&mut object, operation))
                    })
                    .ok_or_else(|| {
                        Stop::internal(format_args!("the patch of the webhook {name:?} does not apply"))
                    })?;
                Decoder::decode(&version.schema, &mut object);
                *new = self.convert(&object, self.resource)?.into_owned();
            }
        }
        Ok(())
    }

    /// Returns the version in which `webhook` wants the objects, and the `request` of its review. Returns `None` if the
    /// webhook does not ask for this write.
    fn review_for(
        &self,
        webhook: &Value,
        new: Option<&Value>,
        old: Option<&Value>,
    ) -> Outcome<Option<(&'a Resource, Value)>> {
        let (request, resource, info) = (self.request, self.resource, &self.request.info);
        let operation = if new.is_none() {
            "DELETE"
        } else if old.is_none() {
            "CREATE"
        } else {
            "UPDATE"
        };
        let target = info
            .subresource
            .as_ref()
            .map_or(resource.plural.clone(), |name| format!("{}/{name}", resource.plural));
        let lists = |list: &Value, wanted: &str| {
            list.as_array().is_some_and(|list| list.iter().any(|item| item == wanted))
        };
        let mut rules = webhook["rules"].as_array().into_iter().flatten();
        let rule = rules.find(|rule| {
            lists(&rule["operations"], operation)
                && lists(&rule["apiGroups"], &resource.group)
                && lists(&rule["resources"], &target)
        });
        let Some(rule) = rule else { return Ok(None) };
        let mut versions = [resource].into_iter().chain(self.versions.iter().map(|version| &**version));
        let Some(version) = versions.find(|version| lists(&rule["apiVersions"], version.version())) else {
            return Ok(None);
        };

        let selects = |selector: &Value, object: &Value| {
            let selector = LabelSelector::deserialize(selector)
                .ok()
                .and_then(|selector| Selector::try_from(selector).ok());
            let labels = Deserialize::deserialize(&object["metadata"]["labels"]).unwrap_or_default();
            selector.is_none_or(|selector| selector.matches(&labels))
        };
        let namespace = match &info.namespace {
            Some(name) => self.state.namespace(name),
            None => new.or(old).filter(|_| resource.built_in_kind() == "Namespace"),
        };
        if !namespace.is_none_or(|namespace| selects(&webhook["namespaceSelector"], namespace))
            || !new.into_iter().chain(old).any(|object| selects(&webhook["objectSelector"], object))
        {
            return Ok(None);
        }
        let convert = |object| {
            self.convert(object, version).map_err(|stop| match stop {
                Stop::Refused(status) => Stop::internal(text_at(&status, "/message")),
                other => other,
            })
        };
        let [object, old_object] = [new, old].map(|side| side.map(convert).transpose());
        let mut review = json!({
            "uid": request.serial.to_string(),
            "kind": {"group": version.group, "version": version.version(), "kind": version.kind},
            "resource": {"group": version.group, "version": version.version(), "resource": version.plural},
            "subResource": info.subresource, "namespace": info.namespace.as_deref().unwrap_or_default(),
            "operation": operation, "userInfo": {"username": request.user.name, "groups": request.user.groups()},
            "dryRun": self.is_dry_run(), "object": object?, "oldObject": old_object?,
        });
        set(
            &mut review,
            "name",
            new.or(old).map(|object| object["metadata"]["name"].clone()).unwrap_or_default(),
        );
        for condition in webhook["matchConditions"].as_array().into_iter().flatten() {
            if !cel::matches(text_at(condition, "/expression"), &review)? {
                return Ok(None);
            }
        }
        Ok(Some((version, review)))
    }

    /// Returns `object` in the API version of `wanted`.
    pub(super) fn convert<'o>(&self, object: &'o Value, wanted: &Resource) -> Outcome<Cow<'o, Value>> {
        let mut converted = self.convert_unpruned(object, wanted)?;
        if let Cow::Owned(converted) = &mut converted {
            Decoder::prune(&wanted.schema, converted);
        }
        Ok(converted)
    }

    /// The conversion that the field manager uses, which keeps nulls and unknown fields.
    pub(super) fn convert_unpruned<'o>(
        &self,
        object: &'o Value,
        wanted: &Resource,
    ) -> Outcome<Cow<'o, Value>> {
        if object["apiVersion"] == *wanted.api_version {
            return Ok(Cow::Borrowed(object));
        }
        let Some(crd) = &wanted.crd else {
            return Err(Stop::NotModelled(format!("a conversion between two versions of {wanted}")));
        };
        let mut converted = object.clone();
        let is_type = |(name, member): (&String, &Value)| {
            matches!(&**name, "apiVersion" | "kind") || (name == "metadata" && *member == json!({}))
        };
        let is_empty = object.as_object().into_iter().flatten().all(is_type);
        if crd.has_conversion_webhook && !is_empty {
            if !self.state.webhooks.converted.contains(&wanted.to_string()) {
                return Err(Stop::NotModelled(format!(
                    "the conversion webhook of {wanted}, which is not the operator's"
                )));
            }
            let request = json!({"uid": "1", "desiredAPIVersion": wanted.api_version, "objects": [object]});
            let body = json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "ConversionReview", "request": request});
            let failure = |problem: &str| {
                Stop::new(500, "", format!("conversion webhook for {wanted} failed: {problem}"))
            };
            let response =
                &self.ask("/convert", body)?.as_ref().map_err(|problem| failure(problem))?["response"];
            converted = response["convertedObjects"][0].clone();
            if !converted.is_object() {
                return Err(failure(text_at(response, "/result/message")));
            }
            // A webhook can change no other metadata.
            let mut theirs = std::mem::replace(&mut converted["metadata"], object["metadata"].clone());
            if converted["metadata"].is_null() {
                converted["metadata"] = json!({});
            }
            for name in ["labels", "annotations"] {
                set(&mut converted["metadata"], name, theirs[name].take());
            }
        }
        converted["apiVersion"] = json!(wanted.api_version);
        Ok(Cow::Owned(converted))
    }

    fn ask(&self, path: &str, body: Value) -> Outcome<&'a Result<Value, String>> {
        let review = Review { path: path.into(), body };
        let answered = self.answers.iter().find(|(asked, _)| *asked == review);
        answered.map(|(_, answer)| answer).ok_or(Stop::Awaits(review))
    }
}
