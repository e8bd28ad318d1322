//! The connections that wait for a deadline.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use crate::node::{Carrier, Node, State};

pub(crate) struct Timers<C: Carrier>(BTreeMap<(Instant, u64), Arc<Node<C>>>);

impl<C: Carrier> State<C> {
    /// Whether the alarm is set later than `deadline`. An early alarm is left as it is, so that a
    /// busy connection does not update the [`Timers`] each time that its deadline moves on.
    pub(crate) fn alarm_misses(&self, deadline: Option<Instant>) -> bool {
        deadline.is_some_and(|deadline| self.alarm.is_none_or(|alarm| deadline < alarm))
    }
}

impl<C: Carrier> Timers<C> {
    pub(crate) fn set(&mut self, node: &Arc<Node<C>>, state: &mut State<C>, at: Option<Instant>) {
        if let Some(old) = std::mem::replace(&mut state.alarm, at) {
            self.0.remove(&(old, node.serial));
        }
        if let Some(at) = at {
            self.0.insert((at, node.serial), Arc::clone(node));
        }
    }

    pub(crate) fn next(&self) -> Option<Instant> {
        self.0.first_key_value().map(|((at, _), _)| *at)
    }

    /// Takes a connection whose alarm has rung. The caller clears [`State::alarm`].
    pub(crate) fn pop(&mut self, now: Instant) -> Option<Arc<Node<C>>> {
        self.0
            .first_entry()
            .filter(|entry| entry.key().0 <= now)
            .map(|entry| entry.remove())
    }
}

impl<C: Carrier> Default for Timers<C> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}
