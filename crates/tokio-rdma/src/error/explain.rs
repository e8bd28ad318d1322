//! The numbers that devices and peers report, as causes and cures.
//!
//! Each text carries the raw name, by which the troubleshooting page can be searched.

use std::{fmt, io};

use tokio_rdma_device::{AsyncEvent, CmEvent, Completion, Opcode, Status};

use super::{Error, ErrorKind};

/// The kind of request that a completion belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verb {
    Atomic,
    Read,
    Write,
    WriteWithImmediate,
    Send,
    Receive,
}

impl Verb {
    #[inline]
    pub(crate) fn of(opcode: &Opcode) -> Self {
        match opcode {
            Opcode::FetchAdd { .. } | Opcode::CompareSwap { .. } => Self::Atomic,
            Opcode::Read { .. } => Self::Read,
            Opcode::Write {
                immediate: None, ..
            } => Self::Write,
            Opcode::Write {
                immediate: Some(_), ..
            } => Self::WriteWithImmediate,
            Opcode::Send { .. } => Self::Send,
        }
    }

    /// Whether it counts against the depths, and whether fences wait for it.
    #[inline]
    pub(crate) fn fetches(self) -> bool {
        matches!(self, Self::Atomic | Self::Read)
    }

    /// Whether it stalls while the peer has no receive posted.
    #[inline]
    pub(crate) fn needs_receive(self) -> bool {
        matches!(self, Self::Send | Self::WriteWithImmediate)
    }

    /// The access flag that it needs of the peer's queue pair and region.
    fn right(self) -> &'static str {
        match self {
            Self::Atomic => "IBV_ACCESS_REMOTE_ATOMIC",
            Self::Read => "IBV_ACCESS_REMOTE_READ",
            _ => "IBV_ACCESS_REMOTE_WRITE",
        }
    }
}

impl fmt::Display for Verb {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Atomic => "an atomic",
            Self::Read => "a READ",
            Self::Write => "a WRITE",
            Self::WriteWithImmediate => "a WRITE with immediate data",
            Self::Send => "a SEND",
            Self::Receive => "a receive",
        })
    }
}

/// `ibv_wc_status`, by number.
const STATUS_NAMES: [&str; 24] = [
    "SUCCESS",
    "LOC_LEN_ERR",
    "LOC_QP_OP_ERR",
    "LOC_EEC_OP_ERR",
    "LOC_PROT_ERR",
    "WR_FLUSH_ERR",
    "MW_BIND_ERR",
    "BAD_RESP_ERR",
    "LOC_ACCESS_ERR",
    "REM_INV_REQ_ERR",
    "REM_ACCESS_ERR",
    "REM_OP_ERR",
    "RETRY_EXC_ERR",
    "RNR_RETRY_EXC_ERR",
    "LOC_RDD_VIOL_ERR",
    "REM_INV_RD_REQ_ERR",
    "REM_ABORT_ERR",
    "INV_EECN_ERR",
    "INV_EEC_STATE_ERR",
    "FATAL_ERR",
    "RESP_TIMEOUT_ERR",
    "GENERAL_ERR",
    "TM_ERR",
    "TM_RNDV_INCOMPLETE",
];

const SEE_KERNEL_LOG: &str = "see `dmesg` for the driver's account, and connect again";

/// Why a request failed. A flush is a consequence of something else, and gives `None`.
#[cold]
pub(crate) fn completion(completion: &Completion, verb: Verb) -> Option<Error> {
    use ErrorKind::*;
    let right = verb.right();
    let (kind, text) = match (completion.status, verb) {
        (Status::WR_FLUSH_ERR, _) => return None,
        // Soft-RoCE reports an oversized message with the second of each pair of statuses.
        (Status::LOC_LEN_ERR | Status::LOC_QP_OP_ERR, Verb::Receive) => (
            TooLong,
            "the peer sent a message that is longer than the receive buffer: raise the size in \
             `Options::receive_pool`, or post longer buffers"
                .into(),
        ),
        (Status::REM_INV_REQ_ERR | Status::REM_OP_ERR, Verb::Send) => (
            TooLong,
            "the peer could not take a SEND, most likely because it is longer than the peer's \
             receive buffer: send less, or raise the size in the peer's `Options::receive_pool`"
                .into(),
        ),
        (Status::REM_INV_REQ_ERR, _) => (
            InvalidRequest,
            format!(
                "the peer's queue pair refused {verb} as a \"remote invalid request\": its \
                 qp_access_flags lack {right}, which the peer must set with ibv_modify_qp"
            ),
        ),
        (Status::REM_ACCESS_ERR, _) => (
            RemoteAccess,
            format!(
                "the peer's region refused {verb}: it was registered without {right}, has been \
                 revoked, belongs to another domain, or is not where the descriptor says; get a \
                 fresh descriptor over this connection"
            ),
        ),
        (Status::REM_OP_ERR | Status::REM_ABORT_ERR, _) => (
            RemoteFailure,
            format!("the peer's device could not carry out {verb}: see the peer's log"),
        ),
        (Status::BAD_RESP_ERR, _) => (
            RemoteFailure,
            format!("the peer's reply to {verb} made no sense: check its driver and firmware"),
        ),
        (Status::RETRY_EXC_ERR | Status::RESP_TIMEOUT_ERR, _) => (
            PeerLost,
            format!(
                "the peer did not answer {verb}: it has crashed, its queue pair has failed, the \
                 link is down or the MTUs differ; on a lossy path raise `Options::ack_timeout`"
            ),
        ),
        (Status::RNR_RETRY_EXC_ERR, _) => (
            ReceiverNotReady,
            format!(
                "the peer posted no receive for {verb}: it must turn receiving on, with \
                 `Options::receive_pool`"
            ),
        ),
        (Status::LOC_ACCESS_ERR, _) => (
            RemoteAccess,
            "the peer sent a WRITE with immediate data that no region of this end allows: check \
             the descriptor that it was given"
                .into(),
        ),
        (Status::LOC_PROT_ERR | Status::LOC_LEN_ERR | Status::LOC_QP_OP_ERR, _) => (
            DeviceFailed,
            format!("the local device refused {verb} or its buffer: {SEE_KERNEL_LOG}"),
        ),
        _ => (
            DeviceFailed,
            format!("the local device failed {verb}: {SEE_KERNEL_LOG}"),
        ),
    };
    let Completion {
        status: Status(number),
        vendor_error,
        ..
    } = *completion;
    let name = STATUS_NAMES.get(number as usize).unwrap_or(&"UNKNOWN");
    let raw = format!("IBV_WC_{name}, status {number}, vendor error {vendor_error:#x}");
    Some(Error::new(kind, format!("{text} [{raw}]")))
}

/// The cause to give when requests were flushed and no event said why.
pub(crate) fn unexplained_flush() -> Error {
    Error::new(
        ErrorKind::DeviceFailed,
        "the queue pair entered the error state and the device gave no reason: most often the \
         peer made a request that this end refused, so see the peer's error; else the link went \
         down [IBV_WC_WR_FLUSH_ERR]",
    )
}

/// The cause of a connection that this end closed in good order.
pub(crate) fn closed() -> Error {
    Error::new(ErrorKind::Closed, "this end closed the connection")
}

/// The cause of a connection whose tasks have been dropped.
pub(crate) fn runtime_gone() -> Error {
    Error::new(
        ErrorKind::Closed,
        "the Tokio runtime on which the connection was made has shut down: keep it alive for as \
         long as the connection",
    )
}

/// The cause of a connection that was being set up when its completion queue failed.
pub(crate) fn shard_failed() -> Error {
    let message = "the completion queue failed during the handshake: connect again";
    Error::new(ErrorKind::DeviceFailed, message)
}

/// A completion that matches no posted request.
#[cold]
pub(crate) fn stray_completion(completion: &Completion) -> Error {
    let message = format!(
        "the device completed a request that was never posted (wr_id {:#x}): {SEE_KERNEL_LOG}",
        completion.id
    );
    Error::new(ErrorKind::DeviceFailed, message)
}

/// A call on the data path that the provider refused.
#[cold]
pub(crate) fn refused_call(call: &str, error: io::Error) -> Error {
    let message = format!("the device refused {call} ({error}): {SEE_KERNEL_LOG}");
    Error::new(ErrorKind::DeviceFailed, message).with_source(error)
}

/// The cause, if `event` ends a connection or a handshake.
pub(crate) fn event(event: &CmEvent) -> Option<Error> {
    use ErrorKind::*;
    let failed = |kind, status: i32, text: &str, name: &str| {
        let os = io::Error::from_raw_os_error(status.saturating_neg());
        Error::new(kind, format!("{text} [RDMA_CM_EVENT_{name}, {os}]")).with_source(os)
    };
    Some(match *event {
        CmEvent::AddrError { status } => failed(
            Unreachable,
            status,
            "the address could not be resolved to an RDMA device: check that the host is up, and \
             that the interface which `ip route get` names for it is listed by `rdma link`",
            "ADDR_ERROR",
        ),
        CmEvent::RouteError { status } => failed(
            Unreachable,
            status,
            "no route leads to the peer: check the port's state and, on InfiniBand, that a subnet \
             manager runs",
            "ROUTE_ERROR",
        ),
        CmEvent::Unreachable { status } => failed(
            Unreachable,
            status,
            "the peer did not answer the handshake: check that its host is up, has an RDMA device \
             on that address, and that no firewall drops UDP port 4791",
            "UNREACHABLE",
        ),
        CmEvent::ConnectError { status } => failed(
            Other,
            status,
            "the handshake broke off: the peer went away, runs on another fabric, or granted a \
             depth beyond this device's limit",
            "CONNECT_ERROR",
        ),
        CmEvent::Rejected {
            status,
            ref private_data,
        } => rejection(status, private_data),
        CmEvent::Disconnected { .. } => Error::new(
            Disconnected,
            "the peer closed the connection, or its process ended [RDMA_CM_EVENT_DISCONNECTED]",
        ),
        CmEvent::DeviceRemoval => device_removed(),
        CmEvent::Async(event) => return async_event(event),
        _ => return None,
    })
}

pub(crate) fn device_removed() -> Error {
    Error::new(
        ErrorKind::DeviceFailed,
        "the RDMA device was removed: make a new endpoint once it is back \
         [RDMA_CM_EVENT_DEVICE_REMOVAL]",
    )
}

fn async_event(event: AsyncEvent) -> Option<Error> {
    use ErrorKind::*;
    let (kind, text) = match event {
        AsyncEvent::QP_REQ_ERR => (
            InvalidRequest,
            "this end's queue pair refused a request of the peer: a misaligned atomic, a message \
             that is too long, or more READs and atomics than the agreed responder_resources \
             [IBV_EVENT_QP_REQ_ERR]",
        ),
        AsyncEvent::QP_ACCESS_ERR => (
            RemoteAccess,
            "the peer reached for memory that is not shared with it: a wrong or revoked rkey, an \
             address outside the region, or a right that the region lacks \
             [IBV_EVENT_QP_ACCESS_ERR]",
        ),
        AsyncEvent::QP_FATAL => (
            DeviceFailed,
            "the queue pair failed: see `dmesg`, and connect again [IBV_EVENT_QP_FATAL]",
        ),
        AsyncEvent::CQ_ERR => (
            DeviceFailed,
            "the completion queue failed: see `dmesg`, and connect again, which opens a new one \
             [IBV_EVENT_CQ_ERR]",
        ),
        AsyncEvent::DEVICE_FATAL => (
            DeviceFailed,
            "the RDMA device failed: see `dmesg`, and make a new endpoint once it has been reset \
             [IBV_EVENT_DEVICE_FATAL]",
        ),
        AsyncEvent::PORT_ERR => (
            DeviceFailed,
            "the local port went down: check the cable and `rdma link` [IBV_EVENT_PORT_ERR]",
        ),
        _ => return None,
    };
    Some(Error::new(kind, text))
}

fn rejection(status: i32, data: &[u8]) -> Error {
    use ErrorKind::*;
    const NOBODY: &str = "nobody is listening on that port: check the address, and that the \
                          server runs on the same fabric";
    const REFUSED: &str = "the peer's application refused the connection";
    let raw = format!("[RDMA_CM_EVENT_REJECTED, status {status}]");
    // iWARP has errnos for reasons. It tells the two main ones apart only by the data.
    let refused_by_tcp = status < 0
        && io::Error::from_raw_os_error(status.saturating_neg()).kind()
            == io::ErrorKind::ConnectionRefused;
    let (kind, text) = match status {
        8 => (NotListening, NOBODY),
        _ if refused_by_tcp && data.is_empty() => (NotListening, NOBODY),
        _ if status == 28 || status < 0 => {
            let said = as_text(data)
                .map(|text| format!(", saying {text:?}"))
                .unwrap_or_default();
            return Error::new(Rejected, format!("{REFUSED}{said} {raw}")).with_reject_data(data);
        }
        4 => (
            TimedOut,
            "the peer gave up before the handshake ended: accept sooner",
        ),
        1..=3 => (
            ResourceExhausted,
            "the peer has no resources for another connection: try later",
        ),
        10 => (
            Rejected,
            "the peer still remembers an older connection of this end: try again",
        ),
        12 => (
            Unreachable,
            "the peer does not own that GID: compare `rdma link` with `ip addr`",
        ),
        26 => (
            Rejected,
            "the peer cannot use this path's MTU: give both interfaces the same",
        ),
        27 => (
            InsufficientDepth,
            "the peer has too few responder_resources: lower `Options::initiator_depth`",
        ),
        _ => (
            Rejected,
            "the peer's connection manager refused: look the status up in ib_cm.h",
        ),
    };
    Error::new(kind, format!("{text} {raw}"))
}

/// Padded private data as text, if that is what it is.
fn as_text(data: &[u8]) -> Option<&str> {
    let text = str::from_utf8(data).ok()?.trim_end_matches('\0');
    (!text.is_empty() && !text.contains(char::is_control)).then_some(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rejected(status: i32, data: &[u8]) -> Error {
        event(&CmEvent::Rejected {
            status,
            private_data: data.to_vec(),
        })
        .unwrap()
    }

    #[test]
    fn every_status_but_a_flush_is_explained_by_name() {
        for number in (1..30).chain([u32::MAX]) {
            let failed = Completion {
                status: Status(number),
                ..Completion::default()
            };
            let name = STATUS_NAMES.get(number as usize).unwrap_or(&"UNKNOWN");
            match completion(&failed, Verb::Atomic) {
                Some(error) => assert!(error.to_string().contains(&format!("IBV_WC_{name},"))),
                None => assert_eq!(failed.status, Status::WR_FLUSH_ERR),
            }
        }
    }

    #[test]
    fn nobody_listening_differs_from_a_refusal() {
        assert_eq!(rejected(8, &[0; 148]).kind(), ErrorKind::NotListening);
        assert_eq!(rejected(8, &[0; 148]).reject_data(), None);
        let refused = rejected(28, b"full\0\0");
        assert_eq!(refused.kind(), ErrorKind::Rejected);
        assert_eq!(refused.reject_data(), Some(&b"full\0\0"[..]));
        assert!(refused.to_string().contains("saying \"full\""));
    }

    #[test]
    fn a_peer_cannot_put_control_characters_or_a_panic_into_an_error() {
        assert!(!rejected(28, b"\x1b[2J").to_string().contains("saying"));
        assert_eq!(rejected(i32::MIN, b"").kind(), ErrorKind::Rejected);
    }
}
