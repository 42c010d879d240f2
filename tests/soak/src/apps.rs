//! The workload for webapp, which runs with shards and a namespace selector. The tags of its WebApps' images only
//! increase, and their namespace stops matching now and then. The invariant is that no Deployment is deleted, and that
//! none goes back to an earlier tag.

use std::{collections::HashMap, fmt};

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use k8s_openapi::api::apps::v1::Deployment;
use kube::ResourceExt;
use operator_testing::Cluster;
use serde_json::json;
use webapp::api::{WebApp, WebAppSpec};

use crate::observe::{Invariant, retry};

pub const FLAGS: [&str; 2] = ["--shards=8", "--watch-namespace-selector=served=true"];
const APPS: usize = 24;

fn app(number: usize, tag: u32) -> WebApp {
    WebApp::new(
        &format!("app-{number}"),
        WebAppSpec { image: format!("example.com/app:{tag}"), replicas: 0, port: None },
    )
}

fn image_of(deployment: &Deployment) -> Option<&str> {
    deployment.spec.as_ref()?.template.spec.as_ref()?.containers.first()?.image.as_deref()
}

pub async fn select_namespace(cluster: &Cluster, is_served: bool) -> Result<()> {
    let metadata = json!({"name": cluster.namespace(), "labels": {"served": is_served.to_string()}});
    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata});
    retry(async || Ok(cluster.apply(&namespace).await.map(drop)?)).await
}

pub async fn prepare(cluster: &Cluster) -> Result<()> {
    select_namespace(cluster, true).await?;
    Ok(cluster.apply_all((0..APPS).map(|number| app(number, 0))).await?)
}

/// `tag` must be larger each time.
pub async fn change(cluster: &Cluster, rng: &mut Rng, tag: u32) -> Result<()> {
    if rng.u8(..10) == 0 {
        return select_namespace(cluster, rng.u8(..4) > 0).await;
    }
    let app = app(rng.usize(..APPS), tag);
    retry(async || Ok(cluster.apply(&app).await.map(drop)?)).await
}

pub async fn check_converged(cluster: &Cluster) -> Result<()> {
    for app in cluster.list::<WebApp>().await? {
        let deployment = cluster.get::<Deployment>(&app.name_any()).await?;
        ensure!(
            image_of(&deployment) == Some(&app.spec.image),
            "{} runs {:?}",
            app.name_any(),
            image_of(&deployment)
        );
    }
    Ok(())
}

#[derive(Default)]
pub struct Apps {
    /// The newest tag of each Deployment, by its UID.
    tags: HashMap<String, u32>,
    rollouts: usize,
}

impl Invariant for Apps {
    type Object = Deployment;

    fn saw(&mut self, deployment: &Deployment) -> Result<()> {
        let tag = image_of(deployment)
            .and_then(|image| image.split_once(':'))
            .context("it has no image")?
            .1
            .parse()?;
        let before = self.tags.insert(deployment.uid().unwrap_or_default(), tag);
        ensure!(before <= Some(tag), "{} went back from {before:?} to {tag}", deployment.name_any());
        ensure!(self.tags.len() <= APPS, "{} was made again", deployment.name_any());
        self.rollouts += usize::from(before < Some(tag));
        Ok(())
    }

    fn lost(&mut self, deployment: &Deployment) -> Result<()> {
        bail!("{} was deleted", deployment.name_any())
    }

    fn keep_only(&mut self, deployments: &[Deployment]) -> Result<()> {
        ensure!(deployments.len() == APPS, "only {} Deployments are left", deployments.len());
        Ok(())
    }
}

impl fmt::Display for Apps {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} images were rolled out, and none was older than the last", self.rollouts)
    }
}
