//! The keys, certificates and token of one control plane. Each control plane gets new ones.

use std::path::PathBuf;

use base64::{Engine, prelude::BASE64_STANDARD};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::{
    error::{Context, Result},
    kubeconfig::Access,
    sandbox::{Sandbox, random_hex},
};

pub(super) struct Credentials {
    token: String,
    authority: String,
    /// Each flag of kube-apiserver that takes a credentials file, with the path of the file.
    pub(super) files: Vec<(&'static str, PathBuf)>,
}

impl Credentials {
    pub(super) fn generate(sandbox: &Sandbox) -> Result<Self> {
        let token = random_hex::<32>()?;
        let keys = || -> Result<_, rcgen::Error> {
            let mut authority = CertificateParams::default();
            authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
            authority.distinguished_name.push(DnType::CommonName, "operator-testing authority");
            let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
            let serving_key = KeyPair::generate()?;
            let serving =
                CertificateParams::new(["127.0.0.1".to_owned()])?.signed_by(&serving_key, &authority)?;
            Ok((authority.pem(), serving.pem(), serving_key, KeyPair::generate()?))
        };
        let (authority, serving, serving_key, signing_key) = keys().cannot("make certificates")?;
        let files = vec![
            ("--tls-cert-file", sandbox.write("serving.crt", serving)?),
            ("--tls-private-key-file", sandbox.write("serving.key", serving_key.serialize_pem())?),
            ("--service-account-key-file", sandbox.write("signing.pub", signing_key.public_key_pem())?),
            (
                "--service-account-signing-key-file",
                sandbox.write("signing.key", signing_key.serialize_pem())?,
            ),
            (
                "--token-auth-file",
                sandbox.write("tokens.csv", format!("{token},admin,admin,system:masters\n"))?,
            ),
        ];
        Ok(Self { token, authority, files })
    }

    /// Returns access to `server` with full permissions.
    pub(super) fn access_to(&self, server: &str) -> Access {
        Access::new(server, &BASE64_STANDARD.encode(&self.authority), &self.token)
    }
}
