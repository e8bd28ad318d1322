//! The folder on the disk. Everything here blocks, and failures are causes that lack only the path.
//!
//! All records are in one small file, which each write replaces whole. A database's log or second
//! root would let it recover from damage by going back to an earlier write, and that repeats ids.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{self, Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;
use tempfile::NamedTempFile;

use crate::format::{self, Records, Unreadable};

const RECORDS: &str = "records";
/// How the name begins of the next `records` while it is written. A crash can leave one behind.
const UNFINISHED: &str = ".unfinished-records-";
/// Made after the first `records`, so that a folder which has lost that file is not taken for new.
const MARKER: &str = "in-use";
/// An owner that has just been killed or dropped can take a moment to let go of the lock.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);
const LOCK_POLL: Duration = Duration::from_millis(20);
const AFTER_DAMAGE: &str = "A new store, or an older copy of this one, would repeat ids and \
    tokens: move the folder away, and start them above any that were given out";

/// A path, and the folder that it named when it was locked.
#[derive(Clone, Debug)]
pub struct Identity {
    path: PathBuf,
    device_and_inode: (u64, u64),
}

impl Identity {
    /// Whether the path still names that folder.
    pub fn is_in_place(&self) -> Result<bool, String> {
        match fs::metadata(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            found => {
                let found = found.map_err(failed("examine the folder"))?;
                Ok((found.dev(), found.ino()) == self.device_and_inode)
            }
        }
    }
}

/// A folder that is locked until this is dropped.
#[derive(Debug)]
pub struct Files {
    folder: File,
    pub identity: Identity,
}

impl Files {
    /// Locks the folder and reads its store, after making them if they are new.
    pub fn open(path: &Path) -> Result<(Self, Records), String> {
        let files = Self::lock(path)?;
        let path = &files.identity.path;
        let marked = fs::exists(path.join(MARKER)).map_err(failed("examine the folder"))?;
        let records = match fs::read(path.join(RECORDS)) {
            Ok(bytes) => format::decode(&bytes).map_err(explain)?,
            Err(error) if error.kind() != ErrorKind::NotFound => {
                return Err(failed("read its records")(error));
            }
            Err(_) if marked => {
                return Err(format!("its file `{RECORDS}` is missing. {AFTER_DAMAGE}"));
            }
            Err(_) => {
                files.write(&Records::new())?;
                tracing::info!("made a new store in {}", path.display());
                Records::new()
            }
        };
        if !marked {
            File::create(path.join(MARKER)).map_err(failed("write to the folder"))?;
        }
        remove_unfinished_writes(path).map_err(failed("remove an unfinished write"))?;
        // The last owner may have died between a rename and its sync.
        files.folder.sync_all().map_err(failed("sync the folder"))?;
        Ok((files, records))
    }

    /// The lock is on the folder itself, since a lock file can be deleted while it is held.
    fn lock(path: &Path) -> Result<Self, String> {
        let path = path::absolute(path).map_err(failed("find the folder"))?;
        make_folder(&path).map_err(failed("make the folder"))?;
        let folder = File::open(&path).map_err(failed("open the folder"))?;
        let deadline = Instant::now() + LOCK_PATIENCE;
        while let Err(errno) = flock(&folder, FlockOperation::NonBlockingLockExclusive) {
            if errno != Errno::WOULDBLOCK {
                return Err(failed("lock the folder")(errno.into()));
            } else if Instant::now() > deadline {
                return Err(
                    "it is locked, and in use by another owner. Stop that one, or give \
                            this one a folder of its own"
                        .into(),
                );
            }
            thread::sleep(LOCK_POLL);
        }
        let found = folder.metadata().map_err(failed("examine the folder"))?;
        let identity = Identity {
            path,
            device_and_inode: (found.dev(), found.ino()),
        };
        Ok(Self { folder, identity })
    }

    /// Replaces the records. After a failure or a crash the file has the old ones or the new.
    pub fn write(&self, records: &Records) -> Result<(), String> {
        if !self.identity.is_in_place()? {
            return Err("the folder has been moved or deleted while in use".into());
        }
        let replace = || {
            let path = &self.identity.path;
            let mut file = NamedTempFile::with_prefix_in(UNFINISHED, path)?;
            file.as_file_mut().write_all(&format::encode(records))?;
            file.as_file().sync_all()?;
            file.persist(path.join(RECORDS))?;
            self.folder.sync_all()
        };
        replace().map_err(failed("write its records"))
    }
}

impl Drop for Files {
    /// Closing is not enough while a child process that is starting has a copy of the descriptor.
    fn drop(&mut self) {
        let _ = flock(&self.folder, FlockOperation::Unlock);
    }
}

/// Like `create_dir_all`, but no crash can take a folder back, and the store with it.
fn make_folder(path: &Path) -> io::Result<()> {
    let Some(parent) = path.parent().filter(|_| !path.is_dir()) else {
        return Ok(());
    };
    make_folder(parent)?;
    fs::create_dir_all(path)?;
    File::open(parent)?.sync_all()
}

fn remove_unfinished_writes(path: &Path) -> io::Result<()> {
    for entry in fs::read_dir(path)? {
        let name = entry?.file_name();
        if name.to_string_lossy().starts_with(UNFINISHED) {
            fs::remove_file(path.join(name))?;
        }
    }
    Ok(())
}

fn explain(unreadable: Unreadable) -> String {
    match unreadable {
        Unreadable::Damaged(how) => {
            format!("its file `{RECORDS}` is damaged ({how}). {AFTER_DAMAGE}")
        }
        Unreadable::LaterVersion(version) => format!(
            "it has format version {version}, from a later release than this one. Run that release"
        ),
    }
}

fn failed(action: &'static str) -> impl Fn(io::Error) -> String {
    move |error| format!("failed to {action}: {error}")
}
