//! Both carriers, through the device traits.

mod engine;
mod faults;
mod harness;
mod ordering;
#[cfg(unix)]
mod process;
mod strangers;
