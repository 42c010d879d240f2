//! `--metrics-secure`: the metrics are served with a [`certificate`], and only to callers that the API server allows.
//! Its [`verdicts`] are remembered briefly.
//!
//! No log line and no reply quotes a caller's token.

mod certificate;
mod verdicts;

use std::sync::Arc;

use http::{StatusCode, header};
use k8s_openapi::api::{authentication::v1::TokenReview, authorization::v1::SubjectAccessReview};
use parking_lot::Mutex;
use serde_json::json;

pub(super) use self::certificate::MetricsCertificate;
use self::verdicts::{CallerVerdict, CallerVerdicts, Recollection, TokenHash};
use super::server::{Page, PageHandler, PageRequest};
use crate::{
    client::ApiClient,
    types::{ClusterError, KindInfo},
};

const PATH: &str = "/metrics";

struct Reviewer {
    api: ApiClient,
    verdicts: Mutex<CallerVerdicts>,
    /// Why the last review failed, so that the same failure is logged only once.
    last_failure: Mutex<Option<String>>,
}

/// Lets a request reach `pages` only if its bearer token belongs to someone who may `get` the URL `/metrics`.
pub(super) fn guarded(pages: PageHandler, api: ApiClient) -> PageHandler {
    let verdicts = CallerVerdicts::new(api.env.now()).into();
    let reviewer = Arc::new(Reviewer { api, verdicts, last_failure: Mutex::default() });
    Arc::new(move |request| {
        let (reviewer, pages) = (reviewer.clone(), pages.clone());
        Box::pin(async move {
            match reviewer.admit(&request).await {
                Ok(()) => pages(request).await,
                Err(refusal) => refusal,
            }
        })
    })
}

impl Reviewer {
    async fn admit(&self, request: &PageRequest) -> Result<(), Page> {
        if request.head.uri.path() != PATH {
            return Err(Page::not_found(PATH));
        }
        let credentials =
            request.head.headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
        let token = credentials
            .and_then(|text| text.split_once(' '))
            .filter(|(scheme, token)| scheme.eq_ignore_ascii_case("bearer") && !token.trim().is_empty());
        let Some((_, token)) = token else {
            return Err(Page::plain(
                StatusCode::UNAUTHORIZED,
                "send a Kubernetes token as `Authorization: Bearer`\n",
            ));
        };
        match self.verdict_on(token.trim()).await? {
            CallerVerdict::Allowed => Ok(()),
            CallerVerdict::Unauthenticated => {
                Err(Page::plain(StatusCode::UNAUTHORIZED, "the API server does not accept this token\n"))
            }
            CallerVerdict::Forbidden(user) => Err(Page::plain(
                StatusCode::FORBIDDEN,
                format!(
                    "{user} may not get {PATH}. Bind it to the operator's ClusterRole that ends in -metrics-reader\n"
                ),
            )),
        }
    }

    async fn verdict_on(&self, token: &str) -> Result<CallerVerdict, Page> {
        let (hash, asked) = (TokenHash::of(token), self.api.env.now());
        let recollection = self.verdicts.lock().recall(asked, &hash);
        match recollection {
            Recollection::Known(verdict) => return Ok(verdict),
            Recollection::TooManyReviews => {
                return Err(Page::plain(
                    StatusCode::TOO_MANY_REQUESTS,
                    "too many unknown tokens. Try again\n",
                ));
            }
            Recollection::NeedsReview => {}
        }
        let reviewed = self.review(token).await;
        let failure = reviewed.as_ref().err().map(ToString::to_string);
        if std::mem::replace(&mut *self.last_failure.lock(), failure.clone()) != failure {
            failure.inspect(|failure| tracing::error!("{failure}. So nobody can read the metrics"));
        }
        let verdict = reviewed.map_err(|_| {
            Page::plain(
                StatusCode::SERVICE_UNAVAILABLE,
                "the token cannot be reviewed. The operator's log says why\n",
            )
        })?;
        self.verdicts.lock().remember(asked, hash, verdict.clone());
        Ok(verdict)
    }

    async fn review(&self, token: &str) -> Result<CallerVerdict, ClusterError> {
        let status =
            self.api.review("authentication.k8s.io", "TokenReview", Some(json!({"token": token}))).await;
        let status =
            status.map_err(|failure| failure.to_error("review a token", &KindInfo::of::<TokenReview>()))?;
        let user = &status["user"];
        let Some(name) = user["username"].as_str().filter(|_| status["authenticated"] == true) else {
            return Ok(CallerVerdict::Unauthenticated);
        };
        let spec = json!({
            "user": name, "uid": user["uid"], "groups": user["groups"], "extra": user["extra"],
            "nonResourceAttributes": {"path": PATH, "verb": "get"},
        });
        let status = self.api.review("authorization.k8s.io", "SubjectAccessReview", Some(spec)).await;
        let status = status.map_err(|failure| {
            failure.to_error("review a caller's rights", &KindInfo::of::<SubjectAccessReview>())
        })?;
        Ok(if status["allowed"] == true {
            CallerVerdict::Allowed
        } else {
            CallerVerdict::Forbidden(name.into())
        })
    }
}
