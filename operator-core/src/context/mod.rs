//! What a hook is given besides its object: the contexts, and the term behind them.

pub(crate) mod admission;
pub(crate) mod cached;
pub(crate) mod live;
pub(crate) mod reader;
pub(crate) mod switchboard;
pub(crate) mod term;
pub(crate) mod witness;
