//! A sequence: a counter whose values count only as far as its owner's store vouches for them.

use std::ops::Range;
use std::sync::Arc;

use super::Sequencer;
use super::sequencer::{ID_LIMIT, IdSource};
use crate::base::error::{Error, Outcome, Result};
use crate::names::claim::Blueprint;
use crate::names::handle::Handle;
use crate::names::{Client, Counter, Directory, Kind, WordAddress, WordRef};

impl Directory {
    /// Publishes a sequence, whose ids rise and never repeat through all lives of the owner. The
    /// directory needs a [store](Self::with_store). See [cancel safety](Self#cancel-safety).
    ///
    /// No id is below `first`, which must be below 2⁶³. A new sequence starts there, and one that the
    /// store knows starts above all ids that were ever set aside for it.
    pub async fn publish_sequence(&self, name: &str, first: u64) -> Result<()> {
        self.check_room(name)?;
        let refused = |why: &str| Error::invalid_input(format!("cannot publish {name:?}: {why}"));
        let Some(life) = &self.0.life else {
            return Err(refused(
                "a sequence needs a store: make the directory with `Directory::with_store`",
            ));
        };
        if first >= ID_LIMIT {
            let why = format!("its first id, {first}, must be below 2^63");
            return Err(refused(&why));
        }
        let blueprint = Blueprint {
            kind: Kind::Sequence,
            words: |first| vec![first],
            service: None,
        };
        self.publish_stored(life, name, first, blueprint).await
    }

    /// The owner's own handle to a sequence. It works as that of
    /// [`open_counter`](Self::open_counter) does. See [cancel safety](Self#cancel-safety).
    pub async fn open_sequence(&self, name: &str) -> Result<Sequencer> {
        sequencer(self.open(name, Kind::Sequence).await?).await
    }
}

impl Client {
    /// Opens the sequence called `name`, as a [strict](Sequencer::strict) sequencer.
    /// [`Sequencer::with_block`] makes a leased one of it. See [cancel safety](Self#cancel-safety).
    ///
    /// If the client [reconnects](crate::names::ClientBuilder::reconnect), a call for an id rides out
    /// lost connections, restarts and failovers for up to its
    /// [timeout](crate::names::ClientBuilder::timeout). An add whose outcome is unknown leaves a gap.
    pub async fn open_sequence(&self, name: &str) -> Result<Sequencer> {
        sequencer(self.open(name, Kind::Sequence).await?).await
    }
}

async fn sequencer(handle: Arc<Handle>) -> Result<Sequencer> {
    let counter = Counter::new(&handle, WordAddress::default())?;
    loop {
        match Sequencer::strict(counter.clone()).await {
            // It only loads the word, which is safe to repeat on the next connection.
            Err(error) if error.outcome() == Outcome::Unknown && handle.reconnects() => {}
            made => return made,
        }
    }
}

impl IdSource {
    /// At least one id of a sequence and at most `count`, after an add on `word` that gave `added`.
    /// It waits until the owner vouches for them, and adds again if the connection ends.
    pub(super) async fn settle<'a>(
        &'a self,
        mut word: WordRef<'a>,
        mut added: Result<u64>,
        count: u64,
    ) -> Result<Range<u64>> {
        let handle = self.counter.handle();
        let began = handle.runtime.now();
        let time_left = || (handle.patience()).saturating_sub(handle.runtime.now() - began);
        let settled = async {
            loop {
                let error = match added {
                    Ok(ID_LIMIT..) => return Err(self.exhausted()),
                    Ok(first) => {
                        let end = ID_LIMIT.min(first + count);
                        match handle.vouch(&word.binding, end, time_left()).await {
                            Ok(()) => return Ok(first..end),
                            Err(error) => error,
                        }
                    }
                    Err(error) => error,
                };
                if !word.binding.is_cut_off() || !handle.reconnects() || time_left().is_zero() {
                    return Err(error);
                }
                handle.connected_binding().await?;
                word = self.counter.bound()?;
                added = word.remote.fetch_add(count).await;
            }
        };
        match settled.await {
            Ok(ids) => Ok(ids),
            Err(error) => Err(handle.fail(error).await),
        }
    }
}
