//! What lets the protocol's types derive `Hash`, by which the model checker tells states apart.

use std::hash::{Hash, Hasher};
use std::ops::{Deref, DerefMut};

use rustc_hash::FxHashMap;

/// A counter, a cache or a diagnosis: something that never decides what data is sent or taken.
#[derive(Clone, Copy, Debug, Default)]
pub struct Aside<T>(pub T);

impl<T> Hash for Aside<T> {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

/// A hash map that hashes by its entries, in whatever order they were added.
#[derive(Clone, Debug)]
pub struct Table<K, V>(FxHashMap<K, V>);

impl<K, V> Default for Table<K, V> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<K: Hash, V: Hash> Hash for Table<K, V> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let mut entries = Vec::from_iter(self.0.iter().map(|entry| bytes_of(&entry)));
        entries.sort();
        entries.hash(state);
    }
}

macro_rules! wraps {
    ($wrapper:ident<$($parameter:ident),*>, $inner:ty) => {
        impl<$($parameter),*> Deref for $wrapper<$($parameter),*> {
            type Target = $inner;

            #[inline(always)]
            fn deref(&self) -> &$inner {
                &self.0
            }
        }

        impl<$($parameter),*> DerefMut for $wrapper<$($parameter),*> {
            #[inline(always)]
            fn deref_mut(&mut self) -> &mut $inner {
                &mut self.0
            }
        }
    };
}
wraps!(Aside<T>, T);
wraps!(Table<K, V>, FxHashMap<K, V>);

/// All that `value` gives a hasher, so that no two values can collide.
pub fn bytes_of(value: &impl Hash) -> Vec<u8> {
    struct Recorder(Vec<u8>);

    impl Hasher for Recorder {
        fn write(&mut self, bytes: &[u8]) {
            self.0.extend_from_slice(bytes);
        }

        fn finish(&self) -> u64 {
            unreachable!("only the bytes are wanted")
        }
    }

    let mut recorder = Recorder(Vec::new());
    value.hash(&mut recorder);
    recorder.0
}
