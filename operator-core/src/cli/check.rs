//! `check`: asks a cluster for the kinds and the rights that an operator needs. It changes nothing.

use super::{check_crds, check_members, connect, flags::StandardFlags, print};
use crate::{
    client::{ApiClient, Call, Failure, READ_TIMEOUT, Request},
    observe::review::Account,
    operator::Operator,
    types::{KindInfo, ObjectKey},
    webhook::CertificateTarget,
};

/// Checks the rights of `account`, or of the kubeconfig's user if `account` is `None`. Fails if anything required is
/// missing.
pub(super) async fn run(
    operator: &Operator,
    flags: &StandardFlags,
    account: Option<Account<'_>>,
) -> Result<(), String> {
    let (name, connector) = (&operator.name, connect(operator, flags).await?);
    let api = connector.client()?;
    let namespace =
        account.map_or(operator.namespace_or(connector.default_namespace()), |(namespace, _)| namespace);
    let user = match account {
        Some((namespace, name)) => format!("the ServiceAccount {namespace}/{name}"),
        None => api.own_name().await.unwrap_or_else(|_| "the user of the kubeconfig".into()),
    };
    let mut text =
        format!("checked {} for {user}, with the lock in the namespace {namespace}\n", connector.server());

    let Absent { required, optional, configurations } = absent_kinds(operator, &api, namespace)
        .await
        .map_err(|failure| cannot("list the kinds", &failure))?;
    let rights = operator.rights(namespace);
    let lacking =
        api.lacking(&rights, account).await.map_err(|failure| cannot("ask for the rights", &failure))?;
    let crds = check_crds::run(operator, &api, namespace).await;
    text += &crds.text;
    let sections = [
        ("optional kinds that are not served".to_owned(), &optional),
        (format!("missing kinds (`{name} crds` prints the CRDs that are its own)"), &required),
        (format!("missing webhook configurations (`{name} manifests` prints them)"), &configurations),
        (
            format!(
                "missing rights (`{name} rbac --namespace {namespace}` prints the roles, given the same flags)"
            ),
            &lacking.lines(),
        ),
    ];
    for (title, lines) in sections.iter().filter(|(_, lines)| !lines.is_empty()) {
        text += &format!("{title}:\n- {}\n", lines.join("\n- "));
    }
    let members = check_members::run(operator, &connector, namespace).await;
    text += &members.text;
    if !required.is_empty() || !configurations.is_empty() || !lacking.each().is_empty() {
        print(&text)?;
        return Err(format!("{name} cannot do its work there"));
    } else if crds.is_unsafe {
        print(&text)?;
        return Err(format!("an upgrade to this version of {name} may hurt stored objects"));
    } else if !members.is_ok {
        print(&text)?;
        return Err(format!("{name} cannot do its work in every member cluster"));
    }
    text += &format!("ok: the kinds and all {} rights are there\n", rights.each().len());
    if account.is_none() && !user.starts_with("system:serviceaccount:") {
        text += "These were your own rights. For those of its pods, pass --service-account\n";
    }
    print(&text)
}

#[derive(Default)]
struct Absent {
    required: Vec<String>,
    optional: Vec<String>,
    configurations: Vec<String>,
}

async fn absent_kinds(operator: &Operator, api: &ApiClient, namespace: &str) -> Result<Absent, Failure> {
    let mut absent = Absent::default();
    let used = operator.kinds();
    for kind in &used {
        let served = api.resources_in(&kind.api_version).await?;
        let title = format!("{kind}, in the version {}", kind.version());
        let mut needs = operator.declarations.needs.iter();
        if !served.contains(&kind.plural) {
            let is_optional = operator.caches(kind, false) && !operator.caches(kind, true);
            if is_optional { &mut absent.optional } else { &mut absent.required }.push(title);
        } else if needs.any(|need| need.kind() == Some(kind) && need.subresource() == Some("status"))
            && !served.contains(&format!("{}/status", kind.plural))
        {
            absent.required.push(format!("the status subresource of {title}"));
        }
    }
    for crd in operator.crds.iter().map(|crd| &crd.spec) {
        let (group, plural) = (&crd.group, &crd.names.plural);
        let conversions =
            operator.declarations.webhooks.conversions.iter().filter(|conversion| {
                (&conversion.stored.group, &conversion.stored.plural) == (group, plural)
            });
        let versions = crd.versions.iter().chain(conversions.flat_map(|conversion| &conversion.versions));
        for version in versions.filter(|version| version.served).map(|version| &version.name) {
            let api_version = format!("{group}/{version}");
            let is_used = used.iter().any(|kind| (&kind.api_version, &kind.plural) == (&api_version, plural));
            if !is_used && !api.resources_in(&api_version).await?.contains(plural) {
                absent.required.push(format!("{plural}.{group}, in the version {version}"));
            }
        }
    }
    for CertificateTarget { kind, name, .. } in
        operator.declarations.webhooks.bundle_targets(&operator.endpoint(namespace))
    {
        let request = Request::new(Call::Get, &kind, &ObjectKey::new(None, &name));
        // Ignore a 403 here. The missing right to read the object is reported with the other rights.
        if api.send(&request, READ_TIMEOUT).await.is_err_and(|failure| failure.is_missing_object())
            && kind.plural != "customresourcedefinitions"
        {
            absent.configurations.push(format!("{} {name}", kind.kind));
        }
    }
    Ok(absent)
}

pub(super) fn cannot(action: &str, failure: &Failure) -> String {
    let review = KindInfo::of::<k8s_openapi::api::authorization::v1::SubjectAccessReview>();
    match failure.code() {
        Some(403) => {
            format!("cannot {action}: you may not. Run it as an administrator, or as the operator itself")
        }
        _ => failure.to_error(action, &review).to_string(),
    }
}
