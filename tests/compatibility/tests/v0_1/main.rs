//! Release 0.1: its program still works, under the same [`names`], and what that stored is still read.
//!
//! The keys in `stored.json` were made by the test, and are trusted nowhere else.

mod names;
mod program;

use std::{collections::HashMap, fs};

use anyhow::{Result, ensure};
use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{ConfigMap, Secret},
};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch},
};
use operator_testing::{Cluster, Requests, until};
use serde_json::{Value, json};

use self::program::{Book, BookSpec, Ran};

const STORED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/v0_1/stored.json");

fn book(name: &str, pages: u8) -> Book {
    Book::new(name, BookSpec { pages })
}

#[tokio::test]
async fn every_hook_of_the_program_runs() -> Result<()> {
    let ran = Ran::default();
    let cluster = Cluster::builder().crds_of(|| program::operator(Ran::default())).start().await?;
    let given = ran.clone();
    let replica = cluster.run(move || program::operator(given.clone())).await?;
    cluster.apply_all([book("novel", 2), book("blank", 0), book("brief", 1)]).await?;
    cluster.settle().await?;
    cluster.delete::<Book>("brief").await?;
    until("each of the twelve hooks has run", async || ran.0.lock().unwrap().len() == 12).await;
    cluster.settle().await?;
    assert_eq!(cluster.get::<Book>("novel").await?.status.and_then(|status| status.bound), Some(2));
    assert_eq!(cluster.get::<program::v2::Book>("novel").await?.spec.leaves, 2);
    assert!(
        cluster.apply(&book("epic", 10)).await.is_err_and(|error| error.to_string().contains("too many"))
    );

    replica.stop().await?;
    let stored = json!([
        cluster.get::<Book>("novel").await?,
        cluster.get::<Book>("blank").await?,
        cluster.get::<ConfigMap>("novel-1").await?,
        cluster.get::<ConfigMap>("novel-2").await?,
        cluster.get::<ConfigMap>("frozen").await?,
        cluster.get::<Lease>("frozen").await?,
        cluster.get::<Secret>("frozen-webhook-cert").await?,
    ]);
    let is_recorded = fs::exists(STORED)?;
    if !is_recorded {
        fs::write(STORED, format!("{stored:#}\n"))?;
    }
    ensure!(is_recorded, "{STORED} was missing, and has been recorded. Commit it");
    Ok(())
}

#[tokio::test]
async fn what_it_stored_is_read_whole() -> Result<()> {
    let operator = || program::operator(Ran::default());
    let cluster = Cluster::builder().crds_of(operator).start().await?;
    restore(&cluster, &fs::read_to_string(STORED)?).await?;
    let keys = cluster.get::<Secret>("frozen-webhook-cert").await?.data;

    cluster.run(operator).await?;
    cluster.settle().await?;
    let rewrites = [Requests::writes().of::<Book>(), Requests::writes().named("novel-1")]
        .map(|writes| cluster.count(writes));
    assert_eq!(rewrites, [0, 0], "its finalizer and the fields of its managers are known");
    assert_eq!(cluster.get::<Lease>("frozen").await?.spec.and_then(|spec| spec.lease_transitions), Some(1));

    cluster.apply_all([book("novel", 1), book("blank", 1)]).await?;
    cluster.settle().await?;
    assert!(!cluster.has::<ConfigMap>("novel-2").await?, "its children are known");
    let status = cluster.get::<Book>("blank").await?.status;
    assert!(status.is_some_and(|status| status.conditions.get("Ready").is_none()), "its error is withdrawn");
    assert!(cluster.get::<Secret>("frozen-webhook-cert").await?.data == keys, "its keys are served");
    Ok(())
}

/// Makes each object again, with its status and its managers. An owner comes before its children.
async fn restore(cluster: &Cluster, stored: &str) -> Result<()> {
    let mut uids = HashMap::new();
    for mut object in serde_json::from_str::<Vec<DynamicObject>>(stored)? {
        let kind = GroupVersionKind::try_from(object.types.clone().unwrap_or_default())?;
        let api =
            Api::<DynamicObject>::default_namespaced_with(cluster.client(), &ApiResource::from_gvk(&kind));
        let (name, uid, managers) =
            (object.name_any(), object.metadata.uid.take(), object.metadata.managed_fields.take());
        object.metadata.resource_version = None;
        let mut managers = json!(managers).to_string();
        for owner in object.owner_references_mut() {
            let new: &String = &uids[&owner.uid];
            managers = managers.replace(&owner.uid, new);
            owner.uid.clone_from(new);
        }
        uids.extend(uid.zip(api.create(&Default::default(), &object).await?.uid()));
        if let Some(status) = object.data.get("status") {
            api.patch_status(&name, &Default::default(), &Patch::Merge(json!({"status": status}))).await?;
        }
        let managers = json!({"metadata": {"managedFields": serde_json::from_str::<Value>(&managers)?}});
        api.patch(&name, &Default::default(), &Patch::Merge(managers)).await?;
    }
    Ok(())
}
