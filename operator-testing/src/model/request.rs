//! One request to the model, and who sent it.

use std::sync::Arc;

use bytes::Bytes;
use http::{Method, Uri, header, request::Parts};
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use operator_core::inspection::{Description, RequestInfo, Role};
use serde_json::{Value, json};

use super::refusal::{Outcome, Stop};

pub(crate) const APPLY: &str = "application/apply-patch+yaml";
pub(crate) const MERGE_PATCH: &str = "application/merge-patch+json";
pub(super) const JSON_PATCH: &str = "application/json-patch+json";

/// The API server reads no larger body.
const LARGEST_BODY: usize = 3 << 20;

pub(crate) struct User {
    pub(super) name: String,
    /// The number of the replica, 0 for the test, or `None` for the cluster itself.
    pub(super) number: Option<usize>,
    /// `None` if the user has every right.
    pub(super) roles: Option<Vec<Role>>,
}

impl User {
    pub(crate) fn test() -> Arc<Self> {
        Arc::new(Self { name: "admin".into(), number: Some(0), roles: None })
    }

    /// A replica of `operator`, which has only the operator's roles unless it `has_all_rights`.
    pub(crate) fn operator(operator: &Description, number: usize, has_all_rights: bool) -> Self {
        let name = format!("system:serviceaccount:{}:{}", operator.namespace, operator.name);
        Self { name, number: Some(number), roles: (!has_all_rights).then(|| operator.roles.clone()) }
    }

    /// The same replica, with its roles in a member cluster.
    pub(crate) fn in_member(operator: &Description, number: usize, has_all_rights: bool) -> Self {
        let roles = operator.members.iter().flat_map(|members| members.roles.clone()).collect();
        Self { roles: (!has_all_rights).then_some(roles), ..Self::operator(operator, number, true) }
    }

    pub(super) fn groups(&self) -> Vec<String> {
        let account = self.name.strip_prefix("system:serviceaccount:").and_then(|rest| rest.split_once(':'));
        let own = match account {
            Some((namespace, _)) => {
                vec!["system:serviceaccounts".into(), format!("system:serviceaccounts:{namespace}")]
            }
            None => vec!["system:masters".into()],
        };
        [own, vec!["system:authenticated".into()]].concat()
    }

    pub(super) fn cluster() -> Arc<Self> {
        let name = "system:serviceaccount:kube-system:generic-garbage-collector".into();
        Arc::new(Self { name, number: None, roles: None })
    }
}

pub(crate) struct ApiRequest {
    pub(super) info: RequestInfo,
    pub(super) path: String,
    query: Vec<(String, String)>,
    pub(super) content_type: String,
    pub(super) accept: String,
    pub(super) body: Bytes,
    pub(super) user: Arc<User>,
    /// When the request arrived. The model sets this and `serial` once, so that every attempt at the request makes the
    /// same object.
    pub(super) time: Timestamp,
    /// The seed of a new object's UID and generated name.
    pub(super) serial: u64,
}

impl ApiRequest {
    /// `target` is the path and the query. A null `body` stands for none.
    pub(crate) fn new(
        user: Arc<User>,
        method: Method,
        target: &str,
        content_type: &str,
        body: &Value,
    ) -> Self {
        let body = if body.is_null() { Bytes::new() } else { body.to_string().into() };
        Self {
            content_type: content_type.into(),
            ..Self::at(user, &method, &target.parse().unwrap_or_default(), body)
        }
    }

    pub(crate) fn from_http(user: Arc<User>, head: &Parts, body: Bytes) -> Self {
        let header =
            |name| head.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default().into();
        let (content_type, accept) = (header(header::CONTENT_TYPE), header(header::ACCEPT));
        Self { content_type, accept, ..Self::at(user, &head.method, &head.uri, body) }
    }

    fn at(user: Arc<User>, method: &Method, uri: &Uri, body: Bytes) -> Self {
        let query = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).into_owned().collect();
        let (content_type, accept, time, serial) = Default::default();
        let (info, path) = (RequestInfo::of(method, uri), uri.path().into());
        Self { info, path, query, content_type, accept, body, user, time, serial }
    }

    /// The value of a query parameter, or an empty text if there is none.
    pub(super) fn parameter(&self, wanted: &str) -> &str {
        self.query.iter().find(|(name, _)| name == wanted).map_or("", |(_, value)| value)
    }

    pub(super) fn name(&self) -> &str {
        self.info.name.as_deref().unwrap_or_default()
    }

    pub(super) fn manager(&self) -> &str {
        Some(self.parameter("fieldManager")).filter(|name| !name.is_empty()).unwrap_or("unknown")
    }

    pub(super) fn is_for_status(&self) -> bool {
        self.info.subresource.is_some()
    }

    pub(super) fn wants_only_metadata(&self) -> bool {
        self.accept.contains("as=PartialObjectMetadata")
    }

    pub(super) fn timestamp(&self) -> Value {
        json!(Time(self.time))
    }

    /// The body, which is null if there is none.
    pub(super) fn body(&self) -> Outcome<Value> {
        if self.body.is_empty() {
            return Ok(Value::Null);
        } else if self.body.len() > LARGEST_BODY {
            let message = format!("Request entity too large: limit is {LARGEST_BODY}");
            return Err(Stop::new(413, "RequestEntityTooLarge", message));
        }
        // YAML is usually valid JSON too, which is much quicker to parse.
        let yaml =
            || serde_saphyr::from_slice(&self.body).ok().filter(|_| self.content_type.contains("yaml"));
        serde_json::from_slice(&self.body)
            .ok()
            .or_else(yaml)
            .ok_or_else(|| Stop::bad_request("the body does not parse"))
    }
}

impl std::fmt::Display for ApiRequest {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{} {}",
            self.info.verb,
            percent_encoding::percent_decode_str(&self.path).decode_utf8_lossy()
        )
    }
}
