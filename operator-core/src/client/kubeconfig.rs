//! Finds the cluster's configuration: in a kubeconfig as kubectl does, or else from the pod's service account.

use std::{
    net::IpAddr,
    path::{Path, PathBuf},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use http::Uri;
use hyper_util::client::proxy::matcher::Matcher;
use kube::{
    Config,
    config::{Cluster, Kubeconfig, KubeconfigError},
};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde_json::{Value, json};

use crate::types::error::describe;

pub(crate) fn load(explicit: Option<&Path>, context: Option<&str>) -> Result<Config, String> {
    let context = context.filter(|context| !context.is_empty());
    let files = files_for(explicit);
    let names = files.iter().map(|path| path.display().to_string()).collect::<Vec<_>>().join(" or ");
    if explicit.is_some() || files.iter().any(|path| path.exists()) {
        let config = config_of(read(explicit)?, context);
        return config.map_err(|problem| format!("cannot use {names}: {problem}"));
    }
    match context {
        Some(context) => Err(format!(
            "there is no kubeconfig at {names}, so there is no context {context:?}. Pass --kubeconfig"
        )),
        None if std::env::var_os("KUBERNETES_SERVICE_HOST").is_some() => {
            Config::incluster().map_err(|error| {
                let error = describe(&error);
                format!("cannot use the pod's service account: {error}. Check that its token is mounted")
            })
        }
        None => Err(format!(
            "there is no cluster to connect to: no kubeconfig at {names}, and this is not a pod. Pass --kubeconfig \
             or set KUBECONFIG, or try the operator on a local cluster with `cargo operator dev`"
        )),
    }
}

/// Reads the kubeconfig at `explicit`, or else merges the files that kubectl would merge.
pub fn read(explicit: Option<&Path>) -> Result<Kubeconfig, String> {
    let mut merged = Kubeconfig::default();
    // kubectl skips the files in `KUBECONFIG` that do not exist.
    for path in files_for(explicit).iter().filter(|path| explicit.is_some() || path.exists()) {
        let unreadable = |problem| format!("cannot read the kubeconfig {}: {problem}", path.display());
        let next = Kubeconfig::read_from(path)
            .map_err(|error| explain(&error))
            .and_then(normalized)
            .map_err(unreadable)?;
        merged = merged.merge(next).map_err(|error| unreadable(explain(&error)))?;
    }
    Ok(merged)
}

/// Builds the client configuration for `context`, or for the kubeconfig's current context if `context` is `None`.
///
/// kube's own loader is not used, because it refuses a `NO_PROXY` that ends in a comma, and sends loopback and plain
/// HTTP through `HTTPS_PROXY`.
pub fn config_of(kubeconfig: Kubeconfig, context: Option<&str>) -> Result<Config, String> {
    let Kubeconfig { current_context, contexts, clusters, auth_infos, .. } = kubeconfig;
    let known = contexts.iter().map(|context| context.name.as_str()).collect::<Vec<_>>().join(", ");
    let name = context.or(current_context.as_deref());
    let context =
        contexts.into_iter().find(|named| Some(&*named.name) == name).and_then(|named| named.context);
    let context = context.ok_or_else(|| match name {
        _ if known.is_empty() => "the kubeconfig has no context. Pass another with --kubeconfig".to_owned(),
        Some(name) => format!("the kubeconfig has no context {name:?}. Pass --context with one of: {known}"),
        None => format!("the kubeconfig has no current context. Pass --context with one of: {known}"),
    })?;
    let cluster =
        clusters.into_iter().find(|named| named.name == context.cluster).and_then(|named| named.cluster);
    let cluster = cluster
        .ok_or(format!("its context names the cluster {:?}, which it lacks. Add that", context.cluster))?;
    let user = auth_infos
        .into_iter()
        .find(|named| Some(&named.name) == context.user.as_ref())
        .and_then(|named| named.auth_info);

    let mut config = Config::new(url(cluster.server.as_deref().unwrap_or_default(), "`server`")?);
    config.default_namespace = context.namespace.unwrap_or("default".into());
    config.root_cert = authority_of(&cluster)?;
    config.accept_invalid_certs = cluster.insecure_skip_tls_verify.unwrap_or_default();
    config.disable_compression = cluster.disable_compression.unwrap_or_default();
    config.tls_server_name.clone_from(&cluster.tls_server_name);
    config.proxy_url = match &cluster.proxy_url {
        Some(proxy) => Some(url(proxy, "`proxy-url`")?),
        None => proxy_from_environment(&config.cluster_url)
            .map(|proxy| url(&proxy, "the proxy variable"))
            .transpose()?,
    };
    // Like kubectl, send no credential without TLS. Loopback is an exception, because nobody can eavesdrop there.
    if config.cluster_url.scheme_str() == Some("https")
        || (is_loopback(&config.cluster_url) && config.proxy_url.is_none())
    {
        config.auth_info = user.unwrap_or_default();
    }
    if let Some(plugin) = config.auth_info.exec.as_mut().filter(|plugin| plugin.provide_cluster_info) {
        plugin.cluster = Some((&cluster).try_into().map_err(|error| explain(&error))?);
    }
    Ok(config)
}

fn authority_of(cluster: &Cluster) -> Result<Option<Vec<Vec<u8>>>, String> {
    let pem = match (&cluster.certificate_authority_data, &cluster.certificate_authority) {
        (Some(data), _) => {
            BASE64_STANDARD.decode(data).map_err(|_| "`certificate-authority-data` is not base64")?
        }
        (None, Some(file)) => std::fs::read(file)
            .map_err(|error| format!("cannot read its certificate authority {file}: {error}"))?,
        (None, None) => return Ok(None),
    };
    let certificates = CertificateDer::pem_slice_iter(&pem).map(|found| found.map(|der| der.to_vec()));
    match certificates.collect::<Result<Vec<_>, _>>() {
        Ok(all) if !all.is_empty() => Ok(Some(all)),
        _ => Err("its certificate authority is not in PEM".into()),
    }
}

/// Removes empty strings and the whitespace in base64 data. kubectl treats an empty string as unset, and allows base64
/// to span lines.
pub(crate) fn normalized(kubeconfig: Kubeconfig) -> Result<Kubeconfig, String> {
    fn normalize(section: &mut Value) {
        let Some(fields) = section.as_object_mut() else { return };
        fields.retain(|name, value| value != "" || name == "cluster");
        for (_, value) in fields.iter_mut().filter(|(name, _)| name.ends_with("-data")) {
            *value = json!(value.as_str().map(|text| text.replace(char::is_whitespace, "")));
        }
    }
    let mut json = json!(kubeconfig);
    normalize(&mut json);
    for (list, section) in [("clusters", "cluster"), ("users", "user"), ("contexts", "context")] {
        let entries = json.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten();
        entries.filter_map(|named| named.get_mut(section)).for_each(normalize);
    }
    serde_json::from_value(json).map_err(|_| "it is not a valid kubeconfig".into())
}

/// Parses a URL. As in kubectl, a URL with no scheme is plain HTTP. The error does not quote the URL, which can hold a
/// password.
fn url(text: &str, field: &str) -> Result<Uri, String> {
    let url = if text.contains("://") { text.parse() } else { format!("http://{text}").parse() };
    let is_known = |url: &Uri| matches!(url.scheme_str(), Some("http" | "https" | "socks5" | "socks5h"));
    url.ok()
        .filter(is_known)
        .ok_or_else(|| format!("{field} is not a URL. Write one as in https://192.0.2.1:6443"))
}

/// Chooses the proxy as Go does: from the variable for the server's scheme, unless the server is on loopback or
/// `NO_PROXY` names it.
fn proxy_from_environment(server: &Uri) -> Option<String> {
    let variable = |name: String| {
        [name.to_uppercase(), name]
            .iter()
            .find_map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
    };
    let proxy = variable(format!("{}_proxy", server.scheme_str()?)).filter(|_| !is_loopback(server))?;
    let exceptions = variable("no_proxy".into()).unwrap_or_default();
    let usual_port = if server.scheme_str() == Some("https") { 443 } else { 80 };
    let port = format!(":{}", server.port_u16().unwrap_or(usual_port));
    let hosts = Vec::from_iter(
        exceptions.split(',').map(|entry| entry.trim().trim_start_matches("*.").trim_end_matches(&port)),
    );
    let matcher = Matcher::builder().all("http://any").no(hosts.join(",")).build_lossy();
    (!hosts.contains(&"*") && matcher.intercept(server).is_some()).then_some(proxy)
}

pub(crate) fn is_loopback(server: &Uri) -> bool {
    let host = server.host().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

fn files_for(explicit: Option<&Path>) -> Vec<PathBuf> {
    match (explicit, std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty())) {
        (Some(path), _) => vec![path.to_owned()],
        (None, Some(list)) => {
            std::env::split_paths(&list).filter(|path| !path.as_os_str().is_empty()).collect()
        }
        (None, None) => vec![std::env::home_dir().unwrap_or_else(|| "~".into()).join(".kube").join("config")],
    }
}

fn explain(error: &KubeconfigError) -> String {
    match error {
        KubeconfigError::ReadConfig(error, _) => error.to_string(),
        // The parser would quote the lines around the mistake, which can hold a token.
        KubeconfigError::Parse(error) => match error.location() {
            Some(location) => format!("it is not a valid kubeconfig at line {}", location.line()),
            None => "it is not a valid kubeconfig".to_owned(),
        },
        error => describe(error),
    }
}
