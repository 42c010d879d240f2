//! A recorded request in Kubernetes' terms (verb, resource and name), and the filter that selects such requests.

use std::{collections::BTreeSet, fmt, time::Instant};

use http::{
    header::{ACCEPT, USER_AGENT},
    request::Parts,
};
use operator_core::{
    Kind, Verb,
    inspection::{MEMBER_OF, OUTSIDE_PATH, RequestInfo},
};
use percent_encoding::percent_decode_str;
use serde_json::Value;

use crate::{naming::text_at, replica::Replica};

/// The resource under which the calls of `cx.outside` are recorded.
const OUTSIDE: &str = "outside";

/// The name of an outside call as one word, which can stand in the name of a sweep's case.
fn call_name(name: &str) -> String {
    name.replace(|letter: char| letter.is_whitespace() || letter == '/', "-")
}

/// One request that the operator sent. It prints as in `patch claims/status default/laptop`.
#[derive(Clone)]
pub struct Request {
    pub(crate) verb: Verb,
    pub(crate) resource: String,
    pub(crate) namespace: Option<String>,
    pub(crate) name: Option<String>,
    user_agent: String,
    accept: String,
    pub(crate) body: String,
    pub(crate) received: Instant,
    /// The status code of the API server's reply, and when the reply arrived. It is `None` until then.
    pub(crate) answer: Option<(u16, Instant)>,
    pub(crate) api_version: String,
    /// The number of the replica, or 0 for another client.
    pub(crate) sender: usize,
    pub(crate) is_for_lock: bool,
    /// Whether it is about the Leases that the replicas of a sharded operator renew. These count as part of the lock.
    pub(crate) is_for_a_member: bool,
    stores_nothing: bool,
    query: Vec<(String, String)>,
}

impl Request {
    /// The request's Kubernetes verb.
    pub fn verb(&self) -> Verb {
        self.verb
    }

    /// The resource, such as `configmaps` or `claims/status`. It is empty for a path such as `/version`.
    pub fn resource(&self) -> &str {
        &self.resource
    }

    /// The namespace in the request's path.
    pub fn namespace(&self) -> Option<&str> {
        self.namespace.as_deref()
    }

    /// The object's name. It comes from the request's path, or for a create from the request's body.
    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    /// The request's body.
    pub fn body(&self) -> &str {
        &self.body
    }

    /// When the proxy received the request from the operator.
    pub fn sent_at(&self) -> Instant {
        self.received
    }

    /// The API server's status code, once it has answered.
    pub fn status_code(&self) -> Option<u16> {
        self.answer.map(|(code, _)| code)
    }

    // These three are for the framework's own tests.
    #[doc(hidden)]
    pub fn answered_at(&self) -> Option<Instant> {
        self.answer.map(|(_, time)| time)
    }

    #[doc(hidden)]
    pub fn user_agent(&self) -> &str {
        &self.user_agent
    }

    #[doc(hidden)]
    pub fn accept(&self) -> &str {
        &self.accept
    }

    /// The value of a query parameter.
    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.query.iter().find(|(found, _)| found == name).map(|(_, value)| value.as_str())
    }

    /// `lock` is the namespace and the name of the sender's lock.
    pub(crate) fn new(head: &Parts, body: &[u8], sender: usize, lock: Option<&(String, String)>) -> Self {
        let RequestInfo { verb, api_version, plural, subresource, namespace, name, stores_nothing } =
            RequestInfo::of(&head.method, &head.uri);
        let outside = head
            .uri
            .path()
            .strip_prefix(OUTSIDE_PATH)
            .map(|name| percent_decode_str(name).decode_utf8_lossy());
        let (verb, plural, name) = match outside {
            Some(call) => (Verb::Create, OUTSIDE.into(), Some(call_name(&call))),
            None => (verb, plural, name),
        };
        let name = name.or_else(|| {
            let object: Value = serde_json::from_slice(body).ok()?;
            Some(text_at(&object, "/metadata/name").to_owned()).filter(|name| !name.is_empty())
        });
        let query: Vec<_> =
            form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes()).into_owned().collect();
        let is_for_lock = lock.is_some_and(|(own, lock)| {
            let is_selected = query.contains(&("fieldSelector".into(), format!("metadata.name={lock}")));
            let is_named = name.as_ref() == Some(lock);
            // A hook may write a ConfigMap that has the same name as the lock, so use the field manager to tell the two
            // apart.
            let is_by_election = query.contains(&("fieldManager".into(), "leader-election".into()));
            namespace.as_ref() == Some(own)
                && if plural == "leases" { is_named || is_selected } else { is_by_election }
        });
        let is_for_a_member = lock.is_some_and(|(own, lock)| {
            let suffix = name.as_ref().and_then(|name| name.strip_prefix(lock)?.strip_prefix('-'));
            let is_named =
                suffix.is_some_and(|suffix| suffix.len() == 16 && u64::from_str_radix(suffix, 16).is_ok());
            let is_selected = query.contains(&("labelSelector".into(), format!("{MEMBER_OF}={lock}")));
            namespace.as_ref() == Some(own) && plural == "leases" && (is_named || is_selected)
        });
        let header = |name| {
            head.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default().to_owned()
        };
        Self {
            verb,
            resource: subresource.map_or(plural.clone(), |subresource| format!("{plural}/{subresource}")),
            namespace,
            name,
            user_agent: header(USER_AGENT),
            accept: header(ACCEPT),
            body: String::from_utf8_lossy(body).into_owned(),
            received: tokio::time::Instant::now().into_std(),
            answer: None,
            api_version,
            sender,
            is_for_lock: is_for_lock || is_for_a_member,
            is_for_a_member,
            stores_nothing,
            query,
        }
    }

    pub(crate) fn is_outside_call(&self) -> bool {
        self.resource == OUTSIDE && self.api_version.is_empty()
    }

    pub(crate) fn plural(&self) -> &str {
        self.resource.split('/').next().unwrap_or_default()
    }

    /// Whether the request is a write, other than a write of the lock, of the webhooks' certificate or of an Event.
    pub(crate) fn is_work(&self) -> bool {
        let is_for_certificate =
            self.parameter("fieldManager").is_some_and(|manager| manager.ends_with("/webhook-certificate"));
        !self.stores_nothing && !is_for_certificate && !self.is_for_lock && self.resource != "events"
    }

    pub(crate) fn is_success(&self) -> bool {
        matches!(self.answer, Some((200..300, _)))
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_outside_call() {
            return write!(f, "call outside: {}", self.name.as_deref().unwrap_or_default());
        }
        let namespace = self.namespace.as_ref().map(|namespace| format!("{namespace}/")).unwrap_or_default();
        write!(f, "{} {} {namespace}{}", self.verb, self.resource, self.name.as_deref().unwrap_or("*"))
    }
}

/// Leaves out the body, which could contain a Secret.
impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} ({:?})", self.status_code())
    }
}

/// A filter that selects requests, either to count them or to inject a fault into them.
///
/// ```
/// use k8s_openapi::api::core::v1::ConfigMap;
/// use operator_testing::{Requests, Verb};
///
/// let publications = Requests::writes().of::<ConfigMap>().named("directory");
/// let renewals = Requests::verb(Verb::Update).to("leases");
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Requests {
    verbs: Verbs,
    group: Option<String>,
    resource: Option<String>,
    /// If this is true, the resource `claims` does not match its subresources, such as `claims/status`.
    is_exact: bool,
    namespace: Option<String>,
    name: Option<String>,
    sender: Option<usize>,
    spares_lock: bool,
    sent_before: Option<Instant>,
    /// Query parameters, each with `true` if a request must have the parameter, and `false` if it must not.
    parameters: Vec<(String, bool)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Verbs {
    #[default]
    All,
    One(Verb),
    Writes,
}

impl Requests {
    /// Every request to the API server.
    pub fn all() -> Self {
        Self::default()
    }

    /// Selects the requests with this verb. A server-side apply is a `Patch`. The reviews with which the operator
    /// checks its own RBAC rights are left out, unless you name their resource.
    pub fn verb(verb: Verb) -> Self {
        Self { verbs: Verbs::One(verb), ..Self::default() }
    }

    /// Selects the operator's creates, updates, patches and deletes.
    ///
    /// Writes of the lock and of Events happen on their own schedule, so they are left out unless you name their kind
    /// with `of` or `to`. Dry runs and reviews store nothing, and do not count as writes. Writes of the webhooks'
    /// certificate are always left out.
    pub fn writes() -> Self {
        Self { verbs: Verbs::Writes, ..Self::default() }
    }

    /// Selects the watches that fill the operator's caches. The watch on the lock is left out.
    pub fn watches() -> Self {
        Self { spares_lock: true, ..Self::verb(Verb::Watch) }
    }

    /// Selects the calls that hooks make through `cx.outside`. No other selection includes them. To select one call,
    /// pass its name to [`named`](Self::named).
    ///
    /// A fault on the request strikes before the call is made, and a fault on the reply strikes after it.
    pub fn outside() -> Self {
        Self::all().to(OUTSIDE)
    }

    /// Narrows the selection to requests for the kind `K`, including its subresources such as `status`.
    pub fn of<K: Kind>(self) -> Self {
        Self { group: Some(K::group(&()).into()), ..self.to(K::plural(&())) }
    }

    /// Narrows the selection to requests for `resource`, in any API group. `claims` includes `claims/status`.
    pub fn to(self, resource: impl Into<String>) -> Self {
        Self { resource: Some(resource.into()), ..self }
    }

    /// Narrows the selection to requests for the object with this name, which can be given as `namespace/name`.
    pub fn named(self, name: &str) -> Self {
        if self.resource.as_deref() == Some(OUTSIDE) {
            return Self { name: Some(call_name(name)), ..self };
        }
        let (namespace, name) =
            name.split_once('/').map_or((None, name), |(namespace, name)| (Some(namespace), name));
        Self { namespace: namespace.map(str::to_owned), name: Some(name.into()), ..self }
    }

    /// Narrows the selection to requests that `replica` sends.
    pub fn by(self, replica: &Replica) -> Self {
        Self { sender: Some(replica.number()), ..self }
    }

    /// Narrows the selection to requests that have this query parameter, such as `continue`.
    pub fn with_parameter(mut self, parameter: impl Into<String>) -> Self {
        self.parameters.push((parameter.into(), true));
        self
    }

    /// Narrows the selection to requests that lack this query parameter.
    pub fn without_parameter(mut self, parameter: impl Into<String>) -> Self {
        self.parameters.push((parameter.into(), false));
        self
    }

    /// Selects the requests with exactly this verb and resource, which leaves out subresources and the lock.
    pub(crate) fn exactly(verb: Verb, resource: &str) -> Self {
        Self { is_exact: true, spares_lock: true, ..Self::verb(verb).to(resource) }
    }

    pub(crate) fn sent_so_far(self) -> Self {
        Self { sent_before: Some(Instant::now()), ..self }
    }

    /// Whether this filter could match a request to one of `resources`.
    pub(super) fn can_reach(&self, resources: &BTreeSet<String>) -> bool {
        let covers =
            |aim: &String, resource: &String| resource == aim || resource.split('/').next() == Some(aim);
        self.resource.as_ref().is_none_or(|aim| {
            aim.is_empty() || aim == OUTSIDE || resources.iter().any(|resource| covers(aim, resource))
        })
    }

    pub(super) fn are_all_of(&self, replica: usize) -> bool {
        self.verbs == Verbs::All
            && (&self.resource, &self.name) == (&None, &None)
            && self.parameters.is_empty()
            && self.sender.is_none_or(|sender| sender == replica)
    }

    pub(crate) fn include(&self, request: &Request) -> bool {
        let has_verb = match self.verbs {
            Verbs::All => true,
            Verbs::One(verb) => {
                verb == request.verb
                    && (self.resource.is_some() || !request.resource.starts_with("selfsubject"))
            }
            Verbs::Writes => {
                let is_asked_for = matches!(self.resource.as_deref(), Some("leases" | "events"));
                request.is_work() || (is_asked_for && !request.stores_nothing)
            }
        };
        let is_to = |resource: &String| {
            request.resource == *resource || (!self.is_exact && request.plural() == resource)
        };
        has_verb
            && (self.resource.is_some() || !request.is_outside_call())
            && !(self.spares_lock && request.is_for_lock)
            && self.group.as_ref().is_none_or(|group| group == crate::naming::group_of(&request.api_version))
            && self.resource.as_ref().is_none_or(is_to)
            && (self.namespace.is_none() || self.namespace == request.namespace)
            && (self.name.is_none() || self.name == request.name)
            && self.sender.is_none_or(|sender| sender == request.sender)
            && self.sent_before.is_none_or(|limit| request.received < limit)
            && self.parameters.iter().all(|(name, is_wanted)| request.parameter(name).is_some() == *is_wanted)
    }
}

impl fmt::Display for Requests {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.verbs {
            Verbs::All => f.write_str("each request")?,
            Verbs::One(verb) => write!(f, "each {verb}")?,
            Verbs::Writes => f.write_str("each write")?,
        }
        self.resource.iter().try_for_each(|resource| write!(f, " to {resource}"))?;
        self.name.iter().try_for_each(|name| write!(f, " named {name}"))?;
        for (parameter, is_wanted) in &self.parameters {
            write!(f, " {} `{parameter}`", if *is_wanted { "with" } else { "without" })?;
        }
        self.sender.iter().try_for_each(|sender| write!(f, " by replica {sender}"))
    }
}
