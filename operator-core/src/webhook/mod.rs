//! The logic of admission and conversion webhooks for a single object. The HTTPS server is in `webhook_server`.
//!
//! [`declared`] lists an operator's webhooks. [`conversion`] converts between versions, with [`partial`] for incomplete
//! objects. [`stored`] repairs an old object that does not decode, and [`pointer`](mod@pointer) builds JSON Pointers.
//! `mutation` turns a hook's edit into a JSON Patch, and is the only module here that needs the feature `webhooks`.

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
