//! Block quantisation: a stock switch adds only integers, so floats travel scaled by a power of two
//! that all workers agree on.

/// The exponent that says "this block has no sum". Upstream's client turns it into NaN as well, since
/// with two workers or more its scale becomes zero.
const POISON: i8 = i8::MAX;

/// The least `e` such that every magnitude in `block` is below 2^e, as far as an `i8` can say.
pub fn exponent(block: &[f32]) -> i8 {
    let largest = block.iter().map(|value| value.abs().to_bits()).max();
    let biased = (largest.unwrap_or(0) >> 23) as i32;
    // Upstream lets this wrap, which hides NaN and infinity behind the other workers' exponents.
    i8::try_from(biased - 126).unwrap_or(POISON)
}

/// How one block's values map to integers.
#[derive(Clone, Copy, Debug)]
pub struct Scale {
    factor: f64,
    /// The largest magnitude that one worker may send, so that the sum cannot wrap.
    limit: i32,
    /// How many top bits of the sum mean nothing.
    spare_bits: u32,
}

impl Scale {
    /// The scale for a block whose largest exponent among `workers` workers is `exponent`. There is
    /// none if one of them has NaN or an infinity there, or if the sum might overflow.
    pub fn new(workers: usize, exponent: i8) -> Option<Self> {
        let range = workers as f64 * 2f64.powi(exponent.into());
        if exponent == POISON || (range as f32).is_infinite() {
            return None;
        }
        let limit = i32::MAX / workers as i32;
        let factor = (f64::from(i32::MAX) / range) as f32;
        Some(if factor.is_finite() {
            Self {
                factor: factor.into(),
                limit,
                spare_bits: 0,
            }
        } else {
            // A zero or tiny block. Upstream's scale is infinite here, and it sends 0 or i32::MIN for
            // each value. Keeping clear of the top bit lets our workers ignore that.
            Self {
                factor: f64::from(1 << 29) / range,
                limit,
                spare_bits: 1,
            }
        })
    }

    /// The integer that stands for `value`.
    #[inline]
    pub fn quantise(self, value: f32) -> i32 {
        let scaled = f64::from(value) * self.factor;
        ((scaled + 0.5f64.copysign(scaled)) as i32).clamp(-self.limit, self.limit)
    }

    /// The value that a `sum` of such integers stands for.
    #[inline]
    pub fn restore(self, sum: i32) -> f32 {
        (f64::from(sum << self.spare_bits >> self.spare_bits) / self.factor) as f32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sum(values: &[f32]) -> Option<f32> {
        let largest = values.iter().map(|&value| exponent(&[value])).max()?;
        let scale = Scale::new(values.len(), largest)?;
        let total = values
            .iter()
            .map(|&value| scale.quantise(value))
            .fold(0, i32::wrapping_add);
        Some(scale.restore(total))
    }

    #[test]
    fn the_exponent_and_scale_are_upstreams() {
        assert_eq!(
            [0.0, 0.75, 1.0, -1000.0].map(|value| exponent(&[value])),
            [-126, 0, 1, 10]
        );
        assert_eq!(Scale::new(3, 1).unwrap().quantise(1.0), 357_913_952);
    }

    #[test]
    fn what_has_no_finite_sum_has_no_scale() {
        for bad in [
            f32::NAN,
            -f32::NAN,
            f32::INFINITY,
            f32::NEG_INFINITY,
            f32::MAX,
            1e38,
        ] {
            assert_eq!(sum(&[bad]), None);
            assert_eq!(sum(&[1.0, bad, 0.0]), None);
        }
        assert_eq!(sum(&[8e37; 5]), None);
    }

    #[test]
    fn zero_and_tiny_blocks_are_exact() {
        assert_eq!(sum(&[0.0, 0.0]), Some(0.0));
        let least = f32::from_bits(1);
        assert_eq!(sum(&[least, least, -least]), Some(least));
        assert_eq!(sum(&[1e-35, 1e-35]), Some(2e-35));
        assert_eq!(Scale::new(2, -126).unwrap().restore(i32::MIN), 0.0);
    }

    #[test]
    fn every_sum_is_within_half_a_step_for_each_worker() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..20_000 {
            let (workers, biased) = (random.usize(1..=40), random.u32(0..245));
            let largest = f32::from_bits(biased << 23 | 0x7f_ffff);
            let at_the_limit = random.bool();
            let value = |_| {
                if at_the_limit {
                    largest
                } else {
                    largest * (2.0 * random.f32() - 1.0)
                }
            };
            let values: Vec<f32> = (0..workers).map(value).collect();
            let exact: f64 = values.iter().copied().map(f64::from).sum();
            let step = workers as f64 * f64::from(largest) / f64::from(1 << 29);
            let rounding = exact.abs() * f64::from(f32::EPSILON) + 1e-45;
            let error = (f64::from(sum(&values).unwrap()) - exact).abs();
            assert!(
                error <= workers as f64 * step / 2.0 + rounding,
                "{values:?}"
            );
        }
    }
}
