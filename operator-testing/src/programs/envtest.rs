//! Installing the official envtest archive, as Go's `setup-envtest` does.

use std::{collections::BTreeMap, fs, io::Read, os::unix::fs::OpenOptionsExt, path::Path, time::Duration};

use indicatif::{HumanBytes, ProgressBar};
use serde::Deserialize;
use sha2::{Digest, Sha512};
use ureq::tls::{RootCerts, TlsConfig};

use crate::error::{Context, Error, Result};

pub(super) const INDEX: &str =
    "https://raw.githubusercontent.com/kubernetes-sigs/controller-tools/HEAD/envtest-releases.yaml";

const LARGEST_DOWNLOAD: u64 = 1 << 30;

#[derive(Deserialize)]
struct Index {
    /// The archives, keyed by version and then by file name.
    releases: BTreeMap<String, BTreeMap<String, Archive>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Archive {
    hash: String,
    self_link: String,
}

/// Installs `release` into `folder/bin`. For a minor release such as `1.33`, the newest patch release is installed.
pub(super) fn install(index_url: &str, release: &str, folder: &Path, progress: &ProgressBar) -> Result<()> {
    let index: Index =
        serde_saphyr::from_slice(&download(index_url, progress)?).cannot(format_args!("read {index_url}"))?;
    let releases = index.releases.iter().filter_map(|(version, archives)| {
        let patch: u32 = match version.strip_prefix(&format!("v{release}"))? {
            "" => 0,
            rest => rest.strip_prefix('.')?.parse().ok()?,
        };
        Some((patch, archives.get(&format!("envtest-{version}-{}.tar.gz", platform()))?))
    });
    let (_, Archive { hash, self_link }) = releases
        .max_by_key(|(patch, _)| *patch)
        .ok_or_else(|| Error(format!("{index_url} lists no Kubernetes {release} for {}", platform())))?;
    let archive = download(self_link, progress)?;
    if !hex::encode(Sha512::digest(&archive)).eq_ignore_ascii_case(hash) {
        return Err(Error(format!(
            "the checksum of {self_link} is not the one in the index, so it was not unpacked"
        )));
    }
    unpack(&archive, &folder.join("bin")).cannot(format_args!("unpack {self_link}"))
}

/// Returns this machine's platform as Go names it, such as `linux-amd64`.
pub(super) fn platform() -> String {
    let os = std::env::consts::OS.replace("macos", "darwin");
    let arch = std::env::consts::ARCH
        .replace("x86_64", "amd64")
        .replace("aarch64", "arm64")
        .replace("powerpc64", "ppc64le");
    format!("{os}-{arch}")
}

fn download(url: &str, progress: &ProgressBar) -> Result<Vec<u8>> {
    crate::tls::ensure_provider();
    let config = ureq::Agent::config_builder()
        .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
        .timeout_connect(Some(Duration::from_secs(20)))
        .timeout_recv_response(Some(Duration::from_secs(60)))
        .timeout_global(Some(Duration::from_mins(30)));
    let reply = config.build().new_agent().get(url).call().cannot(format_args!("download {url}"))?;
    let mut body = reply.into_body().into_reader().take(LARGEST_DOWNLOAD);
    let mut bytes = Vec::new();
    while (&mut body).take(1 << 18).read_to_end(&mut bytes).cannot(format_args!("download {url}"))? > 0 {
        progress.set_message(HumanBytes(bytes.len() as u64).to_string());
    }
    Ok(bytes)
}

/// Unpacks only regular files, and drops the folders from their paths, so that no entry can be written outside
/// `folder`.
fn unpack(archive: &[u8], folder: &Path) -> std::io::Result<()> {
    fs::create_dir_all(folder)?;
    for entry in tar::Archive::new(flate2::read::GzDecoder::new(archive)).entries()? {
        let mut entry = entry?;
        let path = entry.path()?.file_name().map(|name| folder.join(name));
        if let Some(path) = path.filter(|_| entry.header().entry_type().is_file()) {
            std::io::copy(
                &mut entry,
                &mut fs::File::options().write(true).create_new(true).mode(0o755).open(path)?,
            )?;
        }
    }
    Ok(())
}
