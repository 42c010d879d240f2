//! A string that is read from JSON without being copied.

use std::borrow::Cow;

use serde::Deserialize;

/// A string that borrows from the JSON if it can. serde borrows a `Cow` only as a direct field, not inside an `Option`.
#[derive(Default, Deserialize)]
pub(crate) struct BorrowedStr<'a>(#[serde(borrow)] pub(crate) Cow<'a, str>);
