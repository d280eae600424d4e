//! The element types and the operations on them.

use half::{bf16, f16};

use crate::protocol::codes::named_codes;

named_codes! {
    /// The type of a tensor's elements.
    DataType in 4 bits {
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
    Op in 3 bits {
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
