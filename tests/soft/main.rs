//! The software device on both its carriers, through the device traits.

mod carriers;
mod engine;
mod faults;
mod ordering;
#[cfg(unix)]
mod process;
mod strangers;
