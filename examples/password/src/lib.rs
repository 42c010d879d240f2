//! Keeps a random password in a Secret for each Password, and replaces it on schedule.

pub mod api;
mod issue;

use std::time::Duration;

use k8s_openapi::api::core::v1::Secret;
use operator_core::prelude::*;

use crate::{
    api::{PasswordStatus, v1::Password, v1alpha1},
    issue::Issue,
};

#[derive(Controller)]
#[controller(plannable)]
struct Keeper {
    secrets: Owned<Secret>,
    status: StatusWriter<Password>,
}

#[hooks]
impl Keeper {
    #[reconcile(error_condition = "Ready")]
    async fn keep(&self, cx: &Cx, password: &Password) -> Result<()> {
        let (key, rotation) = (password.secret(), password.spec.rotation.as_ref());
        let lifetime = rotation.map(|rotation| Duration::from_secs(rotation.every_seconds.into()));
        let time_left = |issue: &Issue| lifetime.map(|lifetime| issue.time_left(lifetime, cx.now()));

        let issue = match self.secrets.get(cx, &key)?.and_then(|secret| Issue::in_secret(&secret)) {
            Some(issue) if time_left(&issue) != Some(Duration::ZERO) => issue,
            _ => Issue::new(cx.now())?,
        };
        self.secrets.apply_only(cx, password, [issue.secret(key.name())]).await?;
        if let Some(time_left) = time_left(&issue) {
            cx.rerun_after(time_left);
        }
        let conditions =
            Conditions::new().with("Ready", true, "Issued", format!("made at {}", issue.made_at));
        Ok(self.status.set(cx, password, PasswordStatus { conditions }).await?)
    }
}

#[derive(Controller)]
struct Rules {
    #[handle(by = Password::secret)]
    by_secret: Index<Password, Key<Secret>>,
}

#[hooks]
impl Rules {
    #[mutate]
    async fn name_the_secret(&self, _: &AdmissionCx, password: &mut Password) -> Result<()> {
        if password.spec.secret_name.as_ref().is_none_or(String::is_empty) {
            password.spec.secret_name = password.metadata.name.clone();
        }
        Ok(())
    }

    /// Denies a Password whose Secret another Password already uses. An update that keeps the same Secret is always
    /// allowed, even if a second Password for that Secret was admitted at the same time.
    #[validate]
    async fn one_for_each_secret(
        &self,
        cx: &AdmissionCx,
        password: &Password,
        old: Option<&Password>,
    ) -> Result<()> {
        let secret = password.secret();
        let holders = self.by_secret.get(cx, &secret).decoded();
        let first = holders.iter().find(|holder| holder.metadata.name != password.metadata.name);
        if let Some(first) = first.filter(|_| old.is_none_or(|old| old.secret() != secret)) {
            cx.deny(
                "spec.secretName",
                format!("the Password {} has the Secret {} already", first.name_any(), secret.name()),
            );
        }
        Ok(())
    }
}

/// The operator, for `main` and for tests.
pub fn operator() -> Operator {
    Operator::new("password")
        .crd_version::<v1alpha1::Password, Password>()
        .controller::<Keeper>()
        .controller::<Rules>()
}
