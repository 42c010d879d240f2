//! The handle for Kubernetes Events.

use kube::{Resource, ResourceExt};

use crate::{
    context::{AnyCx, LiveCx, Place},
    declare::{Fields, Handle, NoOptions},
    events::{EventKey, ObjectRef},
    telemetry::RunEvent,
    types::{AsObject, Kind, KindInfo, Need, ObjectKey, Seal},
};

/// Records Events, which `kubectl describe` shows.
///
/// Events are sent in the background, so they never fail or delay a hook, and may be dropped. A repeated Event raises
/// the count of the first. An object gets a burst of 25 new Events, and then one every five minutes. A note is cut to 1
/// kB.
///
/// ```
/// use k8s_openapi::api::core::v1::Node;
/// use operator_core::prelude::*;
///
/// #[derive(Controller)]
/// struct Inspector {
///     events: Events,
/// }
///
/// #[hooks]
/// impl Inspector {
///     #[reconcile(changes = [labels])]
///     async fn inspect(&self, cx: &Cx, node: &Node) -> Result<()> {
///         if !node.labels().contains_key("example.com/rack") {
///             self.events.warning(cx, node, "NoRack", "Label the Node with its rack.");
///         }
///         Ok(())
///     }
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Events(Place);

impl Handle for Events {
    type Options = NoOptions;

    fn declare(fields: &mut Fields<'_>, _: NoOptions, _: Seal) -> Self {
        fields.need(Need::Events);
        Self(fields.place)
    }
}

impl Events {
    /// Records an Event of type `Normal`. `reason` is one CamelCase word.
    pub fn normal<Form>(
        &self,
        cx: &LiveCx,
        object: &impl AsObject<Form>,
        reason: &str,
        note: impl Into<String>,
    ) {
        record(self.context(cx), object.as_object(), false, reason, note.into());
    }

    /// Records an Event of type `Warning`. `reason` is one CamelCase word.
    pub fn warning<Form>(
        &self,
        cx: &LiveCx,
        object: &impl AsObject<Form>,
        reason: &str,
        note: impl Into<String>,
    ) {
        record(self.context(cx), object.as_object(), true, reason, note.into());
    }

    /// A closure that works in a member cluster may also record an Event at home.
    fn context<'a>(&self, cx: &'a LiveCx) -> &'a LiveCx {
        let cx = if self.0 == Place::Home { cx.home() } else { cx };
        cx.reader().check_place(self.0, self);
        cx
    }
}

fn record<K: Kind>(cx: &LiveCx, object: &K, is_warning: bool, reason: &str, note: String) {
    let (kind, key, uid) =
        (KindInfo::of::<K>(), ObjectKey::of(Resource::meta(object)), object.uid().unwrap_or_default().into());
    let type_ = if is_warning { "Warning" } else { "Normal" };
    cx.note(|| RunEvent::Recorded(format!("{type_} {reason} on {} {key}", kind.kind)));
    let (object, reporter) = (ObjectRef { kind, key, uid }, cx.manager().clone());
    cx.term().recorder().record(EventKey { object, reporter, is_warning, reason: reason.into(), note });
}
