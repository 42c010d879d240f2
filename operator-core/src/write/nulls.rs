//! Fields of a custom resource that are both required and nullable.
//!
//! A write leaves out every `None`, because a null would claim the field. For these fields a null is the only way to
//! say "none", so a write that the server refuses for lack of one is sent again with it.

use serde_json::Value;

use super::target::Target;
use crate::{
    cache::Record,
    client::{Call, Patch},
    diff::{FieldPath, PathElement, Schema},
    types::ClusterError,
};

impl Target<'_> {
    /// `call` with the nulls that its `refusal` asks for, or `None` if it asks for none.
    pub(super) async fn with_required_nulls(
        &self,
        mut call: Call,
        basis: Option<&Record>,
        refusal: &ClusterError,
    ) -> Option<Call> {
        let required = refusal.refused.iter().filter(|field| field.reason == "FieldValueRequired");
        let required = Vec::from_iter(required.map(|field| FieldPath::parse(&field.path)));
        if required.is_empty() || self.kind.is_built_in() {
            return None;
        }
        let (body, to_status) = match &mut call {
            Call::Create(body) | Call::Patch(Patch::Apply(body)) => (body, false),
            Call::PatchStatus(Patch::Apply(body)) => (body, true),
            _ => return None,
        };
        let stored = basis.and_then(|basis| self.json_of(basis).ok()).unwrap_or_default();
        let owned = basis.map(|basis| self.applied_fields(basis, to_status)).unwrap_or_default();
        // A refusal gives positions in the merged lists, so only its names are compared. Another writer may have set
        // the same field in another item of a keyed list.
        let is_another_writers = |path: &FieldPath| {
            !path.0.iter().any(|element| matches!(element, PathElement::Index(_)))
                && path.get(&stored).is_some_and(|value| !value.is_null())
                && !owned.touches(path)
        };
        let mut nulls = absent_nullable_fields(body, self.schema().await.ok()?.root(), &FieldPath::default());
        nulls.retain(|path| {
            required.iter().any(|refused| refused.names().eq(path.names())) && !is_another_writers(path)
        });
        nulls.iter().for_each(|path| path.set(body, Value::Null));
        (!nulls.is_empty()).then_some(call)
    }
}

/// The required and nullable fields that are missing anywhere inside `value`, which stands at `path`.
fn absent_nullable_fields(value: &Value, schema: Schema, path: &FieldPath) -> Vec<FieldPath> {
    match value {
        Value::Object(members) => {
            let field = |name| path.join(PathElement::field(name));
            let absent = schema
                .required()
                .filter(|name| !members.contains_key(*name) && schema.field(name).is_nullable());
            let inside = members
                .iter()
                .flat_map(|(name, member)| absent_nullable_fields(member, schema.field(name), &field(name)));
            absent.map(field).chain(inside).collect()
        }
        Value::Array(items) => {
            let keys = schema.list_keys();
            let inside = items.iter().enumerate().flat_map(|(index, item)| {
                let element =
                    keys.as_ref().map_or(PathElement::Index(index), |keys| schema.element_of(item, keys));
                absent_nullable_fields(item, schema.items(), &path.join(element))
            });
            inside.collect()
        }
        _ => Vec::new(),
    }
}
