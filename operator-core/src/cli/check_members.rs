//! The part of `check` that tries each member cluster, with that member's own kubeconfig.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures::{StreamExt, future::join_all};
use tokio::time::timeout;

use super::check::cannot;
use crate::{
    cache::{Parser, WhenAbsent},
    client::Connector,
    member::{
        MemberConfig, MemberSource, Reachability,
        probe::{PROBE_TIMEOUT, probe},
    },
    operator::Operator,
    reflector::pages::Pages,
    runtime::failure::in_one_line,
    types::Need,
};

/// How long the source of members may take for its list, and each member for all its answers.
const TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct MembersReport {
    pub(super) text: String,
    pub(super) is_ok: bool,
}

pub(super) async fn run(operator: &Operator, home: &Connector, own_namespace: &str) -> MembersReport {
    if !operator.uses_members() {
        return MembersReport { text: String::new(), is_ok: true };
    }
    let usual = MemberSource::default();
    let source = operator.member_source.as_ref().unwrap_or(&usual);
    let listed = timeout(TIMEOUT, list(source, home, own_namespace)).await;
    let configs = match listed
        .unwrap_or_else(|_| Err(format!("their source has given no list in {TIMEOUT:?}")))
    {
        Ok(configs) if configs.is_empty() => {
            return MembersReport { text: "member clusters: there are none\n".into(), is_ok: true };
        }
        Ok(configs) => configs,
        Err(problem) => return MembersReport { text: format!("member clusters: {problem}\n"), is_ok: false },
    };
    let results = join_all(configs.iter().map(async |config| {
        let checked = timeout(TIMEOUT, check(operator, source, home, own_namespace, config)).await;
        checked.unwrap_or_else(|_| Err(vec![format!("it has not answered in {TIMEOUT:?}")]))
    }));
    let (results, mut text) = (results.await, "member clusters:\n".to_owned());
    for (config, result) in configs.iter().zip(&results) {
        let first =
            configs.iter().zip(&results).find(|(_, other)| *other == result).map(|(first, _)| &first.member);
        let lines = match (result, first.filter(|first| **first != config.member)) {
            (Ok(_), Some(first)) => vec![format!("ok, and the same cluster as {first}")],
            (Ok(_), None) => vec!["ok".into()],
            (Err(problems), _) => problems.clone(),
        };
        text.extend(lines.iter().map(|line| in_one_line(&format!("- {}: {line}", config.member)) + "\n"));
    }
    MembersReport { text, is_ok: results.iter().all(Result::is_ok) }
}

async fn list(
    source: &MemberSource,
    home: &Connector,
    own_namespace: &str,
) -> Result<Vec<MemberConfig>, String> {
    let Some(view) = source.view().transpose()? else {
        let lists = source
            .stream
            .as_ref()
            .map(|lists| std::mem::replace(&mut *lists.lock(), futures::stream::empty().boxed()));
        let first = futures::stream::iter(lists).flatten().next().await;
        return first.ok_or("their source has ended with no list".into());
    };
    let (api, secrets, parser, mut configs) =
        (home.client()?, Arc::new(view.source.clone()), Arc::new(Parser::new("")), Vec::new());
    for namespace in view.scopes(own_namespace, &BTreeSet::new()) {
        let mut pages = Pages::of(&api, &secrets, namespace.as_deref(), &parser);
        while let Some(records) =
            pages.next().await.map_err(|failure| cannot("list their Secrets", &failure))?
        {
            configs
                .extend(records.iter().filter_map(|secret| source.layout.member_in(secret, own_namespace)));
        }
    }
    Ok(configs)
}

/// Returns the UID of the member's cluster, or a sentence for each problem.
async fn check(
    operator: &Operator,
    source: &MemberSource,
    home: &Connector,
    own_namespace: &str,
    config: &MemberConfig,
) -> Result<Arc<str>, Vec<String>> {
    let (_, api) = config.connect(home, &operator.name, &source.allowed).map_err(|problem| [problem])?;
    let uid = match probe(&api, 2 * PROBE_TIMEOUT).await {
        Reachability::Reached(uid) => uid,
        Reachability::Unreachable(reason) | Reachability::Unauthorized(reason) => {
            return Err(vec![reason.to_string()]);
        }
    };
    let (declarations, mut problems) = (&operator.declarations, Vec::new());
    for kind in declarations.member_needs.iter().filter_map(Need::kind) {
        let line =
            format!("it does not serve {kind}, in the version {}. Install the CRD there", kind.version());
        let mut stores = declarations.member_catalog.policies_of(kind).peekable();
        let is_optional =
            stores.peek().is_some() && stores.all(|when_absent| when_absent == WhenAbsent::Empty);
        if !is_optional
            && !problems.contains(&line)
            && !api.discovers(kind).await.map_err(|failure| [cannot("list the kinds", &failure)])?
        {
            problems.push(line);
        }
    }
    let lacking = api.lacking(&operator.member_rights(own_namespace), None).await;
    let lacking = lacking.map_err(|failure| [cannot("ask for the rights", &failure)])?.lines();
    problems.extend(
        lacking
            .iter()
            .map(|right| format!("it does not allow {right}. Grant the roles that `rbac --member` prints")),
    );
    if problems.is_empty() { Ok(uid) } else { Err(problems) }
}
