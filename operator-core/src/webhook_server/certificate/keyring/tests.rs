use proptest::prelude::*;
use rustls::{
    RootCertStore,
    client::{WebPkiServerVerifier, danger::ServerCertVerifier},
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject},
};

use super::*;
use crate::testing::seeded;

const START: i64 = 1_800_000_000;
const LIFETIME: Duration = Duration::from_secs(1000);

fn step(
    stored: Option<&Keyring>,
    held: Option<&Keyring>,
    has_settled: bool,
    host: &str,
    now: i64,
) -> Option<Keyring> {
    crate::client::connect::ensure_provider();
    Keyring::step(
        stored,
        held,
        has_settled,
        &CertificateSpec { hosts: &[host.to_owned()].into(), lifetime: LIFETIME, now },
    )
    .unwrap()
}

#[allow(deprecated, reason = "it takes the provider that is installed")]
fn is_trusted(served: &Keyring, bundle: &str, host: &str, now: i64) -> bool {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(bundle.as_bytes()).flatten());
    let leaf = CertificateDer::from_pem_slice(served.serving.certificate.as_bytes()).unwrap();
    let (name, now) = (
        ServerName::try_from(host).unwrap(),
        UnixTime::since_unix_epoch(Duration::from_secs(now.cast_unsigned())),
    );
    WebPkiServerVerifier::builder(roots.into())
        .build()
        .unwrap()
        .verify_server_cert(&leaf, &[], &name, &[], now)
        .is_ok()
}

#[test]
fn a_further_host_needs_no_new_bundle_and_takes_none_away() {
    let first = step(None, None, false, "a.shop.svc", START).unwrap();
    let second = step(Some(&first), None, false, "::1", START).unwrap();
    assert!(!is_trusted(&first, &first.bundle(), "::1", START));
    for host in ["a.shop.svc", "::1"] {
        assert!(
            is_trusted(&second, &first.bundle(), host, START)
                && step(Some(&second), None, true, host, START).is_none()
        );
    }
}

#[test]
fn one_that_has_expired_is_replaced_at_once() {
    let (old, later) = (step(None, None, false, "a", START).unwrap(), START + 5000);
    let new = step(Some(&old), None, false, "a", later).unwrap();
    assert!(!is_trusted(&old, &old.bundle(), "a", later) && is_trusted(&new, &new.bundle(), "a", later));
}

#[test]
fn data_that_does_not_fit_together_is_not_used() {
    let [ours, other] = [(); 2].map(|()| step(None, None, false, "a", START).unwrap().data());
    for swapped in [&["ca.crt"][..], &["ca.key"], &["tls.key"], &["tls.crt", "tls.key"]] {
        let mut data = ours.clone();
        data.extend(swapped.iter().map(|name| ((*name).to_owned(), other[*name].clone())));
        assert!(Keyring::read(&data).is_none(), "{swapped:?}");
    }
}

proptest! {
    #![proptest_config(seeded(12))]

    /// Until a keyring has settled, a replica may serve, and an API server may trust, any keyring since the last
    /// settled one.
    #[test]
    fn whatever_is_served_is_trusted_by_whatever_bundle(events in prop::collection::vec((1..60i64, any::<bool>(), 0..20u8), 60)) {
        let mut now = START;
        let mut about = vec![step(None, None, false, "a", now).unwrap()];
        let first = about[0].clone();
        for (seconds, has_settled, luck) in events {
            now += seconds;
            let current = about.last().unwrap().clone();
            if has_settled {
                about = vec![current.clone()];
            }
            let is_deleted = luck == 0 && has_settled;
            about.extend(step((!is_deleted).then_some(&current), Some(&current), has_settled, "a", now));
            let newest = about.last().unwrap();
            prop_assert!(Keyring::read(&newest.data()).as_ref() == Some(newest));
            for served in &about {
                prop_assert!(about.iter().all(|trusted| is_trusted(served, &trusted.bundle(), "a", now)));
            }
        }
        prop_assert!(!is_trusted(&first, &about.last().unwrap().bundle(), "a", START));
    }
}
