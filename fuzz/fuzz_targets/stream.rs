//! A byte stream's credits and rings, in any order of events, and against a peer that lies.
#![no_main]

libfuzzer_sys::fuzz_target!(|script: &[u8]| {
    tokio_rdma::__fuzz_stream(script);
});
