//! The operator's own certificate authority and serving certificate, and the steps that rotate them. This module reads
//! no clock.
//!
//! A rotation has three steps, and each is given time to propagate. The new authority is added to the CA bundle, then
//! it signs the serving certificate, and then the old authority is removed from the bundle. So every certificate that
//! any replica serves is trusted at every moment.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PublicKeyData,
};
use x509_parser::extensions::GeneralName;

use super::Pair;

/// A certificate is valid from this many seconds before it was made, for an API server whose clock is behind.
const BACKDATING: i64 = 3600;
const END_OF_CERTIFICATE: &str = "-----END CERTIFICATE-----\n";

#[derive(Clone, PartialEq, Eq)]
pub(super) struct Keyring {
    authority: Pair,
    /// The serving certificate, which expires together with its authority.
    pub(super) serving: Pair,
    stage: RotationStage,
}

#[derive(Clone, PartialEq, Eq)]
enum RotationStage {
    Steady,
    /// This authority is trusted, and does not sign yet.
    Announcing(Pair),
    /// The certificate of the previous authority, which is still trusted.
    Retiring(String),
}

/// The hosts and the lifetime that a replica wants for the certificate, and the current time.
pub(super) struct CertificateSpec<'a> {
    /// DNS names and IP addresses.
    pub(super) hosts: &'a BTreeSet<String>,
    pub(super) lifetime: Duration,
    /// In seconds since 1970.
    pub(super) now: i64,
}

impl Keyring {
    /// Reads the data of the Secret. Returns `None` if an entry is missing, or the keys and certificates do not match.
    pub(super) fn read(data: &BTreeMap<String, String>) -> Option<Self> {
        let mut bundle = data.get("ca.crt")?.split_inclusive(END_OF_CERTIFICATE).map(str::to_owned);
        let pair = |certificate, key: &str| {
            Some(Pair { certificate, key: data.get(key)?.clone() }).filter(|pair| pair.for_serving().is_ok())
        };
        let (authority, serving) =
            (pair(bundle.next()?, "ca.key")?, pair(data.get("tls.crt")?.clone(), "tls.key")?);
        let stage = match bundle.next() {
            None => RotationStage::Steady,
            Some(next) if data.contains_key("next.key") => RotationStage::Announcing(pair(next, "next.key")?),
            Some(last) => RotationStage::Retiring(last),
        };
        let is_signed = authority.read(|signer| {
            serving.read(|signed| signed.verify_signature(Some(signer.public_key())).is_ok())
        })??;
        is_signed.then_some(Self { authority, serving, stage })
    }

    pub(super) fn data(&self) -> BTreeMap<String, String> {
        let Self { authority, serving, stage } = self.clone();
        let next =
            if let RotationStage::Announcing(next) = stage { Some(("next.key", next.key)) } else { None };
        let data = [
            ("ca.crt", self.bundle()),
            ("ca.key", authority.key),
            ("tls.crt", serving.certificate),
            ("tls.key", serving.key),
        ];
        data.into_iter().chain(next).map(|(name, text)| (name.to_owned(), text)).collect()
    }

    /// Returns the CA bundle, in which the signing authority comes first.
    pub(super) fn bundle(&self) -> String {
        let other = match &self.stage {
            RotationStage::Steady => "",
            RotationStage::Announcing(Pair { certificate, .. }) | RotationStage::Retiring(certificate) => {
                certificate
            }
        };
        format!("{}{other}", self.authority.certificate)
    }

    pub(super) fn hosts(&self) -> BTreeSet<String> {
        let host = |name: &GeneralName| match *name {
            GeneralName::DNSName(name) => Some(name.to_owned()),
            GeneralName::IPAddress(bytes) => {
                let address = <[u8; 4]>::try_from(bytes)
                    .map(IpAddr::from)
                    .or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from));
                Some(address.ok()?.to_string())
            }
            _ => None,
        };
        let hosts = self.serving.read(|certificate| {
            let names = &certificate.subject_alternative_name().ok()??.value.general_names;
            Some(names.iter().filter_map(host).collect())
        });
        hosts.flatten().unwrap_or_default()
    }

    /// Returns when the next rotation is due, in seconds since 1970, or `None` during a rotation.
    pub(super) fn renewal(&self, lifetime: Duration) -> Option<i64> {
        let (from, until) = self.authority.validity();
        let made = from + BACKDATING;
        (self.stage == RotationStage::Steady)
            .then(|| made + (until - made).min(lifetime.as_secs().cast_signed()) / 2)
    }

    /// Returns the keyring that the Secret should hold next, or `None` if `stored` should stay. `held` is the keyring
    /// that this replica has been serving.
    ///
    /// `has_settled` says that every API server and every replica has had time to learn of `stored`.
    pub(super) fn step(
        stored: Option<&Self>,
        held: Option<&Self>,
        has_settled: bool,
        spec: &CertificateSpec,
    ) -> Result<Option<Self>, rcgen::Error> {
        let Some(current) = stored.or(held).filter(|current| spec.now < current.authority.validity().1)
        else {
            let authority = new_authority(spec)?;
            return Ok(Some(Self {
                serving: issue(&authority, spec.hosts)?,
                authority,
                stage: RotationStage::Steady,
            }));
        };
        // Replicas can want different hosts, so hosts are only ever added.
        let (hosts, mut next) = (&current.hosts() | spec.hosts, current.clone());
        match &current.stage {
            // Rotate, because the Secret may have been deleted or damaged on purpose, to revoke its keys.
            _ if stored.is_none() => next.stage = RotationStage::Announcing(new_authority(spec)?),
            _ if hosts != current.hosts() => next.serving = issue(&current.authority, &hosts)?,
            RotationStage::Announcing(authority) if has_settled => {
                let stage = RotationStage::Retiring(current.authority.certificate.clone());
                next = Self { serving: issue(authority, &hosts)?, authority: authority.clone(), stage };
            }
            RotationStage::Retiring(_) if has_settled => next.stage = RotationStage::Steady,
            RotationStage::Steady if current.renewal(spec.lifetime) <= Some(spec.now) => {
                next.stage = RotationStage::Announcing(new_authority(spec)?)
            }
            _ => return Ok(None),
        }
        Ok(Some(next))
    }
}

fn new_authority(&CertificateSpec { lifetime, now, .. }: &CertificateSpec) -> Result<Pair, rcgen::Error> {
    let key = KeyPair::generate()?;
    // The two authorities of a bundle must differ in name.
    let tag = String::from_iter(key.der_bytes().iter().rev().take(4).map(|byte| format!("{byte:02x}")));
    let mut parameters = parameters(
        &format!("webhook authority {tag}"),
        Vec::new(),
        (now - BACKDATING, now + lifetime.as_secs().cast_signed()),
    )?;
    (parameters.is_ca, parameters.key_usages) =
        (IsCa::Ca(BasicConstraints::Constrained(0)), vec![KeyUsagePurpose::KeyCertSign]);
    Ok(Pair { certificate: as_pem(&parameters.self_signed(&key)?), key: key.serialize_pem() })
}

fn issue(authority: &Pair, hosts: &BTreeSet<String>) -> Result<Pair, rcgen::Error> {
    let (key, issuer) = (
        KeyPair::generate()?,
        Issuer::from_ca_cert_pem(&authority.certificate, KeyPair::from_pem(&authority.key)?)?,
    );
    let mut parameters = parameters("webhooks", hosts.iter().cloned().collect(), authority.validity())?;
    parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    (parameters.extended_key_usages, parameters.use_authority_key_identifier_extension) =
        (vec![ExtendedKeyUsagePurpose::ServerAuth], true);
    Ok(Pair { certificate: as_pem(&parameters.signed_by(&key, &issuer)?), key: key.serialize_pem() })
}

fn parameters(
    name: &str,
    hosts: Vec<String>,
    (from, until): (i64, i64),
) -> Result<CertificateParams, rcgen::Error> {
    let mut parameters = CertificateParams::new(hosts)?;
    parameters.distinguished_name.push(DnType::CommonName, name);
    [parameters.not_before, parameters.not_after] = [from, until]
        .map(|time| rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(time.max(0).cast_unsigned()));
    Ok(parameters)
}

/// Encodes the certificate as PEM, with `\n` line endings on every system.
fn as_pem(certificate: &rcgen::Certificate) -> String {
    certificate.pem().replace('\r', "")
}

#[cfg(test)]
mod tests;
