//! The ServiceAccount, and the roles and bindings that give it its rights.

use serde_json::{Value, json};

use super::{InstallTarget, rights::Rights};

const GROUP: &str = "rbac.authorization.k8s.io";

pub(crate) fn objects(site: InstallTarget, rights: &Rights) -> Vec<Value> {
    let mut objects = vec![site.own_object("v1", "ServiceAccount")];
    for (namespace, rules) in rights.rules() {
        let (namespace, version) = (namespace.as_deref(), format!("{GROUP}/v1"));
        let kind = if namespace.is_some() { "Role" } else { "ClusterRole" };
        let name = site.role_name(namespace);
        let mut role = site.object(&version, kind, &name, namespace);
        role["rules"] = json!(rules);
        let mut binding = site.object(&version, &format!("{kind}Binding"), &name, namespace);
        binding["roleRef"] = json!({"apiGroup": GROUP, "kind": kind, "name": name});
        binding["subjects"] =
            json!([{"kind": "ServiceAccount", "name": site.operator, "namespace": site.namespace}]);
        objects.extend([role, binding]);
    }
    objects
}
