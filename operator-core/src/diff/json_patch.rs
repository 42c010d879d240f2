//! A JSON Patch from one version of an object to another, which can test what it overwrites.
//!
//! A patch with `test` operations needs no `resourceVersion`, and so succeeds while others keep changing the rest of
//! the object. The patch names a list's items by position, and tests each changed item whole.

use serde_json::{Value, json};

pub(crate) struct JsonPatch {
    operations: Vec<Value>,
    has_tests: bool,
}

impl JsonPatch {
    /// A patch that the server refuses with a conflict unless the object has this version.
    pub(crate) fn on_version(version: &str) -> Self {
        let guard = json!({"op": "replace", "path": "/metadata/resourceVersion", "value": version});
        Self { operations: vec![guard], has_tests: false }
    }

    /// A patch that fails unless the fields at `pointers`, and the fields that it changes, are still as in `stored`.
    pub(crate) fn while_unchanged(stored: &Value, pointers: &[&str]) -> Self {
        let mut patch = Self { operations: Vec::new(), has_tests: true };
        pointers.iter().for_each(|pointer| patch.test(pointer, stored.pointer(pointer)));
        patch
    }

    pub(crate) fn between(mut self, before: &Value, after: &Value) -> Value {
        self.change("", Some(before), Some(after));
        self.operations.into()
    }

    fn change(&mut self, pointer: &str, before: Option<&Value>, after: Option<&Value>) {
        match (before, after) {
            _ if before == after => {}
            (Some(Value::Object(before)), Some(Value::Object(after))) => {
                for name in before.keys().chain(after.keys().filter(|name| !before.contains_key(*name))) {
                    let pointer = format!("{pointer}/{}", name.replace('~', "~0").replace('/', "~1"));
                    self.change(&pointer, before.get(name), after.get(name));
                }
            }
            (Some(Value::Array(before)), Some(Value::Array(after))) => {
                self.change_items(pointer, before, after)
            }
            _ => self.edit(if after.is_some() { "add" } else { "remove" }, pointer, before, after),
        }
    }

    /// Leaves alone each item that both lists have in the same order, since it may be another writer's.
    fn change_items(&mut self, pointer: &str, before: &[Value], after: &[Value]) {
        let (mut old, mut new, mut position) = (before, after, 0);
        loop {
            let here = format!("{pointer}/{position}");
            let (takes_old, takes_new) = match (old.first(), new.first()) {
                (None, None) => return,
                (Some(item), Some(wanted)) if item == wanted => (true, true),
                (Some(item), Some(wanted)) if !new.contains(item) && !old.contains(wanted) => {
                    self.edit("replace", &here, Some(item), Some(wanted));
                    (true, true)
                }
                (Some(item), wanted) if wanted.is_none_or(|wanted| old.contains(wanted)) => {
                    self.edit("remove", &here, Some(item), None);
                    (true, false)
                }
                (next, wanted) => {
                    let place = if next.is_some() { here } else { format!("{pointer}/-") };
                    self.operations.push(json!({"op": "add", "path": place, "value": wanted}));
                    (false, true)
                }
            };
            old = old.get(usize::from(takes_old)..).unwrap_or_default();
            new = new.get(usize::from(takes_new)..).unwrap_or_default();
            position += usize::from(takes_new);
        }
    }

    fn edit(&mut self, operation: &str, pointer: &str, before: Option<&Value>, after: Option<&Value>) {
        self.test(pointer, before);
        self.operations.push(match after {
            Some(value) => json!({"op": operation, "path": pointer, "value": value}),
            None => json!({"op": operation, "path": pointer}),
        });
    }

    /// To the API server, a test for null also passes if the member is absent.
    fn test(&mut self, pointer: &str, value: Option<&Value>) {
        if self.has_tests {
            self.operations.push(json!({"op": "test", "path": pointer, "value": value}));
        }
    }
}
