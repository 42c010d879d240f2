//! Tests build projects outside this workspace, into its target folder. Cargo builds a crate again for each set of
//! features, which takes minutes. A project that depends on this crate has the workspace's set, and so reuses its build.
//!
//! If the two sets drift apart, the tests only get slower.
