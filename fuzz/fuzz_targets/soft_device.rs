//! The software device's parser and engine, against a peer that sends anything.
#![no_main]

libfuzzer_sys::fuzz_target!(|script: &[u8]| {
    tokio_rdma_soft::fuzz::play(script);
});
