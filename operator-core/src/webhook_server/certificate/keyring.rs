//! The operator's own authority and serving certificate, and the steps that replace them. It reads no clock.
//!
//! A new authority is first only announced in the bundle. Once that has settled it signs, and once that has
//! settled the old one leaves the bundle. So each certificate that any replica serves is trusted at every moment.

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
    /// It expires with its authority.
    pub(super) serving: Pair,
    stage: RotationStage,
}

#[derive(Clone, PartialEq, Eq)]
enum RotationStage {
    Steady,
    /// This authority is trusted, and does not sign yet.
    Announcing(Pair),
    /// The certificate of the last authority, which is still trusted.
    Retiring(String),
}

/// What a replica wants of a keyring, at one moment.
pub(super) struct CertificateSpec<'a> {
    /// DNS names and IP addresses.
    pub(super) hosts: &'a BTreeSet<String>,
    pub(super) lifetime: Duration,
    /// In seconds since 1970.
    pub(super) now: i64,
}

impl Keyring {
    /// From the data of the Secret. `None` if anything is missing or does not fit.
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

    /// The authority that signs comes first.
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

    /// When a new authority is to be announced, unless one is on its way already.
    pub(super) fn renewal(&self, lifetime: Duration) -> Option<i64> {
        let (from, until) = self.authority.validity();
        let made = from + BACKDATING;
        (self.stage == RotationStage::Steady)
            .then(|| made + (until - made).min(lifetime.as_secs().cast_signed()) / 2)
    }

    /// What the Secret should hold next, if that is not `stored`. `held` is what this replica has been serving.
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
        // Replicas can differ in their hosts, so none takes another's away.
        let (hosts, mut next) = (&current.hosts() | spec.hosts, current.clone());
        match &current.stage {
            // Whoever deleted or damaged the Secret may have done so to be rid of its keys.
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

/// With the same line ends on every system.
fn as_pem(certificate: &rcgen::Certificate) -> String {
    certificate.pem().replace('\r', "")
}

#[cfg(test)]
mod tests;
