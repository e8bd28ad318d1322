//! Anonymous memory, in huge pages where it is large enough.

use std::io;
use std::ops::Range;

use memmap2::MmapMut;

/// The size of a huge page on x86-64, and on aarch64 with 4 KiB pages.
const HUGE_PAGE: usize = 2 << 20;

/// Part of a mapping. With huge pages, a card has far fewer translations to cache.
pub(crate) struct Pages {
    mapping: MmapMut,
    range: Range<usize>,
}

impl Pages {
    pub(crate) fn zeroed(len: usize) -> io::Result<Self> {
        if len < HUGE_PAGE {
            return MmapMut::map_anon(len).map(|mapping| Self {
                mapping,
                range: 0..len,
            });
        }
        // The slack lets the range start on a boundary. It is never touched, so it costs no memory.
        let mapping = MmapMut::map_anon(len.saturating_add(HUGE_PAGE))?;
        let start = mapping.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
        // A kernel without transparent huge pages refuses the advice, and uses small ones.
        #[cfg(target_os = "linux")]
        drop(mapping.advise_range(memmap2::Advice::HugePage, start, len));
        Ok(Self {
            mapping,
            range: start..start + len,
        })
    }
}

impl AsMut<[u8]> for Pages {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.mapping[self.range.clone()]
    }
}
