//! Seals public traits, so that methods can be added to them without a breaking change.

/// Other crates cannot name this type, and so cannot implement a trait that mentions it.
pub struct Seal;
