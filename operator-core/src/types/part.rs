//! The parts of an object whose change runs a hook.

/// A part of an object. A hook with the option `changes` runs only when one of the named parts changes.
///
/// An object's creation and deletion, and a change to its finalizers, always count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Part {
    /// Everything outside `metadata` and `status`, such as `spec` or a ConfigMap's `data`.
    Spec,
    /// `status`.
    Status,
    /// `metadata.labels`.
    Labels,
    /// `metadata.annotations`.
    Annotations,
}
