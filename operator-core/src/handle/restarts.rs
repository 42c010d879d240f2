//! Rolling a workload's Pods when the data of a ConfigMap or a Secret changes.
//!
//! The digest is stored in pod templates, so how it is worked out must never change. That would roll every workload.

use std::{collections::BTreeMap, sync::Arc};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment, StatefulSet},
    core::v1::{ConfigMap, PodTemplateSpec, Secret},
};
use ring::hmac;

use crate::types::{Seal, marks};

/// Data that Pods read only when they start: a ConfigMap or a Secret as a cache or an apply returns it, or an `Option`
/// or a `Vec` of those.
#[diagnostic::on_unimplemented(
    message = "a workload cannot restart on `{Self}`",
    note = "pass a reference to the `Arc<ConfigMap>` or `Arc<Secret>` that `apply`, `create_once` or a cache has returned"
)]
pub trait ConfigSource: Sync {
    /// Adds one digest for each object.
    #[doc(hidden)]
    fn add_digests(&self, digests: &mut Vec<Vec<u8>>, seal: Seal);
}

/// Makes a workload's Pods roll when the data that they read changes.
pub trait RestartingOn: Sized {
    #[doc(hidden)]
    fn pod_template(&mut self, seal: Seal) -> Option<&mut PodTemplateSpec>;

    /// Puts a digest of the data in `sources` into the pod template. Labels, annotations and the order of the sources
    /// make no difference to it.
    ///
    /// A Secret's digest is keyed with the Secret's UID, so someone who can read the workload cannot test a guess of
    /// the data against it. As a result, a Secret that is deleted and made again counts as changed.
    ///
    /// ```
    /// use std::sync::Arc;
    ///
    /// use k8s_openapi::api::{apps::v1::Deployment, core::v1::{ConfigMap, Secret}};
    /// use operator_core::prelude::*;
    ///
    /// fn server(plain: Deployment, config: Arc<ConfigMap>, tls: Option<Arc<Secret>>) -> Deployment {
    ///     plain.restarting_on([&config, &tls])
    /// }
    /// ```
    #[must_use]
    fn restarting_on<const N: usize>(mut self, sources: [&dyn ConfigSource; N]) -> Self {
        let mut digests = Vec::new();
        sources.iter().for_each(|source| source.add_digests(&mut digests, Seal));
        digests.sort();
        if let Some(template) = self.pod_template(Seal) {
            let annotations = template.metadata.get_or_insert_default().annotations.get_or_insert_default();
            // A second call adds to the first.
            let earlier = annotations.remove(marks::CONFIG_DIGEST).unwrap_or_default();
            let digest = digest_of(&earlier, digests.iter().map(Vec::as_slice));
            annotations.insert(marks::CONFIG_DIGEST.into(), BASE64_URL_SAFE_NO_PAD.encode(digest));
        }
        self
    }
}

impl RestartingOn for PodTemplateSpec {
    fn pod_template(&mut self, _: Seal) -> Option<&mut PodTemplateSpec> {
        Some(self)
    }
}

macro_rules! workloads {
    ($($kind:ty),*) => {$(
        impl RestartingOn for $kind {
            fn pod_template(&mut self, _: Seal) -> Option<&mut PodTemplateSpec> {
                Some(&mut self.spec.as_mut()?.template)
            }
        }
    )*};
}

workloads!(Deployment, StatefulSet, DaemonSet);

impl ConfigSource for Arc<ConfigMap> {
    fn add_digests(&self, digests: &mut Vec<Vec<u8>>, _: Seal) {
        let texts = self.data.iter().flatten().map(|(key, text)| (key, text.as_bytes()));
        let binaries = self.binary_data.iter().flatten().map(|(key, bytes)| (key, &*bytes.0));
        digests.push(digest_of_data("", self.metadata.name.as_deref(), texts.chain(binaries).collect()));
    }
}

/// A Secret with no UID is not stored, so no Pod can have read it. It is left out, as its digest would have no key.
impl ConfigSource for Arc<Secret> {
    fn add_digests(&self, digests: &mut Vec<Vec<u8>>, _: Seal) {
        let data = self.data.iter().flatten().map(|(key, bytes)| (key, &*bytes.0)).collect();
        let uid = self.metadata.uid.as_deref().filter(|uid| !uid.is_empty());
        digests.extend(uid.map(|uid| digest_of_data(uid, self.metadata.name.as_deref(), data)));
    }
}

impl<T: ConfigSource> ConfigSource for Option<T> {
    fn add_digests(&self, digests: &mut Vec<Vec<u8>>, _: Seal) {
        self.iter().for_each(|source| source.add_digests(digests, Seal));
    }
}

impl<T: ConfigSource> ConfigSource for Vec<T> {
    fn add_digests(&self, digests: &mut Vec<Vec<u8>>, _: Seal) {
        self.iter().for_each(|source| source.add_digests(digests, Seal));
    }
}

fn digest_of_data(key: &str, name: Option<&str>, data: BTreeMap<&String, &[u8]>) -> Vec<u8> {
    let entries = data.into_iter().flat_map(|(key, value)| [key.as_bytes(), value]);
    digest_of(key, [name.unwrap_or_default().as_bytes()].into_iter().chain(entries))
}

/// HMAC-SHA-256. Each part follows its length, so that no two lists of parts give the same input.
fn digest_of<'a>(key: &str, parts: impl Iterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut digest = hmac::Context::with_key(&hmac::Key::new(hmac::HMAC_SHA256, key.as_bytes()));
    for part in parts {
        digest.update(&(part.len() as u64).to_be_bytes());
        digest.update(part);
    }
    digest.sign().as_ref().to_vec()
}

#[cfg(test)]
mod tests {
    use proptest::{collection::btree_map, prelude::*};
    use serde_json::json;

    use super::*;

    fn digest<const N: usize>(sources: [&dyn ConfigSource; N]) -> String {
        let template = PodTemplateSpec::default().restarting_on(sources);
        template.metadata.unwrap().annotations.unwrap()[marks::CONFIG_DIGEST].clone()
    }

    fn object<K: serde::de::DeserializeOwned>(uid: &str, data: impl serde::Serialize) -> Arc<K> {
        let metadata = json!({"name": "a", "uid": uid, "labels": {"uid": uid}});
        Arc::new(serde_json::from_value(json!({"metadata": metadata, "data": data})).unwrap())
    }

    #[test]
    fn the_digest_that_clusters_remember_stays_the_same() {
        let (config, secret) =
            (object::<ConfigMap>("1", json!({"k": "v"})), object::<Secret>("2", json!({"k": "dg=="})));
        assert_eq!(digest([&config, &secret]), "d8dLw3B0jTFHnN_pXxRCikDpqkK-pYIYt-i82vGuXss");
        assert_eq!(
            digest([&Some(secret), &None::<Arc<Secret>>, &vec![config]]),
            "d8dLw3B0jTFHnN_pXxRCikDpqkK-pYIYt-i82vGuXss"
        );
    }

    #[test]
    fn the_same_data_in_another_secret_has_another_digest() {
        let [one, other, unstored] =
            ["1", "2", ""].map(|uid| digest([&object::<Secret>(uid, json!({"k": "dg=="}))]));
        assert_ne!(one, other);
        assert_eq!(unstored, digest([]));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(500))]

        #[test]
        fn a_config_maps_digest_changes_exactly_with_its_data(
            one in btree_map("a{1,2}", "a{0,2}", 0..3), other in btree_map("a{1,2}", "a{0,2}", 0..3),
        ) {
            let [first, second] = [("1", &one), ("2", &other)].map(|(uid, data)| digest([&object::<ConfigMap>(uid, data)]));
            prop_assert_eq!(first == second, one == other);
        }
    }
}
