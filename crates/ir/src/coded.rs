//! The floats of 8 and 4 bits. Back ends only move their bits: operators convert them with ordinary primitives.

use crate::DType;

/// How the bits of a tiny float stand for numbers. Codes are given without their sign.
#[derive(Debug, Clone, Copy)]
pub struct Coding {
    pub mantissa_bits: u32,
    pub bias: i32,
    /// The sign bit, or 0 if there is none.
    pub sign: u32,
    /// The code of the greatest finite value.
    pub greatest: u32,
    pub infinity: Option<u32>,
    /// A code for NaN. If it is the sign bit alone, there is no negative zero.
    pub nan: Option<u32>,
}

impl DType {
    /// The coding of a float of 8 or 4 bits.
    pub fn coding(self) -> Option<Coding> {
        let (mantissa_bits, bias, sign, greatest, infinity, nan) = match self {
            Self::F8E4M3 => (3, 7, 0x80, 0x7e, None, Some(0x7f)),
            Self::F8E4M3Uz => (3, 8, 0x80, 0x7f, None, Some(0x80)),
            Self::F8E5M2 => (2, 15, 0x80, 0x7b, Some(0x7c), Some(0x7e)),
            Self::F8E5M2Uz => (2, 16, 0x80, 0x7f, None, Some(0x80)),
            Self::F8E8M0 => (0, 127, 0, 0xfe, None, Some(0xff)),
            Self::F4E2M1 => (1, 1, 0x8, 0x7, None, None),
            _ => return None,
        };
        Some(Coding { mantissa_bits, bias, sign, greatest, infinity, nan })
    }
}

impl Coding {
    /// The number that `code` stands for.
    pub fn value(self, code: u32) -> f64 {
        let (magnitude, one) = (code & !self.sign, 1 << self.mantissa_bits);
        let (exponent, mantissa) = ((magnitude / one) as i32, f64::from(magnitude % one) / f64::from(one));
        let value = match exponent {
            _ if Some(magnitude) == self.infinity => f64::INFINITY,
            _ if magnitude > self.greatest || Some(code) == self.nan => f64::NAN,
            0 if self.mantissa_bits > 0 => mantissa * 2f64.powi(1 - self.bias),
            _ => (1.0 + mantissa) * 2f64.powi(exponent - self.bias),
        };
        if code & self.sign == 0 { value } else { -value }
    }
}
