//! The kinds of object, each with its owner's side and its handle.

pub(super) mod counter;
mod created;
pub(crate) mod lock;
mod mark;
pub(super) mod region;
pub(crate) mod sequence;
mod shortcut;
pub(super) mod table;

use crate::names::kind::Kind;
use crate::names::store::{Leadership, SharedClaim};

/// On whose behalf an object is published. One of a client's has a slot in the store.
#[derive(Clone, Copy)]
enum Publication {
    Own,
    /// A client creates it now.
    Created(u32),
    /// A client has created it in an earlier life.
    Recovered(u32),
}

impl Publication {
    /// The record of a created object is its slot's, so that a name for each job leaves nothing behind.
    fn claim(self, leadership: &Leadership, name: &str, kind: Kind) -> SharedClaim {
        match self {
            Self::Own => leadership.claim(name),
            Self::Created(slot) | Self::Recovered(slot) => leadership.claim_in_slot(slot, kind),
        }
    }
}
