//! Opens the libraries at run time.

use std::error::Error as _;
use std::io;
use std::mem::ManuallyDrop;

use tokio_rdma_device::{Error, ErrorKind, Result};

pub(super) struct Libraries {
    pub verbs: Library,
    pub cm: Library,
}

impl Libraries {
    pub fn open() -> Result<Self> {
        Ok(Self {
            verbs: Library::open("libibverbs.so.1")?,
            cm: Library::open("librdmacm.so.1")?,
        })
    }
}

/// A library that is never unloaded, so that its functions outlive this handle.
pub(super) struct Library {
    name: &'static str,
    handle: ManuallyDrop<libloading::Library>,
}

impl Library {
    fn open(name: &'static str) -> Result<Self> {
        // SAFETY: rdma-core's initialisers ask nothing of the process that loads them.
        let handle = unsafe { libloading::Library::new(name) };
        let handle = ManuallyDrop::new(handle.map_err(|error| missing(name, &error))?);
        Ok(Self { name, handle })
    }

    /// # Safety
    ///
    /// `F` must be the type of a pointer to the function called `symbol`.
    pub unsafe fn function<F: Copy>(&self, symbol: &str) -> Result<F> {
        // SAFETY: the caller vouches for the type.
        let function = unsafe { self.handle.get::<F>(symbol) };
        Ok(*function.map_err(|error| missing(self.name, &error))?)
    }
}

/// The error's source says what is missing, without the cure.
fn missing(name: &str, error: &libloading::Error) -> Error {
    let cause = format!("cannot load {name} ({})", error.source().unwrap_or(error));
    let message = format!("{cause}: {}", cure(cfg!(target_feature = "crt-static")));
    Error::new(ErrorKind::LibraryMissing, message).with_os(io::Error::other(cause))
}

fn cure(is_static: bool) -> &'static str {
    if is_static {
        "this program is linked statically, so it can load no library; build it for a `-gnu` \
         target, or with `-C target-feature=-crt-static`"
    } else {
        "install rdma-core, with `apt-get install libibverbs1 librdmacm1 ibverbs-providers` or \
         `dnf install libibverbs librdmacm`"
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_library_is_named_with_its_packages() {
        let error = Library::open("libnot-ibverbs.so.1").err().unwrap();
        assert_eq!(error.kind, ErrorKind::LibraryMissing);
        assert!(error.message.starts_with("cannot load libnot-ibverbs.so.1"));
        assert!(error.message.contains("apt-get install libibverbs1"));
        assert!(!error.os.unwrap().to_string().contains("install"));
    }

    #[test]
    fn a_static_program_is_not_told_to_install_anything() {
        assert!(cure(true).contains("crt-static") && !cure(true).contains("install"));
    }
}
