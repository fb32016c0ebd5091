//! Element types.
#![warn(missing_docs)]

use half::{bf16, f16};

#[derive(PartialEq)]
enum Class {
    Bool,
    Signed,
    Unsigned,
    Float,
    Coded,
}

macro_rules! dtypes {
    ($($variant:ident $name:literal $code:literal $bits:literal $class:ident,)*) => {
        /// The type of a tensor's elements. Types narrower than a byte are packed, first element in the lowest bits.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum DType { $(#[doc = $name] $variant,)* }

        impl DType {
            /// Every type.
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// The name that NumPy or `ml_dtypes` gives the type.
            pub fn name(self) -> &'static str { match self { $(Self::$variant => $name,)* } }

            /// The type's number in ONNX's `TensorProto.DataType`.
            pub fn onnx_code(self) -> i32 { match self { $(Self::$variant => $code,)* } }

            /// How many bits an element takes in memory.
            pub fn bits(self) -> usize { match self { $(Self::$variant => $bits,)* } }

            fn class(self) -> Class { match self { $(Self::$variant => Class::$class,)* } }
        }
    };
}

dtypes! {
    Bool "bool" 9 8 Bool,
    I2 "int2" 26 2 Signed,
    I4 "int4" 22 4 Signed,
    I8 "int8" 3 8 Signed,
    I16 "int16" 5 16 Signed,
    I32 "int32" 6 32 Signed,
    I64 "int64" 7 64 Signed,
    U2 "uint2" 25 2 Unsigned,
    U4 "uint4" 21 4 Unsigned,
    U8 "uint8" 2 8 Unsigned,
    U16 "uint16" 4 16 Unsigned,
    U32 "uint32" 12 32 Unsigned,
    U64 "uint64" 13 64 Unsigned,
    F4E2M1 "float4_e2m1fn" 23 4 Coded,
    F8E4M3 "float8_e4m3fn" 17 8 Coded,
    F8E4M3Uz "float8_e4m3fnuz" 18 8 Coded,
    F8E5M2 "float8_e5m2" 19 8 Coded,
    F8E5M2Uz "float8_e5m2fnuz" 20 8 Coded,
    F8E8M0 "float8_e8m0fnu" 24 8 Coded,
    F16 "float16" 10 16 Float,
    BF16 "bfloat16" 16 16 Float,
    F32 "float32" 1 32 Float,
    F64 "float64" 11 64 Float,
}

impl DType {
    /// The type with this number in ONNX's `TensorProto.DataType`, if Sardonyx has it.
    pub fn from_onnx_code(code: i32) -> Option<Self> {
        Self::ALL.iter().copied().find(|dtype| dtype.onnx_code() == code)
    }

    /// Whether this is a floating-point type with arithmetic. Those with a [`Self::coding`] have none.
    pub fn is_float(self) -> bool {
        self.class() == Class::Float
    }

    /// Whether this is a signed or unsigned integer type. Bool is not.
    pub fn is_integer(self) -> bool {
        matches!(self.class(), Class::Signed | Class::Unsigned)
    }

    /// Whether this is a float of 8 or 4 bits, which a graph can only move and bitcast.
    pub fn is_coded(self) -> bool {
        self.class() == Class::Coded
    }

    /// Whether arithmetic on the type has negative values.
    pub fn is_signed(self) -> bool {
        matches!(self.class(), Class::Signed | Class::Float)
    }

    /// Whether this is float16 or bfloat16.
    pub fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::BF16)
    }

    /// The bytes that `count` elements take.
    pub fn bytes(self, count: usize) -> usize {
        (count * self.bits()).div_ceil(8)
    }

    /// The least and greatest value of an integer type or of bool.
    pub fn integer_range(self) -> Option<(i128, i128)> {
        let bits = self.bits();
        match self.class() {
            Class::Bool => Some((0, 1)),
            Class::Signed => Some((-(1 << (bits - 1)), (1 << (bits - 1)) - 1)),
            Class::Unsigned => Some((0, (1 << bits) - 1)),
            Class::Float | Class::Coded => None,
        }
    }

    /// The type that arithmetic is done in: float32 for the narrower floats, else the type itself.
    pub fn widened(self) -> Self {
        if self.is_float() && self.bits() < 32 { Self::F32 } else { self }
    }
}

impl std::fmt::Display for DType {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name())
    }
}

/// A Rust type that is laid out like one of the [`DType`]s.
pub trait Element: bytemuck::NoUninit + Send + Sync {
    /// The matching element type.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => { $(impl Element for $rust { const DTYPE: DType = DType::$dtype; })* };
}

elements!(bool => Bool, i8 => I8, i16 => I16, i32 => I32, i64 => I64, u8 => U8, u16 => U16, u32 => U32, u64 => U64);
elements!(f16 => F16, bf16 => BF16, f32 => F32, f64 => F64);
