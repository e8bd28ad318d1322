//! What every layer uses: errors, statistics and small tools. It imports no other layer.

pub(crate) mod capability;
pub(crate) mod choice;
pub(crate) mod error;
pub(crate) mod in_place;
pub(crate) mod metrics;
pub(crate) mod mutex;
pub(crate) mod once_map;
pub(crate) mod panic;
pub(crate) mod polled_mutex;
pub(crate) mod process;
pub(crate) mod processor;
pub(crate) mod prune;
pub(crate) mod random;
pub(crate) mod runtime;
pub(crate) mod stats;
pub(crate) mod type_map;
pub(crate) mod verb;
pub(crate) mod warning;
