//! Kubernetes Events. The [`correlator`] merges repeats and limits the rate, and the [`recorder`] sends what is left.

pub(crate) mod correlator;
pub(crate) mod recorder;

pub(crate) use self::{
    correlator::{EventKey, ObjectRef},
    recorder::Recorder,
};
