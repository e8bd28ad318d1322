//! The connection manager: ids, their queue pairs, and their events.

mod calls;
pub mod events;
mod id;
mod mailbox;
mod queue_pair;
mod resolve;

pub use calls::create_id;
