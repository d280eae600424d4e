//! Moving blocks of elements between their stored type and the type that arithmetic uses.
//!
//! Everything here is inlined into a multiversioned loop, whose instruction set it then shares.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::{bf16, f16};
use multiversion::multiversion;

use super::cpu::{Cpu, this_cpu};

/// A stored type on which arithmetic is done in `Wide`.
pub trait Widen<Wide>: Pod {
    /// Converts `narrow` exactly.
    fn widen(cpu: &impl Cpu, narrow: &[Self], wide: &mut [Wide]);
    /// Converts `wide`, rounding floats to nearest even.
    fn narrow(cpu: &impl Cpu, wide: &[Wide], narrow: &mut [Self]);
}

#[inline(always)]
fn convert<A: Copy, B>(from: &[A], to: &mut [B], one: impl Fn(A) -> B) {
    for (to, from) in to.iter_mut().zip(from) {
        *to = one(*from);
    }
}

impl<T: Pod> Widen<T> for T {
    #[inline(always)]
    fn widen(_: &impl Cpu, narrow: &[T], wide: &mut [T]) {
        wide.copy_from_slice(narrow);
    }

    #[inline(always)]
    fn narrow(_: &impl Cpu, wide: &[T], narrow: &mut [T]) {
        narrow.copy_from_slice(wide);
    }
}

macro_rules! widen_integers {
    ($($narrow:ty => $wide:ty),*) => {$(
        impl Widen<$wide> for $narrow {
            #[inline(always)]
            fn widen(_: &impl Cpu, narrow: &[Self], wide: &mut [$wide]) {
                convert(narrow, wide, <$wide>::from);
            }

            #[inline(always)]
            fn narrow(_: &impl Cpu, wide: &[$wide], narrow: &mut [Self]) {
                convert(wide, narrow, |x| x as Self);
            }
        }
    )*};
}

widen_integers!(i8 => i32, u8 => i32, i16 => i32, i32 => i64, u32 => i64, i64 => i128, u64 => i128);

impl Widen<f32> for f16 {
    #[inline(always)]
    fn widen(cpu: &impl Cpu, narrow: &[Self], wide: &mut [f32]) {
        let (narrow, wide) = (narrow.as_chunks(), wide.as_chunks_mut());
        convert(narrow.0, wide.0, |eight| cpu.widen_f16(eight));
        convert(narrow.1, wide.1, f16::to_f32);
    }

    #[inline(always)]
    fn narrow(cpu: &impl Cpu, wide: &[f32], narrow: &mut [Self]) {
        let (wide, narrow) = (wide.as_chunks(), narrow.as_chunks_mut());
        convert(wide.0, narrow.0, |eight| cpu.narrow_f16(eight));
        convert(wide.1, narrow.1, f16::from_f32);
    }
}

/// Unlike `half`'s conversions, these have no branches.
impl Widen<f32> for bf16 {
    #[inline(always)]
    fn widen(_: &impl Cpu, narrow: &[Self], wide: &mut [f32]) {
        convert(narrow, wide, |x| {
            f32::from_bits(u32::from(x.to_bits()) << 16)
        });
    }

    #[inline(always)]
    fn narrow(_: &impl Cpu, wide: &[f32], narrow: &mut [Self]) {
        const QUIET: u32 = 1 << 22;
        convert(wide, narrow, |x| {
            let bits = x.to_bits();
            let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
            let bits = if x.is_nan() { bits | QUIET } else { rounded };
            bf16::from_bits((bits >> 16) as u16)
        });
    }
}

/// Reads `N` elements of type `T`, which are all of `bytes`.
#[inline(always)]
pub fn load<T: Widen<Wide>, Wide: Pod, const N: usize>(cpu: &impl Cpu, bytes: &[u8]) -> [Wide; N] {
    let (mut narrow, mut wide) = ([T::zeroed(); N], [Wide::zeroed(); N]);
    cast_slice_mut(&mut narrow).copy_from_slice(bytes);
    T::widen(cpu, &narrow, &mut wide);
    wide
}

/// Writes `N` elements of type `T`, which fill `bytes`.
#[inline(always)]
pub fn store<T: Widen<Wide>, Wide, const N: usize>(
    cpu: &impl Cpu,
    wide: &[Wide; N],
    bytes: &mut [u8],
) {
    let mut narrow = [T::zeroed(); N];
    T::narrow(cpu, wide, &mut narrow);
    bytes.copy_from_slice(cast_slice(&narrow));
}

/// Copies elements of type `From` to elements of type `To`, by way of `f32`.
#[inline(always)]
fn recode<From: Widen<f32>, To: Widen<f32>>(cpu: &impl Cpu, from: &[u8], to: &mut [u8]) {
    const BLOCK: usize = 64;
    let mut sources = from.chunks_exact(BLOCK * size_of::<From>());
    let mut targets = to.chunks_exact_mut(BLOCK * size_of::<To>());
    for (target, source) in (&mut targets).zip(&mut sources) {
        store::<To, _, BLOCK>(cpu, &load::<From, _, BLOCK>(cpu, source), target);
    }
    let sources = sources.remainder().chunks_exact(size_of::<From>());
    let targets = targets.into_remainder().chunks_exact_mut(size_of::<To>());
    for (target, source) in targets.zip(sources) {
        store::<To, _, 1>(cpu, &load::<From, _, 1>(cpu, source), target);
    }
}

/// Rounds `f32`s to `T`.
#[multiversion(targets("x86_64+avx2+f16c"))]
pub fn narrow<T: Widen<f32>>(f32s: &[u8], out: &mut [u8]) {
    recode::<f32, T>(&this_cpu!(), f32s, out);
}

/// Turns `T`s into `f32`s.
#[multiversion(targets("x86_64+avx2+f16c"))]
pub fn widen<T: Widen<f32>>(halves: &[u8], out: &mut [u8]) {
    recode::<T, f32>(&this_cpu!(), halves, out);
}
