//! Fields of a custom resource that are both required and nullable.
//!
//! A write leaves out every `None`, because a null would claim the field. For these fields a null is the only way to
//! say "none". So a write that the server refuses for lack of one is sent again with it, and a status gets its nulls
//! as soon as the kind's schema is known.

use serde_json::Value;

use super::target::Target;
use crate::{
    cache::Record,
    client::{Call, Patch},
    diff::{FieldPath, FieldSet, PathElement, Schema},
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
        let (Call::Create(body) | Call::Patch(Patch::Apply(body))) = &mut call else { return None };
        // A refusal gives positions in the merged lists, and does not quote a dot in a map's key.
        let dotted = |path: &FieldPath| Vec::from_iter(path.names()).join(".");
        let required = refusal.refused.iter().filter(|field| field.reason == "FieldValueRequired");
        let required = Vec::from_iter(required.map(|field| dotted(&FieldPath::parse(&field.path))));
        if required.is_empty() || self.kind.is_built_in() {
            return None;
        }
        let stored = basis.and_then(|basis| self.json_of(basis).ok()).unwrap_or_default();
        let owned = basis.map(|basis| self.applied_fields(basis, false)).unwrap_or_default();
        let is_asked_for = |path: &FieldPath| required.contains(&dotted(path));
        add_required_nulls(body, &stored, &owned, self.schema().await.ok()?.root(), is_asked_for)
            .then_some(call)
    }
}

/// Sets the required, nullable fields that `desired` lacks to null, and returns whether there were any. A field to which
/// another writer has given a value is left out.
pub(super) fn add_required_nulls(
    desired: &mut Value,
    stored: &Value,
    owned: &FieldSet,
    schema: Schema,
    is_wanted: impl Fn(&FieldPath) -> bool,
) -> bool {
    let is_another_writers = |path: &FieldPath| {
        let is_in_an_atomic_list = path.0.iter().any(|element| matches!(element, PathElement::Index(_)));
        !is_in_an_atomic_list
            && path.get(stored).is_some_and(|value| !value.is_null())
            && !owned.touches(path)
    };
    let mut has_added = false;
    for path in absent_nullable_fields(desired, schema, &FieldPath::default()) {
        // If two items have the same key, both paths lead to the first.
        if is_wanted(&path) && !is_another_writers(&path) && path.get(desired).is_none() {
            path.set(desired, Value::Null);
            has_added |= path.get(desired).is_some();
        }
    }
    has_added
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
                .filter(|(_, member)| member.is_object() || member.is_array())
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::diff::KindSchema;

    #[test]
    fn a_second_try_adds_nothing_even_if_two_items_have_one_key() {
        let item = json!({"required": ["backup"], "properties": {"backup": {"nullable": true}}});
        let kind = json!({
            "x-kubernetes-group-version-kind": [{"group": "g", "version": "v", "kind": "K"}],
            "properties": {"parts": {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"], "items": item}},
        });
        let document = json!({"components": {"schemas": {"K": kind}}}).to_string();
        let schema = KindSchema::parse(&document, "g", "v", "K").unwrap();
        let mut desired = json!({"parts": [{"name": "a"}, {"name": "a"}]});
        let mut add =
            || add_required_nulls(&mut desired, &Value::Null, FieldSet::EMPTY, schema.root(), |_| true);
        assert_eq!([add(), add()], [true, false]);
    }
}
