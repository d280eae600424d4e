//! The instructions that the compiler does not find by itself: F16C's conversions.

use half::f16;

/// Conversions of eight lanes, in the instruction set of the function that made this.
pub trait Cpu {
    /// Converts exactly.
    fn widen_f16(&self, lanes: [f16; 8]) -> [f32; 8];
    /// Rounds to nearest even.
    fn narrow_f16(&self, lanes: [f32; 8]) -> [f16; 8];
}

impl<W: Fn([f16; 8]) -> [f32; 8], N: Fn([f32; 8]) -> [f16; 8]> Cpu for (W, N) {
    #[inline(always)]
    fn widen_f16(&self, lanes: [f16; 8]) -> [f32; 8] {
        self.0(lanes)
    }

    #[inline(always)]
    fn narrow_f16(&self, lanes: [f32; 8]) -> [f16; 8] {
        self.1(lanes)
    }
}

/// The [`Cpu`] of the enclosing multiversioned function. Its closures inherit that function's
/// target features, which is what makes the intrinsics safe to call.
macro_rules! this_cpu {
    () => {{
        use half::f16;
        multiversion::target::match_target! {
            "x86_64+f16c" => {
                use bytemuck::cast;
                use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph};
                (
                    |lanes: [f16; 8]| -> [f32; 8] { cast(_mm256_cvtph_ps(cast(lanes))) },
                    |lanes: [f32; 8]| -> [f16; 8] {
                        cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(lanes)))
                    },
                )
            }
            _ => (
                |lanes: [f16; 8]| lanes.map(f16::to_f32),
                |lanes: [f32; 8]| lanes.map(f16::from_f32),
            ),
        }
    }};
}
pub(super) use this_cpu;
