//! Asks the API server for this client's user name, and for the rights of this client or of a ServiceAccount.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::authorization::v1::ResourceRule;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    client::{ApiClient, Failure},
    install::{Right, Rights},
};

const REVIEW_TIMEOUT: Duration = Duration::from_secs(15);
const CONCURRENT_REVIEWS: usize = 4;

/// The namespace and the name of a ServiceAccount.
pub(crate) type Account<'a> = (&'a str, &'a str);

impl ApiClient {
    pub(crate) async fn own_name(&self) -> Result<String, Failure> {
        let status = self.review("authentication.k8s.io", "SelfSubjectReview", None).await?;
        Ok(status["userInfo"]["username"].as_str().unwrap_or_default().to_owned())
    }

    /// Returns the rights that `account` lacks, or that this client lacks if `account` is `None`.
    pub(crate) async fn lacking(
        &self,
        rights: &Rights,
        account: Option<Account<'_>>,
    ) -> Result<Rights, Failure> {
        let reviews = Vec::from_iter(rights.each().iter().map(|right| self.if_lacking(right, account)));
        let answers: Vec<_> =
            futures::stream::iter(reviews).buffered(CONCURRENT_REVIEWS).try_collect().await?;
        Ok(answers.into_iter().flatten().collect())
    }

    /// Like [`lacking`](Self::lacking) for this client, but with fewer requests. It trusts the rules that a
    /// SelfSubjectRulesReview lists, and so misses a denial by an authorizer that overrules RBAC.
    pub(crate) async fn lacking_by_rules(&self, rights: &Rights) -> Result<Rights, Failure> {
        let mut unconfirmed = Vec::new();
        for alike in rights.each().chunk_by(|one, next| one.namespace == next.namespace) {
            // No namespace can be called `-`, so the reply lists only the cluster-wide rules.
            let namespace = alike.first().and_then(|right| right.namespace.as_deref()).unwrap_or("-");
            let spec = json!({"namespace": namespace});
            let status = self.review("authorization.k8s.io", "SelfSubjectRulesReview", Some(spec)).await?;
            let rules = Vec::<ResourceRule>::deserialize(&status["resourceRules"]).unwrap_or_default();
            unconfirmed
                .extend(alike.iter().filter(|right| !rules.iter().any(|rule| grants(rule, right))).cloned());
        }
        self.lacking(&unconfirmed.into_iter().collect(), None).await
    }

    async fn if_lacking(
        &self,
        right: &Right,
        account: Option<Account<'_>>,
    ) -> Result<Option<Right>, Failure> {
        let (resource, subresource) = right.resource.split_once('/').unwrap_or((&right.resource, ""));
        let mut spec = json!({"resourceAttributes": {
            "namespace": right.namespace.as_deref(), "group": right.group, "resource": resource,
            "subresource": subresource, "name": right.name, "verb": right.verb.to_string(),
        }});
        if let Some((namespace, name)) = account {
            spec["user"] = json!(format!("system:serviceaccount:{namespace}:{name}"));
            spec["groups"] = json!([
                "system:authenticated",
                "system:serviceaccounts",
                format!("system:serviceaccounts:{namespace}")
            ]);
        }
        let kind = if account.is_some() { "SubjectAccessReview" } else { "SelfSubjectAccessReview" };
        let status = self.review("authorization.k8s.io", kind, Some(spec)).await?;
        Ok((status["allowed"] != true).then(|| right.clone()))
    }

    /// Creates a review object and returns its `status`. The API server does not store reviews.
    pub(super) async fn review(
        &self,
        group: &str,
        kind: &str,
        spec: Option<Value>,
    ) -> Result<Value, Failure> {
        let mut review = json!({"apiVersion": format!("{group}/v1"), "kind": kind});
        if let Some(spec) = spec {
            review["spec"] = spec;
        }
        let request = http::Request::post(format!("/apis/{group}/v1/{}s", kind.to_lowercase()))
            .header(http::header::CONTENT_TYPE, "application/json")
            .body(review.to_string().into_bytes().into());
        self.throttle().await;
        let reply = self.exchange(request, REVIEW_TIMEOUT).await?;
        let reply: Value = serde_json::from_str(&reply).map_err(Failure::undecodable_reply)?;
        Ok(reply["status"].clone())
    }
}

fn grants(rule: &ResourceRule, right: &Right) -> bool {
    let has = |list: Option<&Vec<String>>, wanted: &str| {
        list.into_iter().flatten().any(|word| word == "*" || word == wanted)
    };
    let names = rule.resource_names.as_deref().unwrap_or_default();
    has(Some(&rule.verbs), &right.verb.to_string())
        && has(rule.api_groups.as_ref(), &right.group)
        && has(rule.resources.as_ref(), &right.resource)
        && (names.is_empty() || right.name.as_ref().is_some_and(|name| names.contains(name)))
}
