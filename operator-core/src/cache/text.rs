//! Stores the JSON of one object in little memory.
//!
//! JSON is compressed, with an earlier object of the same kind as the dictionary. Neighbours in a list tend to be
//! alike, as the Pods of one Deployment are, so little more than their differences is stored.

use std::{
    borrow::Cow,
    cell::Cell,
    sync::{Arc, Weak},
};

use lz4_flex::block;
use parking_lot::Mutex;

/// Shorter JSON is not compressed. The rest of the record then takes much of the memory, so compression saves little.
const MIN_PACKED_LENGTH: usize = 256;
/// The longest buffer that a thread keeps for reuse.
const MAX_KEPT_BUFFER: usize = 64 << 10;
const CACHE_LINE: usize = 64;
const MAX_DICTIONARY_LENGTH: usize = 16 << 10;
/// A dictionary is used for at least this many objects before it is replaced, which bounds the memory that dictionaries
/// take.
const MIN_DICTIONARY_USES: u32 = 32;

pub(super) enum Text {
    Plain(Box<str>),
    Packed { bytes: Box<[u8]>, length: usize, dictionary: Arc<Box<[u8]>> },
}

impl Text {
    pub(super) fn get(&self) -> Cow<'_, str> {
        match self {
            Self::Plain(text) => Cow::Borrowed(text),
            Self::Packed { .. } => Cow::Owned(self.read(str::to_owned)),
        }
    }

    pub(super) fn read<T>(&self, read: impl FnOnce(&str) -> T) -> T {
        let mut buffer;
        read(match self {
            Self::Plain(text) => text,
            Self::Packed { bytes, length, dictionary } => {
                buffer = Buffer::borrow();
                let text = buffer.of_length(*length);
                let length = block::decompress_into_with_dict(bytes, text, dictionary).unwrap_or(0);
                str::from_utf8(&text[..length]).unwrap_or_default()
            }
        })
    }

    /// Prefetches the text, by reading one byte of each cache line. The caller must use the result, or the compiler
    /// drops the reads.
    pub(super) fn touch(&self) -> u8 {
        let bytes = match self {
            Self::Plain(text) => text.as_bytes(),
            Self::Packed { bytes, .. } => bytes,
        };
        bytes.iter().step_by(CACHE_LINE).chain(bytes.last()).fold(0, |all, byte| all ^ byte)
    }
}

thread_local! {
    static SPARE_BUFFER: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// Room for the JSON of one object, which each thread reuses. Besides taking time, short-lived allocations leave holes
/// between those of the cached objects.
struct Buffer(Vec<u8>);

impl Buffer {
    fn borrow() -> Self {
        Self(SPARE_BUFFER.try_with(Cell::take).unwrap_or_default())
    }

    /// The bytes are whatever the last user has left.
    fn of_length(&mut self, length: usize) -> &mut [u8] {
        self.0.resize(length.max(self.0.len()), 0);
        &mut self.0[..length]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.0.len() <= MAX_KEPT_BUFFER {
            let _ = SPARE_BUFFER.try_with(|spare| spare.set(std::mem::take(&mut self.0)));
        }
    }
}

/// Compresses the objects of one kind.
#[derive(Default)]
pub(super) struct Packer(Mutex<Dictionary>);

#[derive(Default)]
struct Dictionary {
    /// A weak reference, so that the dictionary is freed with the last object that was compressed with it.
    bytes: Weak<Box<[u8]>>,
    uses: u32,
    is_poor: bool,
}

impl Packer {
    /// Packs the text that consists of `head` and `tail`.
    pub(super) fn pack(&self, [head, tail]: [&str; 2]) -> Text {
        let (length, plain) = (head.len() + tail.len(), || Text::Plain([head, tail].concat().into()));
        if length < MIN_PACKED_LENGTH {
            return plain();
        }
        let mut buffer = Buffer::borrow();
        let (text, bytes) =
            buffer.of_length(length + block::get_maximum_output_size(length)).split_at_mut(length);
        text[..head.len()].copy_from_slice(head.as_bytes());
        text[head.len()..].copy_from_slice(tail.as_bytes());
        let dictionary = self.dictionary_for(text);
        let Ok(packed_length) = block::compress_into_with_dict(text, bytes, &dictionary) else {
            return plain();
        };
        self.0.lock().is_poor = packed_length > length / 3;
        Text::Packed { bytes: bytes[..packed_length].into(), length, dictionary }
    }

    fn dictionary_for(&self, text: &[u8]) -> Arc<Box<[u8]>> {
        let mut current = self.0.lock();
        current.uses = current.uses.saturating_add(1);
        let known =
            current.bytes.upgrade().filter(|_| !current.is_poor || current.uses < MIN_DICTIONARY_USES);
        known.unwrap_or_else(|| {
            let new = Arc::new(text.get(..MAX_DICTIONARY_LENGTH).unwrap_or(text).into());
            *current = Dictionary { bytes: Arc::downgrade(&new), ..Dictionary::default() };
            new
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded(16))]

        #[test]
        fn every_text_comes_back_whatever_was_packed_or_dropped_before(texts in prop::collection::vec(("\\PC{0,40}", 0..600usize, any::<bool>()), 80)) {
            let (packer, mut kept) = (Packer::default(), Vec::new());
            for (chunk, times, is_kept) in texts {
                let text = String::from_iter((0..times).map(|number| format!("{chunk}{}", number * times)));
                kept.extend(Some((packer.pack(text.split_at(text.floor_char_boundary(100)).into()), text)).filter(|_| is_kept));
            }
            prop_assert!(kept.iter().all(|(packed, text)| packed.get() == *text));
        }
    }

    #[test]
    fn a_text_can_be_read_while_another_is_being_read() {
        let (packer, [first, second]) = (Packer::default(), ["a", "b"].map(|letter| letter.repeat(1000)));
        let [outer, inner] = [&first, &second].map(|text| packer.pack([text, ""]));
        outer.read(|outer| inner.read(|inner| assert_eq!([outer, inner], [&first, &second])));
    }

    #[test]
    fn a_text_that_is_like_the_last_takes_little_room() {
        let (packer, mut random) = (Packer::default(), fastrand::Rng::with_seed(1));
        let shared = String::from_iter((0..4000).map(|_| random.alphanumeric()));
        let texts = ["a", "b"].map(|name| packer.pack([name, &shared]));
        assert!(matches!(&texts[1], Text::Packed { bytes, .. } if bytes.len() < 100));
    }
}
