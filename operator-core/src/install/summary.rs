//! What each controller runs on, reads and writes: as JSON, as text and as a Mermaid graph.

use std::{
    collections::BTreeSet,
    fmt::{self, Write},
};

use serde::Serialize;

use crate::types::{Action, KindInfo, Need, Verb, View};

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Summary {
    pub(crate) name: String,
    pub(crate) crds: Vec<String>,
    /// Each as in `passwords.example.com, between v1alpha1 and v1`.
    pub(crate) conversions: Vec<String>,
    /// The name of the operator's Lease, if there is an election.
    pub(crate) lock: Option<String>,
    pub(crate) controllers: Vec<ControllerSummary>,
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ControllerSummary {
    name: &'static str,
    #[serde(flatten)]
    place: ControllerPlace,
    hooks: Vec<HookSummary>,
    reads: Vec<Use>,
    writes: Vec<Use>,
}

/// Where a controller runs.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ControllerPlace {
    pub(crate) every_replica: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) sharded: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) each_member: bool,
}

#[derive(Clone, Serialize)]
pub(crate) struct HookSummary {
    /// The attribute, such as `reconcile`.
    pub(crate) hook: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) kind: Option<String>,
    /// The name of the finalizer, task or webhook.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) name: Option<String>,
}

impl HookSummary {
    pub(crate) fn is_webhook(&self) -> bool {
        matches!(self.hook, "validate" | "mutate")
    }
}

/// One way of reading or writing a kind.
#[derive(Clone, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
struct Use {
    /// `*` for kinds that are chosen at run time.
    kind: String,
    /// The resource, as kubectl names it.
    resource: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    subresource: Option<String>,
    #[serde(serialize_with = "as_words")]
    verbs: BTreeSet<Verb>,
    /// The selectors and namespaces that restrict this use, in words.
    #[serde(skip_serializing_if = "Option::is_none")]
    only: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    in_members: bool,
}

fn as_words<S: serde::Serializer>(verbs: &BTreeSet<Verb>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(verbs.iter().map(Verb::to_string))
}

impl ControllerSummary {
    /// `needs` are those at home, and those in each member cluster.
    pub(crate) fn new(
        name: &'static str,
        place: ControllerPlace,
        hooks: Vec<HookSummary>,
        needs: (&[Need], &[Need]),
    ) -> Self {
        let [mut summary, remote] = [needs.0, needs.1].map(|needs| Self::in_one_cluster(name, place, needs));
        let in_members = |used| Use { in_members: true, ..used };
        summary.reads.extend(remote.reads.into_iter().map(in_members));
        summary.writes.extend(remote.writes.into_iter().map(in_members));
        Self { hooks, ..summary }
    }

    fn in_one_cluster(name: &'static str, place: ControllerPlace, needs: &[Need]) -> Self {
        let mut summary = Self { name, place, hooks: Vec::new(), reads: Vec::new(), writes: Vec::new() };
        let watching = Action::on_object(&[Verb::List, Verb::Watch]);
        for need in needs {
            match need {
                Need::Watch(view) => summary.add(Use::of_view(view), &watching),
                // This right is needed only to set an owner reference on a child. Nothing is written to the
                // subresource.
                Need::Within(_, action) if action.subresource.as_deref() == Some("finalizers") => {}
                Need::Within(view, action) | Need::Narrowed(view, action) => {
                    summary.add(Use::of_view(view), action)
                }
                Need::OnRead(kind, action) | Need::Anywhere(kind, action) => {
                    summary.add(Use::of(kind), action)
                }
                Need::AnyKindIn(group) => {
                    let resource = if group == "*" { "*".into() } else { format!("*.{group}") };
                    summary.add(Use { kind: resource.clone(), resource, ..Use::default() }, &watching)
                }
                Need::Named(name, verbs) => {
                    let target = Use { kind: name.to_string(), resource: name.to_string(), ..Use::default() };
                    summary.add(target, &Action::on_object(verbs))
                }
                Need::Events => {
                    let events = Use::of(&KindInfo::of::<k8s_openapi::api::core::v1::Event>());
                    summary.add(events, &Action::on_object(&[Verb::Create, Verb::Patch]));
                }
            }
        }
        // A write comes with a `get`. Do not list that `get` as a read if the kind is watched anyway.
        let is_get = |read: &Use| read.verbs == [Verb::Get].into();
        let watches = summary.reads.iter().filter(|read| !is_get(read));
        let cached = Vec::from_iter(watches.map(|read| read.resource.clone()));
        summary
            .reads
            .retain(|read| !is_get(read) || read.subresource.is_some() || !cached.contains(&read.resource));
        summary
    }

    fn add(&mut self, target: Use, action: &Action) {
        for verb in &action.verbs {
            let uses = if verb.is_read() { &mut self.reads } else { &mut self.writes };
            let new = Use { subresource: action.subresource.clone(), ..target.clone() };
            match uses.iter_mut().find(|known| Use { verbs: BTreeSet::new(), ..(*known).clone() } == new) {
                Some(known) => drop(known.verbs.insert(*verb)),
                None => uses.push(Use { verbs: [*verb].into(), ..new }),
            }
        }
    }
}

impl Use {
    fn of(kind: &KindInfo) -> Self {
        Self { kind: kind.kind.to_string(), resource: kind.to_string(), ..Self::default() }
    }

    fn of_view(view: &View) -> Self {
        Self { only: view.narrowing(), ..Self::of(&view.source.kind) }
    }

    fn title(&self) -> String {
        let kind = if self.kind == "*" { "kinds chosen at run time" } else { &self.kind };
        format!("{kind}{}", if self.in_members { " in members" } else { "" })
    }

    fn action(&self) -> String {
        Vec::from_iter(self.verbs.iter().map(Verb::to_string)).join(", ")
            + &self.subresource.as_ref().map(|part| format!(" {part}")).unwrap_or_default()
    }
}

impl Summary {
    pub(crate) fn as_mermaid(&self) -> Result<String, fmt::Error> {
        let (mut text, mut resources) = ("flowchart LR\n".to_owned(), Vec::new());
        for (number, controller) in self.controllers.iter().enumerate() {
            writeln!(text, "  c{number}[[\"{}\"]]", controller.name)?;
            let reads = controller.reads.iter().map(|read| (read, true));
            for (used, is_read) in reads.chain(controller.writes.iter().map(|write| (write, false))) {
                let resource = (&used.resource, used.in_members);
                if !resources.contains(&resource) {
                    writeln!(text, "  k{}([\"{}\"])", resources.len(), used.title())?;
                    resources.push(resource);
                }
                let kind = resources.iter().position(|known| *known == resource).unwrap_or_default();
                let hooks = controller
                    .hooks
                    .iter()
                    .filter(|hook| !hook.is_webhook() && hook.kind.as_ref() == Some(&used.kind));
                match Vec::from_iter(hooks.map(|hook| hook.hook)).join(", ") {
                    _ if !is_read => writeln!(
                        text,
                        "  c{number} -->|\"{}\"| k{kind}",
                        used.action().replace('"', "#quot;")
                    ),
                    hooks if hooks.is_empty() => writeln!(text, "  k{kind} -.-> c{number}"),
                    hooks => writeln!(text, "  k{kind} ==>|\"{hooks}\"| c{number}"),
                }?;
            }
            for hook in controller.hooks.iter().filter(|hook| hook.is_webhook()) {
                let (kind, name) =
                    (hook.kind.as_deref().unwrap_or_default(), hook.name.as_deref().unwrap_or_default());
                writeln!(text, "  w{kind}[/\"writes of {kind}\"/] ==>|\"{} {name}\"| c{number}", hook.hook)?;
            }
        }
        Ok(text)
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "operator {}", self.name)?;
        section(f, "CRDs", self.crds.iter().cloned())?;
        section(f, "convert", self.conversions.iter().cloned())?;
        section(f, "lock", self.lock.iter().map(|name| format!("Lease {name}")))?;
        for ControllerSummary { name, place, hooks, reads, writes } in &self.controllers {
            let places = [
                (place.every_replica, ", on every replica"),
                (place.sharded, ", sharded"),
                (place.each_member, ", in each member"),
            ];
            let place = String::from_iter(places.iter().filter(|(holds, _)| *holds).map(|(_, words)| *words));
            writeln!(f, "\ncontroller {name}{place}")?;
            let hook = |HookSummary { hook, kind, name }: &HookSummary| {
                kind.iter().chain(name).fold((*hook).to_owned(), |line, part| format!("{line} {part}"))
            };
            let line = |used: &Use| {
                let only = used.only.as_ref().map(|only| format!(" ({only})")).unwrap_or_default();
                format!("{}{only}: {}", used.title(), used.action())
            };
            section(f, "hooks", hooks.iter().map(hook))?;
            section(f, "reads", reads.iter().map(line))?;
            section(f, "writes", writes.iter().map(line))?;
        }
        Ok(())
    }
}

fn section(
    f: &mut fmt::Formatter<'_>,
    mut title: &str,
    mut lines: impl Iterator<Item = String>,
) -> fmt::Result {
    lines.try_for_each(|line| writeln!(f, "  {:8}{line}", std::mem::take(&mut title)))
}
