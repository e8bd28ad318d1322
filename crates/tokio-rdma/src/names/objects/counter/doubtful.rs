//! A counter that was in doubt when it was opened. Each operation asks for it again, until it is set.

use std::sync::{Arc, OnceLock};

use super::{Word, word_of};
use crate::base::error::{ErrorKind, Result};
use crate::names::client::Client;
use crate::names::client::handle::after_yield;
use crate::names::kind::Kind;
use crate::names::owner::directory::Directory;
use crate::names::wire::withdrawn;

/// Where a counter is asked for.
pub(super) enum Source {
    Client(Client),
    Owner(Directory),
}

pub(super) struct Doubtful {
    pub(super) name: String,
    source: Source,
    /// Once the counter has been set, or has been found to be gone.
    word: OnceLock<Result<Word>>,
}

/// Whether a counter was in doubt when it was opened.
#[derive(Clone)]
pub(super) enum Standing {
    Open(Word),
    Doubtful(Arc<Doubtful>),
}

impl Source {
    async fn open(&self, name: &str) -> Result<Word> {
        let handle = match self {
            Self::Client(client) => client.open(name, Kind::Counter).await?,
            Self::Owner(directory) => directory.open(name, Kind::Counter).await?,
        };
        word_of(&handle, 0)
    }
}

impl Standing {
    pub(super) async fn open(source: Source, name: &str) -> Result<Self> {
        match source.open(name).await {
            Err(error) if error.kind() == ErrorKind::InDoubt => {
                let (name, word) = (name.into(), OnceLock::new());
                Ok(Self::Doubtful(Arc::new(Doubtful { name, source, word })))
            }
            opened => opened.map(Self::Open),
        }
    }
}

impl Doubtful {
    /// Callers ask side by side, so that one which stops polling holds up no other.
    pub(super) async fn word(&self) -> Result<&Word> {
        let settled = match self.word.get() {
            Some(settled) => settled,
            None => match Box::pin(self.source.open(&self.name)).await {
                Ok(word) => self.word.get_or_init(|| Ok(word)),
                Err(gone) if matches!(gone.kind(), ErrorKind::NotFound | ErrorKind::WrongKind) => {
                    (self.word).get_or_init(|| Err(withdrawn(&self.name, Kind::Counter)))
                }
                Err(error) => return Err(after_yield(error).await),
            },
        };
        match settled {
            Ok(word) => Ok(word),
            Err(gone) => Err(after_yield(gone.clone()).await),
        }
    }
}
