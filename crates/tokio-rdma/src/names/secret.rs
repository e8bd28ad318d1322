//! The shared secret, and the proofs that each end has it.

use std::fmt;
use std::sync::Arc;

use hmac_sha256::HMAC;

use crate::base::error::{Error, Result};

/// An HMAC-SHA-256.
pub(super) type Proof = [u8; 32];

/// Bytes that an owner and its clients share. Each end proves to the other that it has them, and they
/// never cross the network.
///
/// Whoever sees one exchange can test guesses at leisure, so use at least 16 random bytes.
#[derive(Clone)]
pub struct Secret(Arc<[u8]>);

impl Secret {
    /// It fails if `bytes` is empty.
    pub fn new(bytes: impl AsRef<[u8]>) -> Result<Self> {
        match bytes.as_ref() {
            [] => Err(Error::invalid_input(
                "the secret is empty: use at least 16 random bytes",
            )),
            key => Ok(Self(key.into())),
        }
    }

    pub(super) fn prove(&self, statement: &[u8]) -> Proof {
        HMAC::mac(statement, &self.0)
    }

    /// It takes the same time wherever `proof` is wrong.
    pub(super) fn verifies(&self, statement: &[u8], proof: &Proof) -> bool {
        HMAC::verify(statement, &self.0, proof)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Secret").finish_non_exhaustive()
    }
}
