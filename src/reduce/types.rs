//! The element types and the operations on them.

use std::fmt;
use std::str::FromStr;

use half::{bf16, f16};

/// A name that is no [`DataType`] or no [`Op`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{name:?} is not one of {}", known.join(", "))]
pub struct UnknownName {
    name: String,
    known: &'static [&'static str],
}

/// Defines an enum whose variants each have a name, and a wire code that counts from 0.
macro_rules! named_codes {
    ($(#[$doc:meta])* $kind:ident { $($(#[$about:meta])* $variant:ident = $name:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(u8)]
        pub enum $kind {
            $($(#[$about])* $variant,)*
        }

        impl $kind {
            const NAMES: &[&str] = &[$($name),*];

            /// Every variant, in the order of their codes.
            pub const ALL: [Self; Self::NAMES.len()] = [$(Self::$variant),*];

            /// The variant with this code on the wire.
            #[inline]
            pub fn from_code(code: u8) -> Option<Self> {
                Self::ALL.get(usize::from(code)).copied()
            }
        }

        impl fmt::Display for $kind {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(Self::NAMES[*self as usize])
            }
        }

        impl FromStr for $kind {
            type Err = UnknownName;

            fn from_str(name: &str) -> Result<Self, UnknownName> {
                let known = Self::NAMES;
                let code = known.iter().position(|k| k.eq_ignore_ascii_case(name));
                code.map(|code| Self::ALL[code])
                    .ok_or_else(|| UnknownName { name: name.into(), known })
            }
        }
    };
}

named_codes! {
    /// The type of a tensor's elements.
    DataType {
        /// `i8`.
        I8 = "i8",
        /// `u8`.
        U8 = "u8",
        /// `i16`.
        I16 = "i16",
        /// `i32`.
        I32 = "i32",
        /// `u32`.
        U32 = "u32",
        /// `i64`.
        I64 = "i64",
        /// `u64`.
        U64 = "u64",
        /// IEEE 754 binary16.
        F16 = "f16",
        /// bfloat16: the upper half of an `f32`.
        Bf16 = "bf16",
        /// `f32`.
        F32 = "f32",
        /// `f64`.
        F64 = "f64",
    }
}

impl DataType {
    /// The size of an element in bytes.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::I16 | Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    /// Whether this is a floating-point type.
    #[inline]
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64)
    }
}

named_codes! {
    /// How the ranks' elements are combined.
    Op {
        /// The sum. Integers wrap.
        Sum = "sum",
        /// The mean. For integers it never overflows, and is rounded toward zero.
        Avg = "avg",
        /// The product. Integers wrap.
        Prod = "prod",
        /// The least, or NaN if any is.
        Min = "min",
        /// The greatest, or NaN if any is.
        Max = "max",
        /// Bitwise and, for integers.
        And = "and",
        /// Bitwise or, for integers.
        Or = "or",
        /// Bitwise exclusive or, for integers.
        Xor = "xor",
    }
}

impl Op {
    /// Whether the operation is defined for `dtype`: the bitwise ones need integers.
    #[inline]
    pub const fn supports(self, dtype: DataType) -> bool {
        !(dtype.is_float() && matches!(self, Self::And | Self::Or | Self::Xor))
    }
}

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that a tensor can hold.
pub trait Element: bytemuck::Pod + Send + Sync + sealed::Sealed {
    /// The type's name on the wire.
    const TYPE: DataType;
}

macro_rules! elements {
    ($($rust:ty => $variant:ident),*) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const TYPE: DataType = DataType::$variant;
        }
    )*};
}

elements!(i8 => I8, u8 => U8, i16 => I16, i32 => I32, u32 => U32, i64 => I64, u64 => U64);
elements!(f16 => F16, bf16 => Bf16, f32 => F32, f64 => F64);
