//! Some tests build projects outside this workspace, into the workspace's target folder. Cargo builds a crate again for
//! each set of features, which takes minutes. A project that depends on this crate gets the workspace's set of
//! features, and so reuses the workspace's build.
//!
//! If this crate's features drift apart from the workspace's, the tests only get slower.
