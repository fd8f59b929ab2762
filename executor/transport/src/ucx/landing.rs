//! Where a message's body goes, and its copy there from UCX's own buffer.

use crate::Address;

/// Gives the place for a body of some length with this header, and who reads it there. `None` refuses the message.
pub type Landing = Box<dyn FnMut(&[u8], u64) -> Option<(Address, Reader)> + Send>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reader {
    Cpu,
    Gpu,
}

/// # Safety
/// The body's length may be written at `place`, which lies apart from it.
pub(super) unsafe fn copy_body(body: &[u8], place: *mut u8, reader: Reader) {
    // SAFETY: as the caller promises.
    unsafe {
        let streamed = if reader == Reader::Gpu { stream(body, place) } else { 0 };
        let rest = &body[streamed..];
        place.add(streamed).copy_from_nonoverlapping(rest.as_ptr(), rest.len());
    }
}

/// Copies a long body's whole 16-byte words with non-temporal stores, and gives how many bytes that was. An ordinary
/// store first fetches its line from memory, and then keeps it in this core's cache, where a GPU has no use for it.
///
/// # Safety
/// As for [`copy_body`].
#[cfg(target_arch = "x86_64")]
unsafe fn stream(body: &[u8], place: *mut u8) -> usize {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};
    /// A shorter body does not repay the fence, and may be LL data, which the proxy itself reads next.
    const SHORTEST_STREAMED: usize = 32 << 10;

    let place = place.cast::<__m128i>();
    if body.len() < SHORTEST_STREAMED || !place.is_aligned() {
        return 0;
    }
    let (words, _) = body.as_chunks::<{ size_of::<__m128i>() }>();
    // SAFETY: the place is aligned and has room. The fence orders these stores before the flag that follows the body.
    unsafe {
        for (index, word) in words.iter().enumerate() {
            _mm_stream_si128(place.add(index), _mm_loadu_si128(word.as_ptr().cast()));
        }
        _mm_sfence();
    }
    size_of_val(words)
}

/// Arm's cores stop fetching lines by themselves when they see a long run of stores.
#[cfg(not(target_arch = "x86_64"))]
unsafe fn stream(_: &[u8], _: *mut u8) -> usize {
    0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_body_of_any_length_lands_whole_and_alone_at_any_address() {
        let bytes: Vec<u8> = (0..40_000u32).map(|it| (it % 251 + 1) as u8).collect();
        for (offset, length) in [(0, 0), (0, 100), (0, 32 << 10), (16, 39_001), (3, 39_000)] {
            for reader in [Reader::Cpu, Reader::Gpu] {
                let (mut words, body) = (vec![0u128; 2500], &bytes[1..=length]);
                // SAFETY: the words are longer than any offset and body together.
                unsafe { copy_body(body, words.as_mut_ptr().cast::<u8>().add(offset), reader) };
                let found: Vec<_> = words.iter().flat_map(|it| it.to_ne_bytes()).collect();
                assert_eq!(&found[offset..][..length], body);
                assert_eq!(found.iter().filter(|&&it| it != 0).count(), length);
            }
        }
    }
}
