//! One suite for every implementation of the device traits.
//!
//! Each case runs on the fabric that `TOKIO_RDMA_FABRIC` names (`soft` unless set), and on the
//! in-memory fabric. Where devices differ, [`differences`] says what each must do.

/// Turns each `async fn(Rig)` into a test per fabric. One that is not listed is dead code.
macro_rules! cases {
    ($($case:ident),* $(,)?) => {$(
        mod $case {
            #[test]
            fn on_the_fabric() {
                crate::fabrics::on_the_fabric(super::$case);
            }

            #[test]
            fn in_memory() {
                crate::fabrics::in_memory(super::$case);
            }
        }
    )*};
}

mod differences;
mod fabrics;
mod handshake;
mod operations;
mod protection;
mod queues;
mod teardown;
