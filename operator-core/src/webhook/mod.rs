//! What admission and conversion webhooks do with one object, with no server at hand.
//!
//! What is [`declared`] needs no feature, and nor does a [`conversion`]. A `mutation` becomes a patch.

pub(crate) mod conversion;
pub(crate) mod declared;
#[cfg(feature = "webhooks")]
pub(crate) mod mutation;
mod partial;
mod pointer;
pub(crate) mod stored;

#[cfg(feature = "webhooks")]
pub(crate) use self::mutation::Mutation;
pub(crate) use self::{
    conversion::Conversion,
    declared::{Admission, AdmissionCall, CertificateTarget, ReviewedObjects, Webhooks},
};
