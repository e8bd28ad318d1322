//! Secrets in files, where no other user can read them off the command line.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::OnceLock;

use tokio_rdma::names::Secret;

use crate::exit::{Context, Failure};

const LONGEST_FILE: usize = 4096;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

static SECRET: OnceLock<Secret> = OnceLock::new();

/// Reads the file that `--secret-file` names, once, since it may be a pipe.
pub fn load(path: &Path) -> Result<(), Failure> {
    let secret = Secret::new(read(path, "secret")?)?;
    SECRET.get_or_init(|| secret);
    Ok(())
}

/// What `--secret-file` holds.
pub fn get() -> Option<Secret> {
    SECRET.get().cloned()
}

/// The bytes of a file, without those that depend on the editor that saved it: line ends of either
/// kind, and a byte order mark.
pub fn read(path: &Path, what: &str) -> Result<Vec<u8>, Failure> {
    let file = format!("the {what} file {}", path.display());
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(LONGEST_FILE as u64 + 1).read_to_end(&mut bytes))
        .context(&format!("cannot read {file}"))?;
    let mut secret = Vec::from(bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&bytes));
    secret.retain(|byte| !b"\r\n".contains(byte));
    if bytes.len() > LONGEST_FILE {
        Err(Failure::new(format_args!(
            "{file} is longer than {LONGEST_FILE} bytes"
        )))
    } else if secret.is_empty() {
        Err(Failure::new(format_args!("{file} is empty")))
    } else {
        Ok(secret)
    }
}
