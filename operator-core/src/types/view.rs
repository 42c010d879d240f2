//! Which objects a cache holds. A [`Selection`] is what the user wrote, a [`View`] is its validated form, and a
//! [`Source`] is what a watch requests from the server.

use std::{collections::BTreeSet, fmt, sync::Arc};

use super::{kind::KindInfo, names, selectors::Selectors};

/// The selectors and namespaces of a cache, as the user wrote them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Selection {
    pub(crate) labels: String,
    pub(crate) fields: String,
    pub(crate) namespaces: Option<BTreeSet<String>>,
    pub(crate) own_namespace: bool,
}

/// The builder methods of a type that has a `selection`.
macro_rules! selection_options {
    () => {
        /// Selects only objects with these labels, as in `tier=web,stage in (a,b),!legacy`.
        pub fn labels(mut self, selector: impl Into<String>) -> Self {
            self.selection.labels = selector.into();
            self
        }

        /// Selects only objects with these field values, as in `spec.nodeName=a`. Each kind supports only a few fields.
        pub fn fields(mut self, selector: impl Into<String>) -> Self {
            self.selection.fields = selector.into();
            self
        }

        $crate::types::view::namespace_options!();
    };
}
pub(crate) use selection_options;

/// The builder methods that choose namespaces, for a type that has a `selection`.
macro_rules! namespace_options {
    () => {
        /// Selects only objects in these namespaces, regardless of `--watch-namespace`.
        pub fn namespaces(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
            self.selection.namespaces = Some(names.into_iter().map(Into::into).collect());
            self
        }

        /// Selects only objects in the operator's own namespace, and in any namespaces that were passed to
        /// `namespaces`.
        pub fn own_namespace(mut self) -> Self {
            self.selection.own_namespace = true;
            self
        }
    };
}
pub(crate) use namespace_options;

/// What a list or a watch requests, apart from the namespace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Source {
    pub(crate) kind: Arc<KindInfo>,
    pub(crate) selectors: Selectors,
    pub(crate) metadata_only: bool,
}

impl Source {
    pub(crate) fn named(kind: Arc<KindInfo>, name: &str) -> Self {
        Self { kind, selectors: Selectors::named(name), metadata_only: false }
    }

    /// Whether a watch of this source delivers everything that `other` needs, and no other object.
    pub(crate) fn serves(&self, other: &Self) -> bool {
        self.kind == other.kind
            && self.selectors == other.selectors
            && (other.metadata_only || !self.metadata_only)
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.kind)?;
        if self.selectors.is_empty() { Ok(()) } else { write!(f, " ({})", self.selectors) }
    }
}

/// A checked [`Selection`] of one kind.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct View {
    pub(crate) source: Source,
    namespaces: BTreeSet<String>,
    own_namespace: bool,
}

impl View {
    pub(crate) fn new(
        kind: Arc<KindInfo>,
        metadata_only: bool,
        selection: &Selection,
    ) -> Result<Self, String> {
        let Selection { labels, fields, namespaces, own_namespace } = selection.clone();
        if !kind.namespaced && (own_namespace || namespaces.is_some()) {
            return Err("the kind is cluster-scoped. Remove the namespaces".into());
        }
        if namespaces.as_ref().is_some_and(BTreeSet::is_empty) && !own_namespace {
            return Err("the list of namespaces is empty. Name one, or leave the list out".into());
        }
        if let Some(name) = namespaces.iter().flatten().find(|name| !names::is_label(name)) {
            return Err(format!("a namespace cannot be called {name:?}. {}", names::LABEL_RULE));
        }
        let source = Source { kind, selectors: Selectors::parse(&labels, &fields)?, metadata_only };
        Ok(Self { source, namespaces: namespaces.unwrap_or_default(), own_namespace })
    }

    /// A view of `source` in every namespace that the operator watches.
    pub(crate) fn of(source: Source) -> Self {
        Self { source, namespaces: BTreeSet::new(), own_namespace: false }
    }

    pub(crate) fn in_own_namespace(source: Source) -> Self {
        Self { own_namespace: true, ..Self::of(source) }
    }

    /// A view of one object. If the kind is namespaced, the object is in the operator's own namespace.
    pub(crate) fn named(kind: Arc<KindInfo>, name: &str) -> Self {
        Self { own_namespace: kind.namespaced, ..Self::of(Source::named(kind, name)) }
    }

    /// Describes the view's selectors and namespaces in words, or returns `None` if the view has neither.
    pub(crate) fn narrowing(&self) -> Option<String> {
        let own = self.own_namespace.then_some("its own namespace");
        let places = Vec::from_iter(self.namespaces.iter().map(String::as_str).chain(own));
        let selectors = &self.source.selectors;
        let parts = [
            (!selectors.is_empty()).then(|| selectors.to_string()),
            (!places.is_empty()).then(|| format!("in {}", places.join(" and "))),
        ];
        parts.into_iter().flatten().reduce(|first, second| format!("{first}, {second}"))
    }

    /// Whether the view covers the namespaces that the operator watches, and names none of its own.
    pub(crate) fn follows_the_operator(&self) -> bool {
        self.source.kind.namespaced && self.namespaces.is_empty() && !self.own_namespace
    }

    /// The namespace of each watch that the view needs. A single `None` means one watch of all namespaces.
    pub(crate) fn scopes(&self, own: &str, watched: &BTreeSet<String>) -> Vec<Option<Arc<str>>> {
        let mut names = self.namespaces.clone();
        names.extend(self.own_namespace.then(|| own.to_owned()));
        let names = if names.is_empty() && self.source.kind.namespaced { watched } else { &names };
        if names.is_empty() {
            vec![None]
        } else {
            names.iter().map(|name| Some(name.as_str().into())).collect()
        }
    }
}
