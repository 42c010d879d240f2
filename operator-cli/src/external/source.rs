//! Reads CRDs from a file or a cluster, and picks the one that the user means.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use operator_core::inspection::{config_of, read_kubeconfig};
use operator_testing::manifests;
use serde_json::Value;

use super::{ExternalCrd, text_at};
use crate::scaffold::Shape;

/// The largest file that is read. The biggest bundles of CRDs have about 20 MB.
const MAX_FILE_MIB: u64 = 64;
const PAGE_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_NAMED: usize = 20;

#[derive(clap::Args)]
#[group(id = "source", multiple = true, args = ["crd", "from_cluster"])]
pub(crate) struct CrdSource {
    /// Make the types from this YAML or JSON file, which may have many CRDs and other objects. `-` is standard input
    #[arg(long, value_name = "FILE")]
    crd: Option<PathBuf>,

    /// Make the types from the CRD that a cluster has
    #[arg(long, conflicts_with = "crd")]
    from_cluster: bool,

    /// The kubeconfig of that cluster [default: as kubectl]
    #[arg(long, value_name = "FILE", requires = "from_cluster")]
    kubeconfig: Option<PathBuf>,

    /// The context of that kubeconfig [default: its current one]
    #[arg(long, value_name = "NAME", requires = "from_cluster")]
    context: Option<String>,
}

/// The CRDs of a source, and the name of the source for messages.
pub(crate) struct Found {
    pub(super) crds: Vec<Value>,
    pub(super) origin: String,
}

impl CrdSource {
    /// Reads the CRD that `shape` means, if the user has named a source, and settles the shape's kind.
    pub(crate) fn settle(&self, shape: &mut Shape, group: Option<&str>) -> Result<Option<ExternalCrd>> {
        let pick =
            |found: Found| found.pick(shape.typed_kind.as_deref(), group, shape.api_version.as_deref());
        let crd = self.read()?.map(pick).transpose()?;
        shape.kind =
            crd.as_ref().map(|crd| &crd.kind).or(shape.typed_kind.as_ref()).cloned().unwrap_or_default();
        Ok(crd)
    }

    /// Returns `None` if the user has named no source.
    pub(crate) fn read(&self) -> Result<Option<Found>> {
        let (origin, mut crds) = match &self.crd {
            Some(file) => {
                let origin = file.display().to_string();
                ensure!(!origin.contains("://"), "--crd takes a file. Download {origin} first");
                ensure!(!file.is_dir(), "{origin} is a folder. Pass one of its files to --crd");
                ensure!(
                    !file.metadata().is_ok_and(|file| file.len() > MAX_FILE_MIB << 20),
                    "{origin} has over {MAX_FILE_MIB} MiB. Pass a file with fewer CRDs"
                );
                let file = if origin == "-" { "/dev/stdin".as_ref() } else { file.as_path() };
                let hint = "If that is a Helm template, render it with `helm template` first";
                (
                    origin,
                    manifests::read(file).map_err(|error| {
                        if file.is_file() { anyhow!("{error}. {hint}") } else { error.into() }
                    })?,
                )
            }
            None if self.from_cluster => ("the cluster".into(), crate::block_on(self.list())?),
            None => return Ok(None),
        };
        crds.retain(|object| self.from_cluster || object["kind"] == "CustomResourceDefinition");
        ensure!(
            !crds.is_empty(),
            "{origin} has no CustomResourceDefinition. Look for one in that project's releases"
        );
        Ok(Some(Found { crds, origin }))
    }

    async fn list(&self) -> Result<Vec<Value>> {
        let kubeconfig = read_kubeconfig(self.kubeconfig.as_deref()).map_err(|error| anyhow!(error))?;
        let config = config_of(kubeconfig, self.context.as_deref()).map_err(|error| anyhow!(error))?;
        let failure = format!("cannot list the CRDs at {}", config.cluster_url);
        let client = kube::Client::try_from(config).context(failure.clone())?;
        let (mut crds, mut page) = (Vec::new(), kube::api::ListParams::default().limit(50));
        loop {
            let request = kube::core::Request::new("/apis/apiextensions.k8s.io/v1/customresourcedefinitions")
                .list(&page)?;
            let list = tokio::time::timeout(PAGE_TIMEOUT, client.request::<Value>(request)).await;
            let list = list.context(failure.clone())?.map_err(|error| anyhow!("{failure}: {error}"))?;
            for mut crd in list["items"].as_array().cloned().unwrap_or_default() {
                (crd["apiVersion"], crd["kind"]) =
                    (list["apiVersion"].clone(), "CustomResourceDefinition".into());
                crds.push(crd);
            }
            match text_at(&list, "/metadata/continue") {
                "" => return Ok(crds),
                token => page = page.continue_token(token),
            }
        }
    }
}

impl Found {
    /// Picks the only CRD that fits. A kind is matched in any case, since `HTTPRoute` is easily typed as `HttpRoute`.
    pub(crate) fn pick(
        &self,
        kind: Option<&str>,
        group: Option<&str>,
        version: Option<&str>,
    ) -> Result<ExternalCrd> {
        let Self { crds, origin } = self;
        let fits = |crd: &&Value| {
            kind.is_none_or(|kind| text_at(crd, "/spec/names/kind").eq_ignore_ascii_case(kind))
                && group.is_none_or(|group| crd["spec"]["group"] == group)
        };
        let mut fitting = Vec::from_iter(crds.iter().filter(fits));
        fitting.dedup();
        match (fitting.as_slice(), kind) {
            ([crd], _) => ExternalCrd::new(crd, version).with_context(|| format!("cannot use {origin}")),
            ([], _) => {
                let group = group.map(|group| format!(" in {group}")).unwrap_or_default();
                let kind = kind.unwrap_or("kind");
                bail!(
                    "{origin} has no {kind}{group}. Choose one of its kinds:\n{}",
                    kinds_of(&Vec::from_iter(crds))
                )
            }
            ([first, rest @ ..], _)
                if rest.iter().all(|crd| crd["metadata"]["name"] == first["metadata"]["name"]) =>
            {
                bail!(
                    "{origin} has different copies of the CRD {}. Remove all but one",
                    text_at(first, "/metadata/name").escape_debug()
                )
            }
            (_, None) => {
                bail!("{origin} has several kinds. Pass --kind with one of:\n{}", kinds_of(&fitting))
            }
            (_, Some(kind)) => {
                bail!("{origin} has {kind} in several groups. Pass --group:\n{}", kinds_of(&fitting))
            }
        }
    }
}

fn kinds_of(crds: &[&Value]) -> String {
    let line = |crd: &&Value| {
        let [kind, group] =
            ["/spec/names/kind", "/spec/group"].map(|pointer| text_at(crd, pointer).escape_debug());
        format!("- {kind}, in {group}")
    };
    let more = (crds.len() > MAX_NAMED).then(|| format!("- and {} more", crds.len() - MAX_NAMED));
    Vec::from_iter(crds.iter().take(MAX_NAMED).map(line).chain(more)).join("\n")
}
