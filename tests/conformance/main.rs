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
                crate::rig::on_the_fabric(super::$case);
            }

            #[test]
            fn in_memory() {
                crate::rig::in_memory(super::$case);
            }
        }
    )*};
}

mod differences;
mod end;
mod handshake;
mod operations;
mod protection;
mod queues;
mod rig;
mod teardown;
