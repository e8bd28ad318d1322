//! The implementation for Linux. Each module imports only those that are declared above it.

mod sys;
mod util;

mod host;

mod device;

mod error;

mod diagnose;
mod event_channel;
mod jobs;
mod post;
mod sizes;

mod context;

mod builder;
mod channel;
mod memory;

mod completion;

mod cm;

mod control;

mod provider;

pub(crate) use provider::{faults_of, open};
