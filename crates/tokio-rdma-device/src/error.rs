//! Why a call on a device failed.

use std::{fmt, io};

/// The result of a call on a device.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed call. Users read its text, so it names the cause and the cure.
#[derive(Debug)]
pub struct Error {
    /// What a caller can branch on.
    pub kind: ErrorKind,
    /// What was tried, why it failed and what to change: lower case, no final full stop.
    pub message: String,
    /// The operating system's word on it, which `message` already explains.
    pub os: Option<io::Error>,
}

/// The classes of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// libibverbs or librdmacm could not be loaded.
    LibraryMissing,
    /// The host has no RDMA device.
    NoDevice,
    /// The process may not use the device.
    PermissionDenied,
    /// A limit of the system or the device was reached.
    Exhausted,
    /// Something else is bound to the address.
    AddrInUse,
    /// The address is not one of this host's, or its interface has no RDMA device.
    AddrNotAvailable,
    /// The peer's host has refused the connection during the call, with no event to follow.
    NotListening,
    /// An argument is wrong, or the object's state does not allow the call.
    InvalidInput,
    /// The device has gone.
    DeviceRemoved,
    /// Anything else.
    Other,
}

impl Error {
    /// An error with no underlying one.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            os: None,
        }
    }

    /// Records the operating system's error as the source.
    #[must_use]
    pub fn with_os(self, os: io::Error) -> Self {
        Self {
            os: Some(os),
            ..self
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.os.as_ref().map(|os| os as _)
    }
}
