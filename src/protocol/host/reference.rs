//! What a reduction gives on a layout, worked out on whole tensors, to check results by.

use crate::protocol::collective::{Call, Tiers, WireFormat};
use crate::protocol::reduce;
use crate::protocol::wire::Rank;

/// The reduction of `inputs`, one for each rank, when the ranks are on these `hosts`.
pub fn reduced(call: &Call, hosts: &[Vec<Rank>], inputs: &[&[u8]]) -> Vec<u8> {
    let (dtype, len) = (call.wire_type(), inputs[0].len());
    let is_narrow = call.wire != WireFormat::Exact;
    let wire_len = len >> usize::from(is_narrow);
    let on_the_wire = |input: &&[u8]| {
        let mut coded = input[..wire_len].to_vec();
        if is_narrow {
            reduce::narrow(dtype, input, &mut coded);
        }
        coded
    };
    let inputs = Vec::from_iter(inputs.iter().map(on_the_wire));
    let fold = |parts: Vec<&Vec<u8>>, divisor: f64| {
        let (parts, mut out) = (parts.into_iter().map(Vec::as_slice), vec![0; wire_len]);
        reduce::reduce_over(dtype, call.op, divisor, parts, &mut out);
        out
    };
    // Integers are the same in any order, and their mean is that of all the ranks at once.
    let result = if !dtype.is_float() || hosts.len() == 1 || hosts.len() == inputs.len() {
        fold(inputs.iter().collect(), inputs.len() as f64)
    } else {
        let tiers = Tiers {
            ranks: inputs.len(),
            largest_host: hosts.iter().map(Vec::len).max().unwrap_or(1),
        };
        let of_host = |ranks: &Vec<Rank>| {
            let parts = ranks.iter().map(|&rank| &inputs[usize::from(rank)]);
            fold(parts.collect(), tiers.host_divisor(dtype))
        };
        let parts = Vec::from_iter(hosts.iter().map(of_host));
        fold(parts.iter().collect(), tiers.divisor(dtype))
    };
    if !is_narrow {
        return result;
    }
    let mut wide = vec![0; len];
    reduce::widen(dtype, &result, &mut wide);
    wide
}
