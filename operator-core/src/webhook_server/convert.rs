//! Answers a ConversionReview. Conversion needs no cache and no lock, because at a cold start the caches' own lists may
//! need conversion.

use std::{sync::Arc, time::Duration};

use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    meters::Counter,
    request::{HttpError, review_in},
};
use crate::{
    runtime::{HookFailure, failure::attempt},
    telemetry::{Subject, Telemetry},
    types::ObjectKey,
    webhook::Conversion,
};

/// The API server waits for 30 s.
pub(super) const TIMEOUT: Duration = Duration::from_secs(29);

pub(super) struct Converter {
    pub(super) conversions: Vec<Conversion>,
    pub(super) panics: Counter,
    pub(super) telemetry: Arc<Telemetry>,
}

#[derive(Deserialize)]
struct ConversionRequest {
    uid: String,
    #[serde(rename = "desiredAPIVersion")]
    wanted: String,
    objects: Vec<Value>,
}

impl Converter {
    pub(super) async fn answer(self: Arc<Self>, body: Vec<u8>) -> Result<Value, HttpError> {
        const KIND: (&str, &str) = ("apiextensions.k8s.io/v1", "ConversionReview");
        let ConversionRequest { uid, wanted, objects } = review_in(&body, KIND)?;
        let mut converted = Vec::new();
        let mut result = json!({"status": "Success"});
        for object in objects {
            match self.convert(object, &wanted).await {
                Ok(object) => converted.push(object),
                Err(message) => {
                    (converted, result) = (Vec::new(), json!({"status": "Failure", "message": message}));
                    break;
                }
            }
        }
        Ok(
            json!({"apiVersion": KIND.0, "kind": KIND.1, "response": {"uid": uid, "result": result, "convertedObjects": converted}}),
        )
    }

    async fn convert(&self, object: Value, wanted: &str) -> Result<Value, String> {
        let [version, kind, namespace, name] =
            ["/apiVersion", "/kind", "/metadata/namespace", "/metadata/name"].map(|pointer| {
                object.pointer(pointer).and_then(Value::as_str).unwrap_or_default().to_owned()
            });
        let key = ObjectKey::new(Some(&namespace), &name);
        let (failure, for_client) =
            match attempt(TIMEOUT, async { Ok(self.steps(object, &kind, &version, wanted)?) }).await {
                Ok(converted) => return Ok(converted),
                Err(failure @ HookFailure::Panic(_)) => {
                    self.panics.inc();
                    (failure, Some("panicked. The operator's log says why".to_owned()))
                }
                Err(failure) => (failure, None),
            };
        let action = format!(
            "converting {} {key} from {} to {}",
            kind.escape_debug(),
            version.escape_debug(),
            wanted.escape_debug()
        );
        let subject = Subject { controller: "", queue: None, key, member: None };
        self.telemetry.log_failure(&subject, &format!("{action} {failure}"), "The request is refused");
        Err(format!("{action} {}", for_client.unwrap_or_else(|| failure.to_string())))
    }

    fn steps(&self, object: Value, kind: &str, version: &str, wanted: &str) -> Result<Value, String> {
        if version == wanted {
            return Ok(object);
        }
        let of_kind = || self.conversions.iter().filter(|conversion| *conversion.stored.kind == *kind);
        let [up, down] = [version, wanted]
            .map(|version| of_kind().find(|conversion| conversion.served.api_version == version));
        let stored_after = up.map_or(version, |conversion| &conversion.stored.api_version);
        if stored_after != down.map_or(wanted, |conversion| &conversion.stored.api_version) {
            return Err(
                "the operator lacks one of these versions. Add it with `Operator::crd_version`".into()
            );
        }
        let steps = [up.map(|up| up.to_stored), down.map(|down| down.to_served)];
        steps.into_iter().flatten().try_fold(object, |object, step| step(&object))
    }
}
