//! The settings of an [`Operator`] for its member clusters.

use std::sync::Arc;

use futures::StreamExt;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::Operator;
use crate::{
    cache::Namespaces,
    env::Env,
    install::Rights,
    member::{MemberFeed, MemberSource, probe},
    runtime::members::MemberSetup,
    types::Need,
};

impl Operator {
    /// Where to find the member clusters, for the controllers that have a [`Members`](crate::Members) field or
    /// `each_member`. The default is [`MemberSource::secrets`].
    pub fn members(self, source: MemberSource) -> Self {
        Self { member_source: Some(source), ..self }
    }

    pub(crate) fn uses_members(&self) -> bool {
        self.specs.iter().any(|spec| spec.uses_members)
    }

    pub(super) fn member_problems(&self) -> Vec<String> {
        let in_each = self.specs.iter().find(|spec| spec.in_each_member.is_some());
        let source = self.member_source.as_ref();
        let problems = [
            source.filter(|_| !self.uses_members()).map(|_| {
                "no controller uses member clusters. Give one a `Members` field or `each_member`, or remove `Operator::members`".into()
            }),
            source.and_then(|source| source.view()?.err()).map(|problem| format!("cannot watch the members' Secrets: {problem}")),
            in_each.filter(|_| self.selector().is_some()).map(|spec| {
                format!("--watch-namespace-selector cannot be used: the controller `{}` runs in each member. Use --watch-namespace", spec.name)
            }),
        ];
        problems.into_iter().flatten().collect()
    }

    /// What the members' Secrets need at home.
    pub(super) fn member_source_need(&self) -> Option<Need> {
        let view =
            self.member_source.as_ref().map_or_else(|| MemberSource::default().view(), MemberSource::view);
        view.filter(|_| self.uses_members())?.ok().map(Need::Watch)
    }

    /// The rights that the operator needs in each member.
    pub(crate) fn member_rights(&self, own_namespace: &str) -> Rights {
        let namespaces = Namespaces { own: own_namespace.into(), watched: self.watched.clone() };
        Rights::of(&[&self.declarations.member_needs[..], &[probe::need()]].concat(), &namespaces, None)
    }

    /// Starts the source of members. Keep the task, which a source of the user's own needs.
    pub(super) fn start_members(
        &mut self,
        env: &Env,
    ) -> Option<(Arc<MemberSetup>, Option<AbortOnDropHandle<()>>)> {
        if !self.uses_members() {
            return None;
        }
        let (mut source, declarations) =
            (self.member_source.take().unwrap_or_default(), &mut self.declarations);
        let (feed, task) = match source.stream.take() {
            Some(lists) => {
                let (newest, receiver) = watch::channel(None);
                let follow = async move {
                    let mut lists = lists.into_inner();
                    while let Some(list) = lists.next().await {
                        newest.send_replace(Some(list));
                    }
                    // A channel that is closed would not give its last value to a later term.
                    std::future::pending::<()>().await;
                };
                (MemberFeed::Lists(receiver), Some(env.spawn_supervised("lists the member clusters", follow)))
            }
            None => (
                MemberFeed::Secrets(
                    declarations.catalog.store_of_records(source.view()?.ok()?),
                    source.layout,
                ),
                None,
            ),
        };
        let mut catalog = std::mem::take(&mut declarations.member_catalog);
        declarations.member_needs.iter().filter_map(Need::kind).for_each(|kind| catalog.note_use(kind));
        let rate_limit = (self.kube_api_qps, self.kube_api_burst);
        Some((Arc::new(MemberSetup { feed, allowed: source.allowed, catalog, rate_limit }), task))
    }
}
