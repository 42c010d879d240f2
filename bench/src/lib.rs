//! What the measured programs share, so that they do the same work: the kinds, and the body of each reconcile.
//!
//! `on-framework` and `on-kube` only connect this shared code to their own runtime. `bench` runs them, and reads what
//! they print.

#![allow(missing_docs, reason = "nothing outside this package uses it")]

pub mod kinds;
pub mod kube_watch;
pub mod work;
