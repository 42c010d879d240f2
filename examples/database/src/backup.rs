//! Builds the Job that backs a Database up before an upgrade, and the volume that it writes to.

use k8s_openapi::api::{apps::v1::StatefulSet, batch::v1::Job, core::v1::PersistentVolumeClaim};
use operator_core::prelude::*;
use serde_json::{from_value, json};
use sha2::{Digest, Sha256};

use crate::{
    api::Database,
    children::{GENERATION, VERSION},
};

/// Dumps each server. A dump gets its final name only once it is whole.
const SCRIPT: &str = r#"set -eu
for host in $HOSTS; do
    pg_dumpall --host="$host" --username=postgres --file=/backups/partial
    mv /backups/partial "/backups/$BACKUP.$host.sql"
done"#;

impl Database {
    pub(crate) fn would_upgrade(&self, running: &StatefulSet) -> bool {
        running.annotations().get(VERSION).is_some_and(|version| *version != self.spec.version)
    }

    /// The Job's name stays the same for as long as one upgrade is pending, because the StatefulSet is not applied
    /// meanwhile. A later upgrade gets another name even between the same two versions, and so a backup of its own.
    pub(crate) fn backup(&self, running: &StatefulSet) -> Result<Job> {
        let [version, generation] =
            [VERSION, GENERATION].map(|key| running.annotations().get(key).cloned().unwrap_or_default());
        let upgrade = Sha256::digest(json!([self.uid(), generation, self.spec.version]).to_string());
        let (database, suffix) = (self.name_any(), hex::encode(&upgrade[..4]));
        let name = format!("{database:.47}-backup-{suffix}");

        // With no server running the backup fails, and does not pass for complete.
        let servers = running.spec.as_ref().and_then(|spec| spec.replicas).unwrap_or(1).max(1);
        let hosts = Vec::from_iter((0..servers).map(|number| format!("{database}-{number}.{database}")));
        let container = json!({
            "name": "backup",
            "image": format!("postgres:{version}"),
            "command": ["sh", "-c", SCRIPT],
            "env": [self.password_as("PGPASSWORD"), {"name": "HOSTS", "value": hosts.join(" ")}, {"name": "BACKUP", "value": name}],
            "volumeMounts": [{"name": "backups", "mountPath": "/backups"}],
        });
        let volumes =
            json!([{"name": "backups", "persistentVolumeClaim": {"claimName": self.backup_volume_name()}}]);
        let pod = json!({"restartPolicy": "Never", "containers": [container], "volumes": volumes});
        Ok(from_value(
            json!({"metadata": {"name": name}, "spec": {"backoffLimit": 2, "template": {"spec": pod}}}),
        )?)
    }

    pub(crate) fn backup_volume(&self) -> Result<PersistentVolumeClaim> {
        Ok(from_value(json!({"metadata": {"name": self.backup_volume_name()}, "spec": self.claim_spec()}))?)
    }

    fn backup_volume_name(&self) -> String {
        format!("{}-backups", self.name_any())
    }
}
