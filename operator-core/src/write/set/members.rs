//! Finds the objects that a controller's sets have of one kind, through a watch or a list.

use std::sync::Arc;

use parking_lot::Mutex;

use super::inventory;
use crate::{
    cache::{GroupingId, OpenWatch, Origin},
    client::Failure,
    context::{AnyCx, ChildSource, Cx, SetAccess, SetKinds},
    events::ObjectRef,
    queue::ReadScope,
    reflector::pages::Pages,
    types::{ClusterError, ErrorKind, KindInfo, ObjectKey, ResourceName, Selectors, Source, View, marks},
};

/// Opens the watch of the controller's sets for `kind`, without waiting for its list. All owners share that watch.
pub(super) fn open(cx: &Cx, kind: &Arc<KindInfo>, owner_uid: &str) -> Arc<OpenWatch> {
    let selectors = Selectors::labelled(&[(marks::SET, &marks::set_of(cx.manager()))]);
    let view = View::of(Source { kind: kind.clone(), selectors, metadata_only: false });
    let watch = OpenWatch::of(cx.term().caches(), view, Origin::Set);
    cx.keep_open(&watch);
    cx.reader()
        .depend(watch.id, ReadScope::Indexed(GroupingId::BY_OWNER_LABEL, ObjectKey::new(None, owner_uid)));
    watch
}

/// Waits for the watch's first list in this term. A later failure of the watch is no error, since it lists again by
/// itself.
pub(super) async fn until_listed(watch: &OpenWatch) -> Result<(), ClusterError> {
    let store = watch.tried().await.map_err(|reason| ClusterError::new(ErrorKind::Stopped, &*reason))?;
    for informer in &store.informers {
        informer.until_relisted().await?;
    }
    match store.last_error() {
        _ if store.is_listed() => Ok(()),
        Some(error) => Err(error),
        None => Err(not_served(&store.kind.kind, &store.kind.api_version)),
    }
}

pub(super) fn not_served(kind: &str, api_version: &str) -> ClusterError {
    ClusterError::waiting(format_args!("the cluster to serve {kind} in {api_version}"))
}

/// What is known about the objects of a kind in an owner's inventory.
pub(super) enum Remains {
    Found(Arc<KindInfo>, ChildSource),
    /// The kind is not served, so it has no objects.
    None,
    /// The operator may not look. That has been reported.
    Unknown,
}

/// Finds the objects of a kind that only the inventory names.
pub(super) async fn remains_of(
    cx: &Cx,
    stated: &SetKinds,
    owner: &ObjectRef,
    resource: &ResourceName,
) -> Result<Remains, ClusterError> {
    let Some(access) = stated.access_to(resource.resource()) else {
        let reason = "no `OwnedSet` field states that kind. Add it to `retired`";
        inventory::report_leftovers(cx, owner, resource, reason);
        return Ok(Remains::Unknown);
    };
    // The second try asks discovery again, since the version that it named before may no longer be served.
    for is_retry in [false, true] {
        let is_it = |kind: &KindInfo| kind.resource() == resource.resource();
        let Some(kind) = discover(cx, &resource.group, None, is_it, is_retry).await? else {
            return Ok(Remains::None);
        };
        let source = match access {
            SetAccess::Watch => {
                let watch = open(cx, &kind, &owner.uid);
                until_listed(&watch).await.map(|()| ChildSource::Opened(watch))
            }
            SetAccess::List => list(cx, &kind, &owner.uid).await,
        };
        match source {
            Ok(source) => return Ok(Remains::Found(kind, source)),
            // A member that refuses has not been given up, so the owner waits for it.
            Err(error) if error.code == Some(403) && (cx.visit().is_none() || access == SetAccess::List) => {
                inventory::report_leftovers(
                    cx,
                    owner,
                    resource,
                    "the operator's role does not let it list them",
                );
                return Ok(Remains::Unknown);
            }
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Waiting) => {}
            Err(error) => return Err(error),
        }
    }
    let reason = "discovery names it, but it is not served";
    Err(ClusterError::cannot(ErrorKind::Unavailable, format_args!("list {resource}"), reason))
}

async fn list(cx: &Cx, kind: &Arc<KindInfo>, owner_uid: &str) -> Result<ChildSource, ClusterError> {
    let (caches, set) = (cx.term().caches(), marks::set_of(cx.manager()));
    let selectors = Selectors::labelled(&[(marks::SET, &set), (marks::OWNER_UID, owner_uid)]);
    let source = Arc::new(Source { kind: kind.clone(), selectors, metadata_only: false });
    let (parser, mut children) = (caches.parser_of(kind), Vec::new());
    for namespace in View::of((*source).clone()).scopes(&caches.namespaces.own, &caches.namespaces.watched) {
        let mut pages = Pages::of(cx.api(), &source, namespace.as_deref(), &parser);
        while let Some(records) =
            pages.next().await.map_err(|failure| failure.to_error(format_args!("list {kind}"), kind))?
        {
            children.extend(records);
        }
    }
    Ok(ChildSource::Listed(Mutex::new(children)))
}

/// The first kind of `group` that `is_wanted`, at `api_version` if one is given. What discovery has answered is kept
/// for the term, and is asked for again only if it lacks the kind or `is_outdated`.
pub(super) async fn discover(
    cx: &Cx,
    group: &str,
    api_version: Option<&str>,
    is_wanted: impl Fn(&KindInfo) -> bool,
    is_outdated: bool,
) -> Result<Option<Arc<KindInfo>>, ClusterError> {
    let has_version = |version: &str| api_version.is_none_or(|wanted| wanted == version);
    let is_asked_about = |kind: &KindInfo| kind.group == group && has_version(&kind.api_version);
    let find = || {
        let memory = cx.term().memory();
        memory.discovered.iter().find(|kind| is_asked_about(kind) && is_wanted(kind)).cloned()
    };
    if let Some(kind) = find().filter(|_| !is_outdated) {
        return Ok(Some(kind));
    }
    let kinds = cx.api().kinds_in(group, has_version).await.map_err(|failure: Failure| {
        let about = KindInfo::new(api_version.unwrap_or("v1"), "", "", false);
        failure.to_error(format_args!("discover the kinds of the API group {group:?}"), &about)
    })?;
    {
        let mut memory = cx.term().memory();
        memory.discovered.retain(|kind| !is_asked_about(kind));
        memory.discovered.extend(kinds);
    }
    Ok(find())
}
