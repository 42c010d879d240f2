//! Keeping a public trait free to grow.

/// Other crates cannot name this, and so cannot implement a trait that mentions it.
pub struct Seal;
