//! Both carriers, through the device traits.

mod carriers;
mod engine;
mod faults;
mod ordering;
#[cfg(unix)]
mod process;
mod strangers;
