//! Events and levels for the `metrics` crate. Without that feature they cost nothing.
#![cfg_attr(not(feature = "metrics"), expect(unused_variables))]

use super::error::ErrorKind;

/// Adds 1 to the counter `name`.
pub(crate) fn count(name: &'static str) {
    #[cfg(feature = "metrics")]
    metrics::counter!(name).increment(1);
}

pub(crate) fn count_error(device: &str, kind: ErrorKind) {
    #[cfg(feature = "metrics")]
    {
        let (device, kind) = (device.to_owned(), format!("{kind:?}"));
        metrics::counter!("tokio_rdma_errors_total", "device" => device, "kind" => kind)
            .increment(1);
    }
}

/// Keeps a gauge higher by 1 for as long as it lives.
#[derive(Debug)]
pub(crate) struct Gauged {
    #[cfg(feature = "metrics")]
    gauge: metrics::Gauge,
}

impl Gauged {
    pub(crate) fn new(name: &'static str) -> Self {
        #[cfg(feature = "metrics")]
        let gauge = metrics::gauge!(name);
        #[cfg(feature = "metrics")]
        gauge.increment(1);
        Self {
            #[cfg(feature = "metrics")]
            gauge,
        }
    }
}

impl Drop for Gauged {
    fn drop(&mut self) {
        #[cfg(feature = "metrics")]
        self.gauge.decrement(1);
    }
}
