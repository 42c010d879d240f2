//! What an HTTP request asks of the API server, in the terms of RBAC.

use http::{Method, Uri};
use percent_encoding::percent_decode_str;

use super::{kind::group_of, verb::Verb};

/// The verb and the target of a request. For a path that names no resource, such as `/version`, `api_version` and
/// `plural` are empty.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names are those of Kubernetes")]
pub struct RequestInfo {
    pub verb: Verb,
    pub api_version: String,
    pub plural: String,
    pub subresource: Option<String>,
    pub namespace: Option<String>,
    pub name: Option<String>,
    /// Whether the request is a read, a dry run, or a create that stores no object, such as an access review.
    pub stores_nothing: bool,
}

impl RequestInfo {
    /// Reads the request's method, path and query.
    pub fn of(method: &Method, uri: &Uri) -> Self {
        let path = percent_decode_str(uri.path()).decode_utf8_lossy();
        let segments: Vec<_> = path.split('/').skip(1).collect();
        let (api_version, rest) = match segments.as_slice() {
            _ if segments.contains(&"..") => (String::new(), &[][..]),
            ["api", version, rest @ ..] if !rest.is_empty() => ((*version).to_owned(), rest),
            ["apis", group, version, rest @ ..] if !rest.is_empty() => (format!("{group}/{version}"), rest),
            _ => (String::new(), &[][..]),
        };
        let (namespace, rest) = match rest {
            ["namespaces", _] | ["namespaces", _, "status" | "finalize"] => (None, rest),
            ["namespaces", namespace, rest @ ..] => (Some((*namespace).to_owned()), rest),
            _ => (None, rest),
        };
        let [plural, name, subresource] = [0, 1, 2].map(|at| rest.get(at).map(|&part| part.to_owned()));
        let query = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
        let verb = match (method, &name) {
            (&Method::POST, _) => Verb::Create,
            (&Method::PUT, _) => Verb::Update,
            (&Method::PATCH, _) => Verb::Patch,
            (&Method::DELETE, Some(_)) => Verb::Delete,
            (&Method::DELETE, None) => Verb::DeleteCollection,
            _ if query.into_iter().any(|(name, value)| name == "watch" && value != "false") => Verb::Watch,
            (_, None) if plural.is_some() => Verb::List,
            _ => Verb::Get,
        };
        let is_question = ["authentication.k8s.io/", "authorization.k8s.io/"]
            .iter()
            .any(|group| api_version.starts_with(group))
            || (api_version == "v1" && subresource.as_deref() == Some("token"));
        let stores_nothing =
            verb.is_read() || is_question || query.into_iter().any(|(name, _)| name == "dryRun");
        let plural = plural.unwrap_or_default();
        Self { verb, api_version, plural, subresource, namespace, name, stores_nothing }
    }

    /// The API group, which is empty for the core group.
    pub fn group(&self) -> &str {
        group_of(&self.api_version)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_read_as_the_api_server_reads_it() {
        let cases = [
            ("GET /version", "get  "),
            ("GET /apis/apps/v1", "get  "),
            ("GET /api/v1/namespaces", "list v1 namespaces"),
            ("GET /api/v1/namespaces/a", "get v1 namespaces name=a"),
            ("PUT /api/v1/namespaces/a/finalize", "update v1 namespaces name=a sub=finalize"),
            ("GET /api/v1/namespaces/a/pods?watch=true", "watch v1 pods in=a"),
            ("DELETE /apis/apps/v1/namespaces/a/deployments", "deletecollection apps/v1 deployments in=a"),
            ("PATCH /apis/x.io/v1/pools/a%3Ab/status", "patch x.io/v1 pools name=a:b sub=status"),
            ("GET /api/v1/namespaces/a/pods/%2E%2E/secrets", "get  "),
        ];
        for (request, expected) in cases {
            let (method, uri) = request.split_once(' ').unwrap();
            let RequestInfo { verb, api_version, plural, subresource, namespace, name, .. } =
                RequestInfo::of(&method.parse().unwrap(), &uri.parse().unwrap());
            let parts = [("in", namespace), ("name", name), ("sub", subresource)];
            let parts = parts.into_iter().filter_map(|(label, part)| Some(format!(" {label}={}", part?)));
            assert_eq!(format!("{verb} {api_version} {plural}{}", String::from_iter(parts)), expected);
        }
    }
}
