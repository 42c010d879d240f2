//! The settings of an [`Operator`] for its webhooks, and the versions of a kind that it converts between.

use std::{fmt::Display, net::SocketAddr, path::PathBuf, time::Duration};

use kube::CustomResourceExt;
use serde::Serialize;
use serde_json::{Value, json};

use super::Operator;
use crate::{
    install::{
        WebhookEndpoint,
        schema::{default_observed_generation, fit_for_kubectl},
    },
    types::Kind,
    webhook::Conversion,
    webhook_server::{checked_lifetime, checked_url},
};

impl Operator {
    /// Adds the CRD of `Stored`, as [`crd`](Self::crd) does, and serves `Served` as one more version of it.
    ///
    /// A webhook converts between the two types with their `From` or `TryFrom` implementations. The webhook preserves
    /// the metadata, so those need not copy it. Call this once for each additional version. A conversion between two
    /// additional versions goes through `Stored`. This method needs the feature `webhooks`.
    pub fn crd_version<Served, Stored>(self) -> Self
    where
        Served: Kind + CustomResourceExt + Serialize + TryFrom<Stored, Error: Display>,
        Stored: Kind + CustomResourceExt + Serialize + TryFrom<Served, Error: Display>,
    {
        let mut operator = self.crd::<Stored>();
        let conversion = Conversion::between::<Served, Stored>();
        let added =
            conversion.and_then(|conversion| operator.declarations.webhooks.add_conversion(conversion));
        let lacks_feature = (!cfg!(feature = "webhooks")).then(|| {
            "`crd_version` is behind a feature. Run `cargo add operator-core --features webhooks`".to_owned()
        });
        operator.declarations.problems.extend(added.err().or(lacks_feature));
        operator
    }

    /// Where to serve the webhooks. The default is port 9443 of every address.
    pub fn webhook_bind_address(mut self, address: impl Into<SocketAddr>) -> Self {
        self.webhooks.address = address.into().into();
        self
    }

    /// How the API server reaches an operator that runs outside the cluster, such as `https://192.0.2.1:9443`.
    pub fn webhook_url(mut self, url: impl AsRef<str>) -> Self {
        match checked_url(url.as_ref()) {
            Ok(url) => self.webhooks.url = Some(url),
            Err(rule) => self
                .declarations
                .problems
                .push(format!("{:?} cannot be the webhooks' URL. {rule}", url.as_ref())),
        }
        self
    }

    /// Serves `tls.crt` and `tls.key` from this folder, and reloads them when they change. By default the operator
    /// issues its own certificate.
    pub fn webhook_cert_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.webhooks.cert_dir = Some(folder.into());
        self
    }

    /// How long the operator's own certificates are valid. The default is a year. They are rotated after half that
    /// time.
    pub fn webhook_cert_lifetime(mut self, lifetime: Duration) -> Self {
        match checked_lifetime(lifetime) {
            Ok(lifetime) => self.webhooks.cert_lifetime = lifetime,
            Err(rule) => self
                .declarations
                .problems
                .push(format!("the webhooks' certificates cannot last {lifetime:?}. {rule}")),
        }
        self
    }

    pub(crate) fn endpoint(&self, own_namespace: &str) -> WebhookEndpoint {
        WebhookEndpoint {
            operator: self.name.clone(),
            namespace: own_namespace.into(),
            watched: self.watched.clone(),
            namespace_selector: self.selector(),
            is_sharded: self.is_sharded(),
            lock: self.candidacy.lock.name.clone(),
            url: self.webhooks.url.clone(),
            has_mounted_files: self.webhooks.cert_dir.is_some(),
            converted: self.declarations.webhooks.converted_crds(),
        }
    }

    /// Returns the CRDs as they are installed, with all their versions and their conversion webhook.
    pub(crate) fn installed_crds(&self, own_namespace: &str) -> Vec<Value> {
        let (endpoint, conversions) = (self.endpoint(own_namespace), &self.declarations.webhooks.conversions);
        let crds = self.crds.iter().cloned().map(|mut crd| {
            let its_own = conversions
                .iter()
                .filter(|conversion| crd.metadata.name == Some(conversion.stored.to_string()));
            let versions = Vec::from_iter(its_own.flat_map(|conversion| conversion.versions.clone()));
            let is_converted = !versions.is_empty();
            crd.spec.versions.extend(versions);
            let shows_ready = crd.metadata.name.as_deref().is_some_and(|name| self.shows_ready_on(name));
            let mut crd = json!(crd);
            if shows_ready {
                default_observed_generation(&mut crd);
            }
            if is_converted {
                endpoint.add_conversion(&mut crd);
            }
            fit_for_kubectl(&mut crd);
            crd
        });
        crds.collect()
    }
}
