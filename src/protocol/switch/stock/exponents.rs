//! The exponents e0 and e1, with which workers agree on how to quantise a block.

/// The signed maxima of a set's exponents.
#[derive(Clone, Copy, Debug, Default, Hash)]
pub(super) struct Exponents(pub [i8; 2]);

impl Exponents {
    pub fn apply(&mut self, first: bool, theirs: [i8; 2]) {
        for (ours, theirs) in self.0.iter_mut().zip(theirs) {
            *ours = if first { theirs } else { theirs.max(*ours) };
        }
    }
}
