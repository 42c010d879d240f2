//! The ServiceAccount, and the roles and bindings that give it its rights.

use serde_json::{Value, json};

use super::{InstallTarget, rights::Rights};

const GROUP: &str = "rbac.authorization.k8s.io";

pub(crate) fn objects(target: InstallTarget, rights: &Rights) -> Vec<Value> {
    let mut objects = vec![target.own_object("v1", "ServiceAccount")];
    for (namespace, rules) in rights.rules() {
        let (namespace, version) = (namespace.as_deref(), format!("{GROUP}/v1"));
        let kind = if namespace.is_some() { "Role" } else { "ClusterRole" };
        let name = target.role_name(namespace);
        let mut role = target.object(&version, kind, &name, namespace);
        role["rules"] = json!(rules);
        let mut binding = target.object(&version, &format!("{kind}Binding"), &name, namespace);
        binding["roleRef"] = json!({"apiGroup": GROUP, "kind": kind, "name": name});
        binding["subjects"] =
            json!([{"kind": "ServiceAccount", "name": target.operator, "namespace": target.namespace}]);
        objects.extend([role, binding]);
    }
    objects
}
