//! The choice between polling and sleeping.

use std::{fmt, str};

use crate::base::choice::parse_choice;
use crate::base::error::{Error, Result};

/// How an endpoint waits for completions. With nothing posted, no mode uses any CPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Polling {
    /// Polls for a short while after each post or completion, and then sleeps.
    #[default]
    Adaptive,
    /// Always sleeps until the device interrupts: the least CPU, and the most latency.
    Events,
    /// Never sleeps while a request or a receive is posted. It still yields to Tokio and the kernel.
    Busy,
}

impl Polling {
    const NAMES: [(Self, &str); 3] = [
        (Self::Adaptive, "adaptive"),
        (Self::Events, "events"),
        (Self::Busy, "busy"),
    ];
}

/// As `adaptive`, `events` or `busy`.
impl fmt::Display for Polling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::NAMES[*self as usize].1)
    }
}

impl str::FromStr for Polling {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse_choice(text, "polling mode", &Self::NAMES)
    }
}
