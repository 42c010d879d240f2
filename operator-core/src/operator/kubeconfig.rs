//! Finding the cluster: as kubectl does, and then as a pod does.

use std::path::{Path, PathBuf};

use kube::{
    Config,
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
};

use crate::vocabulary::error::describe;

pub(super) async fn load(explicit: Option<&Path>, context: Option<&str>) -> Result<Config, String> {
    let context = context.filter(|context| !context.is_empty());
    let candidates = explicit.map_or_else(usual_paths, |path| vec![path.to_owned()]);
    let mut merged: Option<Kubeconfig> = None;
    // kubectl passes over the files of `KUBECONFIG` that do not exist.
    for path in candidates.iter().filter(|path| explicit.is_some() || path.exists()) {
        let unreadable =
            |error| format!("cannot read the kubeconfig {}: {}", path.display(), explain(&error));
        let next = Kubeconfig::read_from(path).map_err(unreadable)?;
        merged = Some(merged.unwrap_or_default().merge(next).map_err(unreadable)?);
    }
    let Some(kubeconfig) = merged else {
        let looked =
            candidates.iter().map(|path| path.display().to_string()).collect::<Vec<_>>().join(" or ");
        return match context {
            Some(context) => Err(format!(
                "there is no kubeconfig at {looked}, so there is no context {context:?}. Pass --kubeconfig"
            )),
            None if std::env::var_os("KUBERNETES_SERVICE_HOST").is_some() => {
                Config::incluster().map_err(|error| {
                    format!(
                        "cannot use the pod's service account: {}. Check that its token is mounted",
                        describe(&error)
                    )
                })
            }
            None => Err(format!(
                "there is no cluster to connect to: no kubeconfig at {looked}, and this is not a pod. Pass --kubeconfig \
                 or set KUBECONFIG, or try the operator on a local cluster with `cargo operator dev`"
            )),
        };
    };
    let contexts =
        kubeconfig.contexts.iter().map(|context| context.name.as_str()).collect::<Vec<_>>().join(", ");
    let options = KubeConfigOptions { context: context.map(str::to_owned), ..KubeConfigOptions::default() };
    Config::from_custom_kubeconfig(kubeconfig, &options).await.map_err(|error| match error {
        KubeconfigError::CurrentContextNotSet | KubeconfigError::LoadContext(_) if contexts.is_empty() => {
            "the kubeconfig has no context. Pass another with --kubeconfig".to_owned()
        }
        KubeconfigError::CurrentContextNotSet => {
            format!("the kubeconfig has no current context. Pass --context with one of: {contexts}")
        }
        KubeconfigError::LoadContext(name) => {
            format!("the kubeconfig has no context {name:?}. Pass --context with one of: {contexts}")
        }
        error => format!("cannot use the kubeconfig: {}", explain(&error)),
    })
}

fn usual_paths() -> Vec<PathBuf> {
    match std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
        Some(list) => std::env::split_paths(&list).filter(|path| !path.as_os_str().is_empty()).collect(),
        None => vec![std::env::home_dir().unwrap_or_else(|| "~".into()).join(".kube").join("config")],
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
