//! Stores the JSON of one object in little memory.
//!
//! JSON is compressed, with an earlier object of the same kind as the dictionary. Neighbours in a list tend to be
//! alike, as the Pods of one Deployment are, so little more than their differences is stored.

use std::{
    borrow::Cow,
    sync::{Arc, Weak},
};

use lz4_flex::block;
use parking_lot::Mutex;

/// Shorter JSON is not compressed. The rest of the record then takes much of the memory, so compression saves little.
const MIN_PACKED_LENGTH: usize = 256;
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
            Self::Packed { bytes, length, dictionary } => {
                let bytes = block::decompress_with_dict(bytes, *length, dictionary).unwrap_or_default();
                Cow::Owned(String::from_utf8(bytes).unwrap_or_default())
            }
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
    pub(super) fn pack(&self, text: String) -> Text {
        if text.len() < MIN_PACKED_LENGTH {
            return Text::Plain(text.into());
        }
        let dictionary = self.dictionary_for(text.as_bytes());
        let bytes = block::compress_with_dict(text.as_bytes(), &dictionary);
        self.0.lock().is_poor = bytes.len() > text.len() / 3;
        // Copy the bytes, because shrinking the buffer in place would fragment the heap.
        Text::Packed { bytes: bytes.as_slice().into(), length: text.len(), dictionary }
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
                kept.extend(Some((packer.pack(text.clone()), text)).filter(|_| is_kept));
            }
            prop_assert!(kept.iter().all(|(packed, text)| packed.get() == *text));
        }
    }

    #[test]
    fn a_text_that_is_like_the_last_takes_little_room() {
        let (packer, mut random) = (Packer::default(), fastrand::Rng::with_seed(1));
        let shared = String::from_iter((0..4000).map(|_| random.alphanumeric()));
        let texts = ["a", "b"].map(|name| packer.pack(format!("{name}{shared}")));
        assert!(matches!(&texts[1], Text::Packed { bytes, .. } if bytes.len() < 100));
    }
}
