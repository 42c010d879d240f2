//! `migrate`: rewrites every object of the operator's CRDs in the version that is stored now, and then takes the older
//! versions out of `status.storedVersions`.
//!
//! An object is rewritten by a patch that sets no field, so no Rust type and no concurrent edit can cost it one. The
//! command keeps no state, and each step is safe to repeat.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde_json::{Value, json};

use super::{connect, flags::StandardFlags, for_the_caller, print, progress::ProgressLine};
use crate::{
    client::{ApiClient, Call, Failure, Patch, RateLimiter, Request},
    diff::ownership::{entries_of, other_versions, translated},
    install::compatibility::items,
    operator::Operator,
    types::{KindInfo, ObjectKey, Selectors, Source},
};

const CONCURRENCY: usize = 4;

/// The time that the API servers get to learn of a new storage version. Until then a rewrite would have no effect.
const ADOPTION_TIME: Duration = Duration::from_secs(3);

/// How often an object is read again because it was edited meanwhile.
const MAX_CONFLICTS: usize = 20;

/// How often the objects are listed again, to find those that a client has written in an old version meanwhile.
const MAX_PASSES: usize = 3;

const MAX_NAMED: usize = 20;

#[derive(clap::Args)]
pub(super) struct MigrateFlags {
    /// The most requests for objects to send in a second
    #[arg(long, value_name = "NUMBER", default_value = "50", value_parser = clap::value_parser!(u32).range(1..))]
    rate: u32,
}

pub(super) async fn run(
    operator: &Operator,
    flags: &StandardFlags,
    settings: MigrateFlags,
) -> Result<(), String> {
    let connector = connect(operator, flags).await?;
    let api =
        connector.limited_by(RateLimiter::new(connector.env.now(), settings.rate.into(), 1)).client()?;
    if operator.crds.is_empty() {
        return print(&format!("{} has no CRDs, so there is nothing to migrate\n", operator.name));
    }
    let mut errors = Vec::new();
    for name in operator.crds.iter().filter_map(|crd| crd.metadata.name.as_deref()) {
        match migrate(&api, name).await {
            Ok(result) => print(&format!("{name}: {result}\n"))?,
            Err(error) => errors.push(format!("{name} keeps its stored versions, because {error}")),
        }
    }
    if errors.is_empty() { Ok(()) } else { Err(for_the_caller(&errors.join("\n"))) }
}

async fn migrate(api: &ApiClient, name: &str) -> Result<String, String> {
    let crd = api.installed_crd(name).await.map_err(|failure| {
        format!("this command {}", failure.to_error("read it", &KindInfo::of::<CustomResourceDefinition>()))
    })?;
    let Some(crd) = crd else { return Ok("it is not installed".into()) };
    let stored = items(&crd["spec"]["versions"]).iter().find(|version| version["storage"] == true);
    let Some(version) = stored.filter(|version| version["served"] == true).and_then(|it| it["name"].as_str())
    else {
        return Err("it does not serve the version that it stores. Apply the output of `crds`".into());
    };
    let migration = Migration { api, crd: &crd, kind: KindInfo::defined_by(&crd, version) };
    let has_old_storage = crd["status"]["storedVersions"] != json!([version]);

    if has_old_storage {
        tokio::time::sleep(ADOPTION_TIME).await;
    }
    let mut rewritten = 0;
    for pass in 0..=MAX_PASSES {
        let objects = migration.pending(has_old_storage && pass == 0).await?;
        if objects.is_empty() {
            break;
        } else if pass == MAX_PASSES {
            let lines = objects
                .iter()
                .map(|(key, manager)| format!("{key}, by {:?}", manager.as_deref().unwrap_or("")));
            return Err(format!(
                "clients keep writing these in another version:\n{}Move the clients to {version}, and run this again",
                listed(lines.collect())
            ));
        }
        rewritten += objects.len();
        migration.rewrite_all(objects).await?;
    }
    if has_old_storage {
        migration.trim_stored_versions(name).await?;
    }
    Ok(format!("every object is stored and managed in {version}, after {rewritten} rewrites"))
}

struct Migration<'a> {
    api: &'a ApiClient,
    crd: &'a Value,
    /// The kind, in the version that is stored now.
    kind: Arc<KindInfo>,
}

/// An object to rewrite, and one of its field managers in another version if it has any.
type PendingObject = (ObjectKey, Option<Box<str>>);

impl Migration<'_> {
    /// Lists the objects before any is rewritten, since the pages of a list expire within minutes.
    async fn pending(&self, includes_all: bool) -> Result<Vec<PendingObject>, String> {
        let source = Source { kind: self.kind.clone(), selectors: Selectors::default(), metadata_only: true };
        let mut objects = Vec::new();
        let add = |json: &str| {
            let object: Value = json.parse().unwrap_or_default();
            let [namespace, name] = ["namespace", "name"].map(|field| object["metadata"][field].as_str());
            let old = entries_of(&object).find(|entry| entry["apiVersion"] != self.kind.api_version);
            let manager = old.map(|entry| entry["manager"].as_str().unwrap_or_default().into());
            if includes_all || manager.is_some() {
                objects.push((ObjectKey::new(namespace, name.unwrap_or_default()), manager));
            }
        };
        self.api.list_each(source, None, add).await.map_err(|failure| {
            let error = failure.to_error("list its objects", &self.kind);
            format!("this command {error}. If the CRD has a conversion webhook, the operator must be running")
        })?;
        Ok(objects)
    }

    async fn rewrite_all(&self, objects: Vec<PendingObject>) -> Result<(), String> {
        let (count, mut progress, mut errors) = (objects.len(), ProgressLine::new(&self.api.env), Vec::new());
        let rewrite = async |(key, manager): PendingObject| match self.rewrite(&key, manager.is_some()).await
        {
            Err(failure) if !failure.is_missing_object() => {
                Some((failure.lacks_a_right(), failure.to_error(format_args!("rewrite {key}"), &self.kind)))
            }
            _ => None,
        };
        let mut results = stream::iter(objects).map(rewrite).buffer_unordered(CONCURRENCY).enumerate();
        while let Some((done, error)) = results.next().await {
            match error {
                // Without the right, the other objects would fail too.
                Some((true, error)) => return Err(format!("this command {error}")),
                Some((false, error)) => errors.push(error.to_string()),
                None => {}
            }
            progress.show(|| format!("{}: {} of {count} objects", self.kind, done + 1));
        }
        match errors.is_empty() {
            true => Ok(()),
            false => Err(format!(
                "some objects were not rewritten:\n{}Correct them, and run this again",
                listed(errors)
            )),
        }
    }

    async fn rewrite(&self, key: &ObjectKey, has_old_managers: bool) -> Result<(), Failure> {
        let mut conflicts = 0;
        loop {
            let patch = if has_old_managers { self.patch_of_managers(key).await? } else { json!({}) };
            match self.send(Call::Patch(Patch::Merge(patch)), &self.kind, key).await {
                Err(failure) if failure.code() == Some(409) && conflicts < MAX_CONFLICTS => conflicts += 1,
                result => return result.map(drop),
            }
        }
    }

    /// The patch fails with a conflict if the object is edited after the first of the reads that it is made from.
    async fn patch_of_managers(&self, key: &ObjectKey) -> Result<Value, Failure> {
        let parse = |text: String| text.parse::<Value>().map_err(Failure::undecodable_reply);
        let object = parse(self.send(Call::Get, &self.kind, key).await?)?;
        let mut others = BTreeMap::new();
        for version in items(&self.crd["spec"]["versions"]).iter().filter(|version| version["served"] == true)
        {
            let kind = KindInfo::defined_by(self.crd, version["name"].as_str().unwrap_or_default());
            if other_versions(&object, &self.kind.api_version).any(|named| named == kind.api_version) {
                others.insert(kind.api_version.clone(), parse(self.send(Call::Get, &kind, key).await?)?);
            }
        }
        let version = &object["metadata"]["resourceVersion"];
        Ok(json!({"metadata": {"resourceVersion": version, "managedFields": translated(&object, &others)}}))
    }

    async fn trim_stored_versions(&self, name: &str) -> Result<(), String> {
        let metadata = &self.crd["metadata"];
        let patch = json!([
            {"op": "test", "path": "/metadata/uid", "value": metadata["uid"]},
            {"op": "test", "path": "/metadata/generation", "value": metadata["generation"]},
            {"op": "replace", "path": "/status/storedVersions", "value": [self.kind.version()]},
        ]);
        let kind = KindInfo::of::<CustomResourceDefinition>();
        match self.send(Call::PatchStatus(Patch::Json(patch)), &kind, &ObjectKey::new(None, name)).await {
            Ok(_) => Ok(()),
            Err(failure) if failure.may_be_a_race() => Err("it has changed meanwhile. Run this again".into()),
            Err(failure) => Err(format!("this command {}", failure.to_error("set its status", &kind))),
        }
    }

    async fn send(&self, call: Call, kind: &Arc<KindInfo>, key: &ObjectKey) -> Result<String, Failure> {
        let request = Request::new(call, kind, key);
        self.api.throttle().await;
        self.api.send_until_admitted(&request).await
    }
}

fn listed(lines: Vec<String>) -> String {
    let more = (lines.len() > MAX_NAMED).then(|| format!("and {} more", lines.len() - MAX_NAMED));
    lines.into_iter().take(MAX_NAMED).chain(more).map(|line| format!("- {line}\n")).collect()
}
