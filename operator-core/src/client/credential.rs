//! Credentials that must be renewed: the output of an exec plugin, or a token file. All the clients of a process share
//! one credential.
//!
//! kube's own support is not used. It runs the plugin once for each client, does not run it again after a 401, and
//! quotes the plugin's output in errors.

use std::{
    process::Stdio,
    sync::Arc,
    time::{Duration, Instant},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use k8s_openapi::jiff::Timestamp;
use kube::config::{AuthInfo, ExecConfig, ExecInteractiveMode};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::json;

use crate::env::{Env, Thread};

/// How often a token file is read, as in client-go.
const FILE_PERIOD: Duration = Duration::from_mins(1);
const BEFORE_EXPIRY: Duration = Duration::from_secs(10);
/// The shortest time between two renewals. It applies when the source keeps failing, or the server keeps refusing the
/// credential.
const MIN_RENEWAL_INTERVAL: Duration = Duration::from_secs(1);
/// How long an exec plugin may run. This is long enough for a person to log in.
const PLUGIN_TIMEOUT: Duration = Duration::from_mins(3);

/// The `status` of an ExecCredential.
#[derive(Default, Deserialize, PartialEq)]
#[serde(rename_all = "camelCase")]
pub(super) struct Credential {
    token: Option<String>,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
    expiration_timestamp: Option<Timestamp>,
}

impl Credential {
    pub(super) fn add_to(&self, user: &mut AuthInfo) {
        user.token = self.token.clone().map(Into::into);
        if let Some((certificate, key)) =
            self.client_certificate_data.as_ref().zip(self.client_key_data.as_ref())
        {
            user.client_certificate_data = Some(BASE64_STANDARD.encode(certificate));
            user.client_key_data = Some(BASE64_STANDARD.encode(key).into());
        }
    }
}

enum CredentialSource {
    Plugin(Box<ExecConfig>),
    /// The path of a token file, and the kubeconfig's own `token`, which is used until the file can be read.
    File(String, Option<String>),
}

pub(super) struct Credentials {
    env: Env,
    source: CredentialSource,
    state: Mutex<CredentialState>,
    /// Held while a renewal is in progress.
    renewing: Arc<tokio::sync::Mutex<()>>,
}

struct CredentialState {
    /// The last good credential, or the last error if no renewal has succeeded yet.
    current: Result<Arc<Credential>, String>,
    renewed_at: Instant,
    /// When the next renewal is due. `None` if the credential is valid until the server refuses it.
    due: Option<Instant>,
    is_refused: bool,
}

impl CredentialState {
    fn still_works(&self, now: Timestamp) -> bool {
        let is_unexpired = |current: &Arc<Credential>| current.expiration_timestamp.is_none_or(|at| now < at);
        !self.is_refused && self.current.as_ref().is_ok_and(is_unexpired)
    }
}

impl Credentials {
    /// Removes the token file or exec plugin from `user`, if it has either. As in kubectl, a token file takes
    /// precedence over a token, and a token over a plugin.
    pub(super) fn take_from(env: &Env, user: &mut AuthInfo) -> Option<Arc<Self>> {
        let token = json!(user)["token"].as_str().map(str::to_owned);
        let has_certificate = user.client_certificate.is_some() || user.client_certificate_data.is_some();
        let source = match (user.token_file.take(), user.exec.take()) {
            (Some(file), _) => CredentialSource::File(file, token),
            (None, Some(plugin)) if token.is_none() && !has_certificate => {
                CredentialSource::Plugin(plugin.into())
            }
            (None, _) => return None,
        };
        let state = CredentialState {
            current: Err(String::new()),
            renewed_at: env.now(),
            due: Some(env.now()),
            is_refused: false,
        };
        Some(Arc::new(Self { env: env.clone(), source, state: state.into(), renewing: Arc::default() }))
    }

    /// Returns the credential, and starts a renewal if one is due. Waits for the renewal only if the last credential no
    /// longer works.
    pub(super) async fn current(self: &Arc<Self>) -> Result<Arc<Credential>, String> {
        let is_due = || self.state.lock().due.is_some_and(|due| due <= self.env.now());
        if is_due() {
            if let Some(renewing) = self.renewing.clone().try_lock_owned().ok().filter(|_| is_due()) {
                // Renew on a separate thread, so that neither a request's timeout nor a blocked runtime delays other
                // clients.
                let credentials = self.clone();
                let renew = async move { (credentials.renew().await, renewing).0 };
                let _ = self
                    .env
                    .spawn_thread("credential", "renews the credential", || Ok(renew))
                    .map(Thread::detach);
            }
            if !self.state.lock().still_works(self.env.wall_time()) {
                drop(self.renewing.lock().await);
            }
        }
        self.state.lock().current.clone()
    }

    /// Schedules a renewal, because the server answered 401 to a request that used `refused`.
    pub(super) fn note_refusal(&self, refused: &Arc<Credential>) {
        let mut state = self.state.lock();
        if state.current.as_ref().is_ok_and(|current| Arc::ptr_eq(current, refused)) {
            (state.due, state.is_refused) = (Some(state.renewed_at + MIN_RENEWAL_INTERVAL), true);
        }
    }

    async fn renew(&self) {
        let (fresh, lifetime) = match &self.source {
            CredentialSource::Plugin(plugin) => {
                let command = plugin.command.as_deref().unwrap_or_default();
                let fresh = run(plugin)
                    .await
                    .map_err(|why| format!("the kubeconfig's exec plugin {command:?} {why}"));
                let expiry = fresh.as_ref().ok().and_then(|fresh| fresh.expiration_timestamp);
                let time_left = |at: Timestamp| {
                    Duration::try_from(at.duration_since(self.env.wall_time())).unwrap_or_default()
                };
                (fresh, expiry.map(|at| time_left(at).saturating_sub(BEFORE_EXPIRY)))
            }
            CredentialSource::File(file, fallback) => {
                let fallback = fallback.clone().filter(|_| self.state.lock().current.is_err());
                let token = match std::fs::read_to_string(file) {
                    Ok(text) if !text.trim().is_empty() => Ok(text),
                    Ok(_) => fallback.ok_or(format!("cannot read the token file {file}: it is empty")),
                    Err(error) => fallback.ok_or(format!("cannot read the token file {file}: {error}")),
                };
                let fresh = token
                    .map(|token| Credential { token: Some(token.trim().into()), ..Credential::default() });
                (fresh, Some(FILE_PERIOD))
            }
        };
        let (now, mut state) = (self.env.now(), self.state.lock());
        let lifetime = if fresh.is_ok() { lifetime } else { Some(Duration::ZERO) };
        (state.renewed_at, state.due) =
            (now, lifetime.map(|lifetime| now + lifetime.max(MIN_RENEWAL_INTERVAL)));
        state.is_refused &= fresh.is_err();
        match (fresh, &state.current) {
            (Ok(fresh), Ok(current)) if fresh == **current => {}
            (Err(problem), Ok(_)) => {
                drop(state);
                tracing::warn!("{problem}. The last credential stays in use");
            }
            (fresh, _) => state.current = fresh.map(Arc::new),
        }
    }
}

/// Runs an exec plugin. An error never quotes the plugin's standard output, which can hold a credential.
async fn run(plugin: &ExecConfig) -> Result<Credential, String> {
    #[derive(Deserialize)]
    struct ExecCredential {
        status: Credential,
    }
    let is_interactive = plugin.interactive_mode != Some(ExecInteractiveMode::Never)
        && std::io::IsTerminal::is_terminal(&std::io::stdin());
    let spec = json!({"interactive": is_interactive, "cluster": plugin.cluster});
    let request = json!({"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec});
    let variables = plugin.env.iter().flatten();
    let mut command = tokio::process::Command::new(plugin.command.as_deref().unwrap_or_default());
    command
        .args(plugin.args.iter().flatten())
        .envs(variables.filter_map(|variable| variable.get("name").zip(variable.get("value"))))
        .env("KUBERNETES_EXEC_INFO", request.to_string())
        .stdin(if is_interactive { Stdio::inherit() } else { Stdio::null() })
        .stderr(if is_interactive { Stdio::inherit() } else { Stdio::piped() })
        .stdout(Stdio::piped())
        .kill_on_drop(true);
    plugin.drop_env.iter().flatten().for_each(|name| _ = command.env_remove(name));
    let running = command.spawn().map_err(|error| format!("does not start: {error}. Install it"))?;
    let output = tokio::time::timeout(PLUGIN_TIMEOUT, running.wait_with_output()).await;
    let output = output
        .map_err(|_| format!("gave no answer in {PLUGIN_TIMEOUT:?}"))?
        .map_err(|error| format!("failed: {error}"))?;
    if !output.status.success() {
        let stderr = String::from_utf8_lossy(&output.stderr);
        return Err(format!("failed ({}): {:?}", output.status, stderr.trim()));
    }
    let printed = serde_saphyr::from_slice(&output.stdout).ok().map(|ExecCredential { status }| status);
    let is_whole = |status: &Credential| {
        status.token.iter().chain(&status.client_key_data).any(|secret| !secret.is_empty())
    };
    printed.filter(is_whole).ok_or("printed no ExecCredential with a token or a certificate".into())
}
