//! Reads a member's kubeconfig, which is untrusted. Whoever can write it must not be able to run a program in the
//! operator's pod, or to have one of the pod's files sent away.
//!
//! No error quotes the kubeconfig, because errors are shown in Events and conditions.

use kube::{Config, config::Kubeconfig};

use crate::client::kubeconfig::{config_of, is_loopback, normalized};

/// A Secret cannot hold more either.
const MAX_BYTES: usize = 1 << 20;

/// Something that a member's kubeconfig may use only if [`MemberSource::allow`](crate::MemberSource::allow) or
/// `--member-kubeconfig-allow` says so.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[non_exhaustive]
pub enum KubeconfigFeature {
    /// An `exec` plugin. Whoever writes the kubeconfig can then run any program as the operator
    Exec,
    /// Paths to files. Whoever writes the kubeconfig can then have the operator's own token sent to them
    Files,
    /// A `proxy-url`
    Proxy,
    /// `insecure-skip-tls-verify`, or an address that is neither HTTPS nor on loopback
    Insecure,
}

/// Returns the configuration of the current context. The error completes the sentence "its kubeconfig ...".
pub(crate) fn parse(bytes: &[u8], allowed: &[KubeconfigFeature]) -> Result<Config, String> {
    use KubeconfigFeature::{Exec, Files, Insecure, Proxy};
    if bytes.len() > MAX_BYTES {
        return Err(
            "is larger than 1 MiB. Reduce it to one context with `kubectl config view --minify --flatten`"
                .into(),
        );
    }
    let kubeconfig = serde_saphyr::from_reader::<_, Kubeconfig>(bytes)
        .map_err(|error| error.location().map(|at| at.line()));
    let kubeconfig =
        kubeconfig.and_then(|kubeconfig| normalized(kubeconfig).map_err(|_| None)).map_err(|line| {
            let place = String::from_iter(line.map(|line| format!(" at line {line}")));
            format!(
                "does not parse{place}. Check it with `kubectl config view`, and that it is not base64 twice"
            )
        })?;
    let Kubeconfig { current_context, contexts, clusters, auth_infos, .. } = &kubeconfig;
    let context = contexts.iter().find(|named| Some(&named.name) == current_context.as_ref());
    let context = context.and_then(|named| named.context.as_ref());
    let context = context.ok_or("has no current context. Set one with `kubectl config use-context`")?;
    let cluster =
        clusters.iter().find(|named| named.name == context.cluster).and_then(|named| named.cluster.as_ref());
    let cluster = cluster.ok_or("lacks the cluster that its current context names. Add it")?;
    let user = auth_infos.iter().find(|named| Some(&named.name) == context.user.as_ref());
    let user = user.and_then(|named| named.auth_info.as_ref());
    let user = user.ok_or("lacks the user that its current context names. Add it")?;

    if user.auth_provider.is_some() || user.password.is_some() {
        return Err("uses an auth provider or a password. Give it a token or a client certificate".into());
    } else if user.impersonate.is_some() || user.impersonate_groups.is_some() {
        return Err("impersonates another user. Give it that user's own credentials".into());
    }
    let files =
        [&cluster.certificate_authority, &user.token_file, &user.client_certificate, &user.client_key];
    let uses = [
        (Exec, user.exec.is_some(), "would run a program. Give it a token or a client certificate", "exec"),
        (
            Files,
            files.iter().any(|path| path.is_some()),
            "would read a local file. Put the file's contents into it, as `kubectl config view --flatten` does",
            "files",
        ),
        (Proxy, cluster.proxy_url.is_some(), "goes through a proxy. Remove that", "proxy"),
        (
            Insecure,
            cluster.insecure_skip_tls_verify == Some(true),
            "does not verify the server. Give it the cluster's certificate authority",
            "insecure",
        ),
    ];
    if let Some((.., problem, value)) =
        uses.iter().find(|(feature, is_used, ..)| *is_used && !allowed.contains(feature))
    {
        return Err(format!("{problem}, or run the operator with --member-kubeconfig-allow={value}"));
    }
    let mut config = config_of(kubeconfig, None).map_err(
        |_| "has an address that is no URL, or a certificate authority that is not PEM in base64. Correct it",
    )?;
    if config.cluster_url.scheme_str() != Some("https")
        && !is_loopback(&config.cluster_url)
        && !allowed.contains(&Insecure)
    {
        return Err("does not use HTTPS. Start its address with `https://`, or run the operator with --member-kubeconfig-allow=insecure".into());
    }
    // A token that was read from a file often ends in a newline, which no header may hold.
    let token = serde_json::json!(config.auth_info)["token"].as_str().map(|token| token.trim().to_owned());
    config.auth_info.token = token.map(Into::into);
    Ok(config)
}

#[cfg(test)]
mod tests;
