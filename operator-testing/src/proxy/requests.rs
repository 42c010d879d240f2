//! Requests as Kubernetes sees them, and how to pick some out.

use std::time::Instant;

use http::{
    Method,
    header::{ACCEPT, USER_AGENT},
    request::Parts,
};

/// The verb of a request, as RBAC names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Verb {
    Get,
    List,
    Watch,
    Create,
    Update,
    Patch,
    Delete,
}

/// One request that reached a [`Proxy`](crate::Proxy).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// What it does.
    pub verb: Verb,
    /// Such as `configmaps` or `claims/status`. It is empty for a path like `/version`.
    pub resource: String,
    /// The namespace in its path.
    pub namespace: Option<String>,
    /// The name in its path.
    pub name: Option<String>,
    /// Its query parameters, in order.
    pub query: Vec<(String, String)>,
    /// Its User-Agent.
    pub user_agent: String,
    /// Its Accept header.
    pub accept: String,
    /// Its body.
    pub body: String,
    /// When it reached the proxy.
    pub received: Instant,
    /// The API server's status code and when that came, once it has.
    pub answer: Option<(u16, Instant)>,
}

impl Request {
    /// The value of a query parameter.
    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.query.iter().find(|(found, _)| found == name).map(|(_, value)| value.as_str())
    }

    pub(super) fn new(head: &Parts, body: &[u8]) -> Self {
        let segments: Vec<_> = head.uri.path().split('/').skip(1).collect();
        let (namespace, rest) = match segments.as_slice() {
            ["api", _, rest @ ..] | ["apis", _, _, rest @ ..] => match rest {
                ["namespaces", _, "status" | "finalize"] => (None, rest),
                ["namespaces", namespace, rest @ ..] if !rest.is_empty() => (Some(*namespace), rest),
                _ => (None, rest),
            },
            _ => (None, &[][..]),
        };
        let query: Vec<_> =
            form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes()).into_owned().collect();
        let verb = match head.method {
            Method::POST => Verb::Create,
            Method::PUT => Verb::Update,
            Method::PATCH => Verb::Patch,
            Method::DELETE => Verb::Delete,
            _ if query.iter().any(|(name, value)| name == "watch" && value != "false") => Verb::Watch,
            _ if rest.len() == 1 => Verb::List,
            _ => Verb::Get,
        };
        let header = |name| {
            head.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default().to_owned()
        };
        Self {
            verb,
            resource: rest.first().into_iter().chain(rest.get(2)).copied().collect::<Vec<_>>().join("/"),
            namespace: namespace.map(str::to_owned),
            name: rest.get(1).map(|name| (*name).to_owned()),
            query,
            user_agent: header(USER_AGENT),
            accept: header(ACCEPT),
            body: String::from_utf8_lossy(body).into_owned(),
            received: Instant::now(),
            answer: None,
        }
    }
}

/// Picks out requests, to count them or to aim a fault at them.
///
/// ```
/// use operator_testing::{Requests, Verb};
///
/// let renewals = Requests::verb(Verb::Update).to("leases");
/// let work = Requests::writes().except("leases");
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Requests {
    verbs: Option<Vec<Verb>>,
    to: Option<String>,
    except: Option<String>,
    /// Each with whether it must be there.
    parameters: Vec<(String, bool)>,
}

impl Requests {
    /// Every request.
    pub fn all() -> Self {
        Self::default()
    }

    /// The requests with that verb.
    pub fn verb(verb: Verb) -> Self {
        Self { verbs: Some(vec![verb]), ..Self::default() }
    }

    /// The creates, updates, patches and deletes.
    pub fn writes() -> Self {
        Self { verbs: Some(vec![Verb::Create, Verb::Update, Verb::Patch, Verb::Delete]), ..Self::default() }
    }

    /// Only those to `resource`. `claims` includes `claims/status`.
    pub fn to(self, resource: impl Into<String>) -> Self {
        Self { to: Some(resource.into()), ..self }
    }

    /// Not those to `resource`.
    pub fn except(self, resource: impl Into<String>) -> Self {
        Self { except: Some(resource.into()), ..self }
    }

    /// Only those that have this query parameter, such as `continue`.
    pub fn with(mut self, parameter: impl Into<String>) -> Self {
        self.parameters.push((parameter.into(), true));
        self
    }

    /// Only those that lack this query parameter.
    pub fn without(mut self, parameter: impl Into<String>) -> Self {
        self.parameters.push((parameter.into(), false));
        self
    }

    pub(super) fn include(&self, request: &Request) -> bool {
        let is_to = |resource: &String| {
            request.resource == *resource || request.resource.split('/').next() == Some(resource)
        };
        self.verbs.as_ref().is_none_or(|verbs| verbs.contains(&request.verb))
            && self.to.as_ref().is_none_or(is_to)
            && self.parameters.iter().all(|(name, is_wanted)| request.parameter(name).is_some() == *is_wanted)
            && !self.except.as_ref().is_some_and(is_to)
    }
}
