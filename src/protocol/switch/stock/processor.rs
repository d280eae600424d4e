//! The sums: big-endian i32, wrapping.

use crate::protocol::reduce;

/// A set's sum. It takes its memory with its first contribution.
#[derive(Clone, Debug, Default, Hash)]
pub(super) struct Sum(Vec<u8>);

impl Sum {
    pub fn apply(&mut self, first: bool, values: &[u8]) {
        if first {
            self.0.clear();
            self.0.extend_from_slice(values);
        } else {
            reduce::add_be_i32(&mut self.0, values);
        }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }
}
