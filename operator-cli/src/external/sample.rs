//! Makes up an object of another project's kind, for the first sample and the first test.

use anyhow::Result;
use operator_testing::ModelledServer;
use regex_lite::Regex;
use serde_json::{Value, json};

use super::{ExternalCrd, text_at, types};

/// For a string, the first of these that fits its pattern and lengths is taken.
const TEXTS: [&str; 10] = [
    "example",
    "example.com",
    "example.com/a",
    "Example",
    "/",
    "1",
    "1s",
    "https://example.com",
    "192.0.2.1",
    "a",
];

impl ExternalCrd {
    /// Returns an object with only the required fields, or `None` if the CRD's rules refuse that.
    pub(crate) fn sample(&self) -> Option<Value> {
        let mut object = smallest(self.schema());
        if let Some(spec) = self.schema()["properties"].get("spec") {
            object["spec"] = smallest(spec);
        }
        object.as_object_mut()?.remove("status");
        object["apiVersion"] = json!(format!("{}/{}", self.group, self.version));
        (object["kind"], object["metadata"]) = (json!(self.kind), json!({"name": "example"}));
        crate::block_on(self.try_to_create(&object)).ok().map(|()| object)
    }

    /// Tries the object on the model of the API server, which runs in this process.
    async fn try_to_create(&self, object: &Value) -> Result<()> {
        let server = ModelledServer::start(0).await?;
        let client =
            kube::Client::try_from(kube::Config::new(format!("http://{}", server.address()).parse()?))?;
        let namespace = if self.is_namespaced { "namespaces/default/" } else { "" };
        for (path, object) in [
            ("/apis/apiextensions.k8s.io/v1/customresourcedefinitions".into(), &self.manifest),
            (format!("/apis/{}/{}/{namespace}{}", self.group, self.version, self.plural), object),
        ] {
            let request =
                kube::core::Request::new(path).create(&Default::default(), object.to_string().into())?;
            client.request_text(request).await?;
        }
        Ok(())
    }
}

fn smallest(schema: &Value) -> Value {
    if let Some(first) = schema["enum"].get(0) {
        return first.clone();
    }
    match text_at(schema, "/type") {
        "array" => {
            Value::from_iter((schema["minItems"].as_u64() > Some(0)).then(|| smallest(&schema["items"])))
        }
        "boolean" => json!(false),
        "integer" | "number" => json!(schema["minimum"].as_f64().map_or(1, |least| least.ceil() as i64)),
        "string" => json!(text_for(schema)),
        _ if schema["x-kubernetes-int-or-string"] == true => json!(1),
        _ => types::required(schema).map(|name| (name, smallest(&schema["properties"][name]))).collect(),
    }
}

fn text_for(schema: &Value) -> &'static str {
    let pattern = Regex::new(text_at(schema, "/pattern")).ok();
    let lengths =
        schema["minLength"].as_u64().unwrap_or(0)..=schema["maxLength"].as_u64().unwrap_or(u64::MAX);
    let fits = |text: &&str| {
        lengths.contains(&(text.len() as u64)) && pattern.as_ref().is_none_or(|it| it.is_match(text))
    };
    match text_at(schema, "/format") {
        "date-time" => "2030-01-01T00:00:00Z",
        _ => TEXTS.into_iter().find(fits).unwrap_or_default(),
    }
}
