//! The objects that a hook passes to an `OwnedSet`.

use std::fmt;

use serde::Serialize;
use serde_json::Value;

use crate::{
    manifest::{self, Document},
    types::ClusterError,
    write::set::resolve::{Rendered, refusal},
};

/// Text beyond this size is refused before it is parsed. The largest add-ons in use have about a tenth of that.
const MAX_TEXT: usize = 64 << 20;

/// Objects of any kinds for an [`OwnedSet`](crate::OwnedSet), from YAML, from Rust values or from both.
///
/// A mistake in any of them is reported when the set is applied, and then nothing is applied. A string converts into
/// this type, so YAML from a single source can be passed as it is.
///
/// ```
/// use k8s_openapi::api::core::v1::ConfigMap;
/// use operator_core::Manifests;
///
/// fn manifests(rendered: &str, settings: &ConfigMap) -> Manifests {
///     Manifests::new().yaml("the chart", rendered).object(settings)
/// }
/// ```
#[derive(Default)]
#[must_use]
pub struct Manifests {
    objects: Vec<Rendered>,
    /// The first mistake.
    mistake: Option<String>,
    may_be_empty: bool,
}

impl Manifests {
    /// Starts with no objects. If there are still none when the set is applied, that is an error, because a template
    /// that renders nothing by mistake would otherwise have every object pruned.
    pub fn new() -> Self {
        Self::default()
    }

    /// Starts with no objects, and says that an empty set is meant. Applying that prunes all the set's objects.
    pub fn none() -> Self {
        Self { may_be_empty: true, ..Self::default() }
    }

    /// Adds the objects in `text`, which is YAML or JSON as `kubectl apply` takes it, of up to 64 MiB. Errors call the
    /// text `name`. A text with no object is an error, unless this began as [`none`](Self::none).
    pub fn yaml(mut self, name: &str, text: impl AsRef<str>) -> Self {
        let (text, may_be_empty) = (text.as_ref(), self.may_be_empty);
        let parsed = match text.len() {
            ..=MAX_TEXT => manifest::parse(text).map_err(|error| format!("{name}, {error}")),
            _ => Err(format!("{name} is larger than {} MiB. Split it", MAX_TEXT >> 20)),
        };
        match parsed {
            Ok(documents) if documents.is_empty() && !may_be_empty => {
                self.mistake.get_or_insert(format!("{name} has no objects. {IF_MEANT}"));
            }
            Ok(documents) => self.objects.extend(documents.into_iter().map(|Document { line, object }| {
                Rendered { origin: format!("the document at line {line} of {name}"), object }
            })),
            Err(mistake) => _ = self.mistake.get_or_insert(mistake),
        }
        self
    }

    /// Adds one object, which must serialize with its `apiVersion` and `kind`.
    pub fn object(mut self, object: &impl Serialize) -> Self {
        let origin = format!("object number {}", self.objects.len() + 1);
        match serde_json::to_value(object) {
            Ok(object) if ["apiVersion", "kind"].iter().all(|name| object[name].is_string()) => {
                self.objects.push(Rendered { origin, object });
            }
            _ => {
                _ = self
                    .mistake
                    .get_or_insert(format!("{origin} does not serialize with an `apiVersion` and a `kind`"))
            }
        }
        self
    }

    /// Lets `edit` change each object that has been added so far, for example to set an image or to remove a field.
    pub fn edit(mut self, mut edit: impl FnMut(&mut Value)) -> Self {
        self.objects.iter_mut().for_each(|rendered| edit(&mut rendered.object));
        self
    }

    pub(super) fn checked(self) -> Result<Vec<Rendered>, ClusterError> {
        match self.mistake {
            Some(mistake) => Err(refusal(mistake)),
            None if self.objects.is_empty() && !self.may_be_empty => {
                Err(refusal(format_args!("it has no objects. {IF_MEANT}")))
            }
            None => Ok(self.objects),
        }
    }
}

const IF_MEANT: &str = "If that is meant, start from `Manifests::none()`";

impl From<&str> for Manifests {
    fn from(text: &str) -> Self {
        Self::new().yaml("the YAML", text)
    }
}

impl From<&String> for Manifests {
    fn from(text: &String) -> Self {
        text.as_str().into()
    }
}

impl From<String> for Manifests {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

/// Leaves out the objects, which could be Secrets.
impl fmt::Debug for Manifests {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Manifests").field("len", &self.objects.len()).finish_non_exhaustive()
    }
}
