//! Runs PostgreSQL for each Database, and backs it up before each upgrade.

pub mod api;
mod backup;
mod children;
pub mod config;

use k8s_openapi::api::{
    apps::v1::StatefulSet,
    batch::v1::Job,
    core::v1::{ConfigMap, PersistentVolumeClaim, Secret, Service},
};
use operator_core::prelude::*;

use crate::api::Database;

#[derive(Controller)]
#[controller(plannable)]
struct Postgres {
    #[handle(retain)]
    secrets: Owned<Secret>,
    #[handle(retain)]
    claims: Owned<PersistentVolumeClaim>,
    configs: Owned<ConfigMap>,
    services: Owned<Service>,
    jobs: Owned<Job>,
    sets: Owned<StatefulSet>,
}

#[hooks]
impl Postgres {
    #[reconcile(ready_condition = "Ready", pausable)]
    async fn deploy(&self, cx: &Cx, db: &Database) -> Result<()> {
        let config = self.configs.apply(cx, db, db.config_map()?).await?;
        let secret = self.secrets.create_once(cx, db, db.new_password()?).await?;
        self.services.apply(cx, db, db.service()?).await?;

        let running = self.sets.get(cx, Key::beside(db, db.name_any()))?;
        if let Some(running) = running.filter(|set| db.would_upgrade(set)) {
            self.claims.create_once(cx, db, db.backup_volume()?).await?;
            self.jobs.create_once(cx, db, db.backup(&running)?).await?.ready(cx)?;
        }
        let set = db.stateful_set()?.restarting_on([&secret, &config]);
        Ok(self.sets.apply(cx, db, set).await?.ready(cx)?)
    }
}

/// The operator, for `main` and for tests.
pub fn operator() -> Operator {
    Operator::new("database").crd::<Database>().controller::<Postgres>().max_concurrent_restarts(1)
}
