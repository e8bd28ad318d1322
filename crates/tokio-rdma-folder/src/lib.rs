#![doc = include_str!("../README.md")]

mod files;
mod format;
mod writer;

use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio_rdma::names::Store;
use tokio_rdma::{Error, ErrorKind, Result};

use crate::files::Identity;
use crate::writer::Writer;

/// A [`Store`] in a folder, for one life of one owner.
///
/// The disk is used from a thread of its own. Dropping the value unlocks the folder, once a write
/// that is under way has ended.
#[derive(Debug)]
pub struct Folder {
    path: PathBuf,
    validity: Duration,
    opened: OnceLock<(Writer, Identity)>,
}

impl Folder {
    /// The store in the folder `path`. Nothing is touched until a directory takes it.
    ///
    /// A folder that is missing, or has never held a store, then gets a new one. A store that is
    /// locked, damaged or from a later version is refused, and left as it is.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self {
            path: path.into(),
            validity: Duration::from_secs(3),
            opened: OnceLock::new(),
        }
    }

    /// Sets the [validity](Store::validity), and so the wait after a crash. The default is 3 s.
    #[must_use]
    pub fn with_validity(mut self, validity: Duration) -> Self {
        self.validity = validity;
        self
    }

    fn opened(&self) -> Result<&(Writer, Identity), String> {
        self.opened.get().ok_or_else(|| "it is not open".into())
    }

    /// Puts the path into the failure of `action`.
    async fn attempt<T>(&self, action: impl Future<Output = Result<T, String>>) -> Result<T> {
        action.await.map_err(|cause| {
            let message = format!("cannot use the store in {}: {cause}", self.path.display());
            Error::new(ErrorKind::StoreFailed, message)
        })
    }
}

impl Store for Folder {
    async fn lead(&self) -> Result<()> {
        self.attempt(async {
            let opened = Writer::start(self.path.clone()).await?;
            self.opened.get_or_init(|| opened);
            Ok(())
        })
        .await
    }

    /// The lock cannot be lost, but the path can come to name another folder, which it does not cover.
    async fn confirm(&self) -> Result<bool> {
        self.attempt(async {
            let (writer, identity) = self.opened()?;
            let identity = identity.clone();
            // Not on the writer's thread, where a slow sync would hold it up.
            let checked = spawn_blocking(move || identity.is_in_place()).await;
            Ok(checked.map_err(|error| error.to_string())?? && writer.is_running())
        })
        .await
    }

    async fn load(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.attempt(async { self.opened()?.0.load(key).await })
            .await
    }

    async fn compare_and_set(&self, key: &str, current: Option<&[u8]>, new: &[u8]) -> Result<bool> {
        self.attempt(async { self.opened()?.0.compare_and_set(key, current, new).await })
            .await
    }

    async fn resign(&self) -> Result<()> {
        self.attempt(async { self.opened()?.0.close().await }).await
    }

    fn validity(&self) -> Duration {
        self.validity
    }
}
