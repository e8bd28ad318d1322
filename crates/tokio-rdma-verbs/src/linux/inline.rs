//! Finds out how much inline data a device takes, which no query says.

use std::io;
use std::sync::Mutex;

use tokio_rdma_device::QueueSizes;

use super::util::lock;

/// The sizes that a device last granted after it had refused more inline data. They are remembered
/// because some drivers log each refusal.
///
/// mlx5 limits the bytes of the whole send queue, so a refusal says nothing of a smaller queue.
#[derive(Debug, Default)]
pub(super) struct InlineLimit(Mutex<Option<QueueSizes>>);

impl InlineLimit {
    /// Calls `create` with the inline size of `wish`, and halves that size until the call succeeds.
    pub fn lowering<T>(
        &self,
        wish: QueueSizes,
        mut create: impl FnMut(u32) -> io::Result<T>,
    ) -> io::Result<T> {
        let known = *lock(&self.0);
        let mut inline = known
            .filter(|known| known.send <= wish.send && known.segments <= wish.segments)
            .map_or(wish.inline, |known| known.inline.min(wish.inline));
        let mut refused = false;
        loop {
            match create(inline) {
                Ok(created) => {
                    if refused {
                        *lock(&self.0) = Some(QueueSizes { inline, ..wish });
                    }
                    return Ok(created);
                }
                Err(error) if inline == 0 => return Err(error),
                // A lack of memory is temporary, so it is not remembered.
                Err(error) => refused = error.kind() == io::ErrorKind::InvalidInput,
            }
            inline = if inline >= 32 {
                (inline / 2).min(1024)
            } else {
                0
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The amounts that a device is asked for if it fails those above `most` with `errno`.
    fn asked(limit: &InlineLimit, (send, inline): (u32, u32), most: u32, errno: i32) -> Vec<u32> {
        let mut asked = Vec::new();
        let created = limit.lowering(sizes(send, inline), |inline| {
            asked.push(inline);
            match inline > most {
                true => Err(io::Error::from_raw_os_error(errno)),
                false => Ok(()),
            }
        });
        created.unwrap();
        asked
    }

    fn sizes(send: u32, inline: u32) -> QueueSizes {
        QueueSizes {
            send,
            receive: 0,
            segments: 8,
            inline,
        }
    }

    #[test]
    fn the_wish_falls_until_it_is_granted() {
        let asked = |wish, most| asked(&InlineLimit::default(), (128, wish), most, libc::EINVAL);
        assert_eq!(asked(220, 512), [220]);
        assert_eq!(asked(256, 101), [256, 128, 64]);
        assert_eq!(asked(u32::MAX, 512), [u32::MAX, 1024, 512]);
        assert_eq!(asked(64, 0), [64, 32, 16, 0]);
    }

    #[test]
    fn a_failure_without_inline_data_is_final() {
        let refuse = |inline| Err::<(), _>(io::Error::other(format!("{inline} bytes")));
        let error = InlineLimit::default().lowering(sizes(128, 64), refuse);
        assert_eq!(error.unwrap_err().to_string(), "0 bytes");
    }

    #[test]
    fn a_device_is_not_asked_twice_for_what_it_refused() {
        let limit = InlineLimit::default();
        assert_eq!(asked(&limit, (128, 16), 64, libc::EINVAL), [16]);
        assert_eq!(asked(&limit, (128, 128), 64, libc::EINVAL), [128, 64]);
        assert_eq!(asked(&limit, (256, 128), 64, libc::EINVAL), [64]);
    }

    #[test]
    fn a_long_queue_does_not_cost_shorter_ones_their_inline_data() {
        let limit = InlineLimit::default();
        assert_eq!(asked(&limit, (6000, 128), 64, libc::EINVAL), [128, 64]);
        assert_eq!(asked(&limit, (128, 128), 512, libc::EINVAL), [128]);
    }

    #[test]
    fn a_lack_of_memory_is_forgotten() {
        let limit = InlineLimit::default();
        assert_eq!(asked(&limit, (128, 128), 64, libc::ENOMEM), [128, 64]);
        assert_eq!(asked(&limit, (128, 128), 512, libc::ENOMEM), [128]);
    }
}
