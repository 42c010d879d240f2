//! Compares a reply of the model with that of the real server.
//!
//! The two give out different UIDs, resource versions and continue tokens. Each value of the model must stand for
//! exactly one value of the server, so a write that makes a new version on only one side is a difference. The times of
//! creation and deletion count only by whether they are set. Of a refusal, the code, the reason, the details and each
//! cause's reason and field are compared, and the wording is not.

use std::collections::{BTreeSet, HashMap};

use serde_json::{Value, json};

use super::requests::Request;

#[derive(Default)]
pub struct Names {
    /// The server's value for each of the model's, and the other way round. The keys include the field's name.
    to_real: HashMap<(String, String), String>,
    to_model: HashMap<(String, String), String>,
}

const PAIRED: [&str; 3] = ["uid", "resourceVersion", "continue"];

impl Names {
    /// Rewrites `request` with the server's values.
    pub fn translate(&self, request: &Request) -> Request {
        let mut request = request.clone();
        for (name, value) in &mut request.query {
            *value = self.to_real.get(&((*name).into(), value.clone())).unwrap_or(value).clone();
        }
        self.translate_value("", &mut request.body);
        request
    }

    fn translate_value(&self, field: &str, value: &mut Value) {
        match value {
            Value::String(text) => {
                *text = self.to_real.get(&(field.into(), text.clone())).unwrap_or(text).clone()
            }
            Value::Array(items) => items.iter_mut().for_each(|item| self.translate_value("", item)),
            Value::Object(members) => {
                let tested = members
                    .get("path")
                    .and_then(Value::as_str)
                    .and_then(|path| path.rsplit('/').next())
                    .unwrap_or_default()
                    .to_owned();
                let translated = std::mem::take(members).into_iter().map(|(name, mut member)| {
                    self.translate_value(if name == "value" { &tested } else { &name }, &mut member);
                    (self.translate_key(&name), member)
                });
                *members = translated.collect();
            }
            _ => {}
        }
    }

    /// `managedFields` name an owner reference by its UID.
    fn translate_key(&self, key: &str) -> String {
        let uid = key.strip_prefix(r#"k:{"uid":""#).and_then(|rest| rest.strip_suffix(r#""}"#));
        let real = uid.and_then(|uid| self.to_real.get(&("uid".into(), uid.into())));
        real.map_or(key.into(), |uid| format!(r#"k:{{"uid":"{uid}"}}"#))
    }

    /// Returns the first difference.
    pub fn compare(&mut self, model: &Value, real: &Value) -> Result<(), String> {
        let [model, real] = [model, real].map(comparable);
        self.compare_at("", &model, &real)
    }

    fn compare_at(&mut self, path: &str, model: &Value, real: &Value) -> Result<(), String> {
        let field = path.rsplit('.').next().unwrap_or_default();
        let is_same = match (model, real) {
            (Value::Object(ours), Value::Object(theirs)) => {
                let ours = serde_json::Map::from_iter(
                    ours.iter().map(|(name, member)| (self.translate_key(name), member.clone())),
                );
                let absent = json!("(absent)");
                return BTreeSet::from_iter(ours.keys().chain(theirs.keys())).into_iter().try_for_each(
                    |name| {
                        let [ours, theirs] = [ours.get(name), theirs.get(name)];
                        match ours.zip(theirs) {
                            Some((ours, theirs)) => self.compare_at(&format!("{path}.{name}"), ours, theirs),
                            None => Err(difference(
                                &format!("{path}.{name}"),
                                ours.unwrap_or(&absent),
                                theirs.unwrap_or(&absent),
                            )),
                        }
                    },
                );
            }
            (Value::Array(ours), Value::Array(theirs)) if ours.len() == theirs.len() => {
                let mut pairs = ours.iter().zip(theirs).enumerate();
                return pairs.try_for_each(|(index, (ours, theirs))| {
                    self.compare_at(&format!("{path}.{index}"), ours, theirs)
                });
            }
            (Value::String(_), Value::String(_))
                if matches!(field, "creationTimestamp" | "deletionTimestamp") =>
            {
                true
            }
            (Value::String(ours), Value::String(theirs)) if PAIRED.contains(&field) && !ours.is_empty() => {
                self.to_real.entry((field.into(), ours.clone())).or_insert(theirs.clone()) == theirs
                    && (field == "continue"
                        || self.to_model.entry((field.into(), theirs.clone())).or_insert(ours.clone())
                            == ours)
            }
            _ => model == real,
        };
        is_same.then_some(()).ok_or_else(|| difference(path, model, real))
    }

    /// The real server's token holds the version of the whole cluster, so one token of the model can stand for several.
    pub fn forget_tokens(&mut self) {
        self.to_real.retain(|(field, _), _| field != "continue");
    }
}

fn difference(path: &str, model: &Value, real: &Value) -> String {
    format!("at {path}, the model has {model} and the server has {real}")
}

fn comparable(reply: &Value) -> Value {
    let mut reply = reply.clone();
    if reply["kind"] == "Status" {
        reply.as_object_mut().unwrap().remove("message");
        if let Some(Value::Array(causes)) = reply.pointer_mut("/details/causes") {
            let fields = causes.iter().map(|cause| {
                format!(
                    "{} {}",
                    cause["reason"],
                    cause["field"].as_str().unwrap_or_default().split("[uid=").next().unwrap()
                )
            });
            *causes = BTreeSet::from_iter(fields).into_iter().map(Value::from).collect();
        }
    }
    if let Some(items) = reply.get_mut("items") {
        *items = items.as_array().map(|items| Vec::from_iter(items.iter().map(comparable))).into();
        // The version of a list is that of the whole cluster, in which other things happen.
        reply["metadata"].as_object_mut().unwrap().remove("resourceVersion");
    }
    if let Some(object) = reply.get_mut("object") {
        *object = comparable(object);
    }
    reply
}
