//! The labels, annotations and finalizer that the runtime keeps on children and their owners. Clusters remember them,
//! so they must never change.

use super::digest;

/// How the keys of all the runtime's labels and annotations start.
pub(crate) const PREFIX: &str = "operator-core/";

/// The annotation that names a child's owner as `Kind/name`. It has no namespace, so that it survives a restore into
/// another.
pub(crate) const OWNER: &str = "operator-core/owner";

/// The annotation that names the owner of a child which has no owner reference or was created once. It reads
/// `Kind.group/name`, or `Kind.group/namespace/name` if the owner is in a namespace that the child is not in.
pub(crate) const BELONGS_TO: &str = "operator-core/belongs-to";

/// The label with the UID of a child's owner. It is on each child that is deleted with its owner and is either in a set
/// or has no owner reference.
pub(crate) const OWNER_UID: &str = "operator-core/owner-uid";

/// The label of the objects in a controller's sets. Its value is [`set_of`] the controller.
pub(crate) const SET: &str = "operator-core/set";

/// The label of a child that was written through a field with `in_members`. Its value is `true`. The operator's own
/// cluster can also be a member, and the label keeps the children of the two roles apart.
pub(crate) const REMOTE: &str = "operator-core/remote";

/// The annotation that names the field through which a child was applied.
pub(crate) const FIELD: &str = "operator-core/field";

/// The annotation that names the field whose `apply_only` has listed a child.
pub(crate) const LISTED_BY: &str = "operator-core/listed-by";

/// The annotation of a workload whose restarts are paced. It describes the owner at the last apply as `SPEC/METADATA`:
/// its generation, or a hash of its content if it has none, and a hash of its labels and annotations.
pub(crate) const OWNER_REVISION: &str = "operator-core/owner-revision";

/// The label of a paced workload whose owner has been edited, until a run has succeeded since. Its value is a
/// hash of the operator's version.
pub(crate) const EDIT_IN_PROGRESS: &str = "operator-core/edit-in-progress";

/// The annotation of a child that is never pruned. Its value is `false`.
pub(crate) const PRUNE: &str = "operator-core/prune";

/// The annotation with which a hook or a user asks that one child outlive its owner. Its value is `true`.
pub(crate) const RETAIN: &str = "operator-core/retain";

/// The annotation with which a user pauses an owner. Its value is `true`.
pub(crate) const PAUSED: &str = "operator-core/paused";

/// The annotation in a pod template that changes with the data of the workload's ConfigMaps and Secrets.
pub(crate) const CONFIG_DIGEST: &str = "operator-core/config-digest";

/// Whether the value of an annotation such as [`PAUSED`] says yes.
pub(crate) fn is_true(value: &str) -> bool {
    value.trim().eq_ignore_ascii_case("true")
}

/// The finalizer that keeps an owner until the controller has deleted the children that have no owner reference.
/// `manager` is the controller's field manager, `<operator>/<controller>`.
pub(crate) fn finalizer_of(manager: &str) -> String {
    manager.replacen('/', ".operator-core/", 1)
}

/// The value of the label [`SET`]. It is a hash, because a field manager's name can be too long for a label.
pub(crate) fn set_of(manager: &str) -> String {
    format!("{:016x}", digest::of_lines([manager]))
}

/// The annotation on an owner that lists the kinds in which the controller's sets have objects.
pub(crate) fn inventory_of(manager: &str) -> String {
    format!("operator-core/kinds-{}", set_of(manager))
}

/// Like [`inventory_of`], for the sets in member clusters. All the members share it.
pub(crate) fn remote_inventory_of(manager: &str) -> String {
    format!("operator-core/remote-kinds-{}", set_of(manager))
}

/// The annotation on an owner that lists the member clusters in which the controller may have children for it. It is a
/// JSON object from the UID of each cluster's `kube-system` to what is recorded about that cluster.
pub(crate) fn placement_of(manager: &str) -> String {
    format!("operator-core/members-{}", set_of(manager))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_names_that_clusters_remember_stay_the_same() {
        let names = [finalizer_of, set_of, inventory_of].map(|name| name("shop/orders"));
        assert_eq!(
            names,
            ["shop.operator-core/orders", "3b366c41c9a0d623", "operator-core/kinds-3b366c41c9a0d623"]
        );
    }
}
