//! A failure that gives the caller's memory back.

use std::{fmt, io};

use super::Buffer;
use crate::base::error::Error;

/// An [`Error`], with the memory that the failed call had taken. `?` turns it into the `Error`.
pub struct BufferError<B = Buffer> {
    error: Error,
    buffer: B,
}

impl<B> BufferError<B> {
    /// Joins what [`into_parts`](Self::into_parts) takes apart.
    pub fn new(error: Error, buffer: B) -> Self {
        Self { error, buffer }
    }

    /// Why the call failed.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The error and the memory. A failed READ may have filled any part of its buffer.
    ///
    /// If the device refuses to destroy the queue pair, what it holds is leaked and an empty
    /// buffer comes back in its place.
    pub fn into_parts(self) -> (Error, B) {
        (self.error, self.buffer)
    }
}

impl<B> fmt::Display for BufferError<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<B> fmt::Debug for BufferError<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<B> std::error::Error for BufferError<B> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error.source()
    }
}

impl<B> From<BufferError<B>> for Error {
    fn from(failed: BufferError<B>) -> Self {
        failed.error
    }
}

impl<B> From<BufferError<B>> for io::Error {
    fn from(failed: BufferError<B>) -> Self {
        failed.error.into()
    }
}
