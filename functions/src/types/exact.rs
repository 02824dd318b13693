//! The exact value of a number as it was written.
//!
//! DataFusion reads `1.1` as a double. The shortest text that gives that double is `1.1` again, so
//! nothing is lost: `literals` has already made a decimal of each number for which that is not so.

use arrow::datatypes::{DECIMAL128_MAX_PRECISION, DataType};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};

/// A double keeps every number that has no more digits than this.
pub const DOUBLE_DIGITS: u8 = 15;

/// `digits` divided by ten to the power of `scale`. It always fits a DECIMAL.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Exact {
    digits: i128,
    pub scale: u8,
}

impl Exact {
    fn new(digits: i128, scale: u8) -> Option<Self> {
        let number = Self { digits, scale };
        (number.precision() <= DECIMAL128_MAX_PRECISION).then_some(number)
    }

    /// Reads digits with a sign and a point, but no exponent.
    pub fn parse(text: &str) -> Option<Self> {
        let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
        let fraction = fraction.trim_end_matches('0');
        let digits = format!("{whole}{fraction}").parse().ok()?;
        Self::new(digits, fraction.len().try_into().ok()?)
    }

    /// The value of a literal, or of sums and products of literals.
    pub fn of(expr: &Expr) -> Option<Self> {
        match expr {
            Expr::Literal(value, _) => Self::of_scalar(value),
            Expr::Negative(operand) => Self::of(operand).map(Self::negated),
            Expr::Cast(cast) => match (&*cast.expr, cast.field.data_type()) {
                // How coercion leaves the 1 of `1 - 0.1`.
                (Expr::Literal(value @ ScalarValue::Int64(_), _), DataType::Float64) => {
                    Self::of_scalar(value)
                }
                // How `literals` writes a long number.
                (Expr::Literal(text @ ScalarValue::Utf8(_), _), to @ DataType::Decimal128(..)) => {
                    Self::of_scalar(&text.cast_to(to).ok()?)
                }
                _ => None,
            },
            Expr::BinaryExpr(BinaryExpr { left, op, right }) => {
                let right = Self::of(right)?;
                match op {
                    Operator::Plus => Self::of(left)?.plus(right),
                    Operator::Minus => Self::of(left)?.plus(right.negated()),
                    Operator::Multiply => Self::of(left)?.times(right),
                    _ => None,
                }
            }
            _ => None,
        }
    }

    fn of_scalar(value: &ScalarValue) -> Option<Self> {
        match *value {
            ScalarValue::Int64(Some(value)) => Self::new(value.into(), 0),
            ScalarValue::Float64(Some(value)) => Self::parse(&value.to_string()),
            ScalarValue::Decimal128(Some(digits), _, scale) => {
                Self::new(digits, scale.try_into().ok()?)
            }
            _ => None,
        }
    }

    fn negated(self) -> Self {
        Self { digits: -self.digits, ..self }
    }

    fn plus(self, other: Self) -> Option<Self> {
        let scale = self.scale.max(other.scale);
        let left = self.with_scale(scale)?;
        let right = other.with_scale(scale)?;
        Self::new(left.digits.checked_add(right.digits)?, scale)
    }

    fn times(self, other: Self) -> Option<Self> {
        Self::new(self.digits.checked_mul(other.digits)?, self.scale + other.scale)
    }

    /// The same number with at least `scale` digits after the point.
    pub fn with_scale(self, scale: u8) -> Option<Self> {
        let added = scale.saturating_sub(self.scale);
        let factor = 10_i128.checked_pow(added.into())?;
        Self::new(self.digits.checked_mul(factor)?, self.scale + added)
    }

    pub fn precision(self) -> u8 {
        let count = self.digits.unsigned_abs().checked_ilog10().unwrap_or(0) + 1;
        self.scale.max(count as u8)
    }

    pub fn whole_digits(self) -> u8 {
        self.precision() - self.scale
    }

    pub fn to_decimal(self) -> ScalarValue {
        ScalarValue::Decimal128(Some(self.digits), self.precision(), self.scale as i8)
    }

    /// The nearest double.
    pub fn to_f64(self) -> Option<f64> {
        self.scientific().parse().ok()
    }

    /// The nearest float.
    pub fn to_f32(self) -> Option<f32> {
        self.scientific().parse().ok()
    }

    fn scientific(self) -> String {
        format!("{}e-{}", self.digits, self.scale)
    }
}
