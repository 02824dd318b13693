//! Matches a filter's `LIKE '%one%two%'` by looking for one piece after the other.
//!
//! For a pattern of several pieces Arrow compiles a regular expression, anew for every batch.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use datafusion::arrow::array::{AsArray, BooleanArray, RecordBatch};
use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Result, internal_err};
use datafusion::logical_expr::ColumnarValue;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{LikeExpr, Literal};
use datafusion::physical_plan::filter::{FilterExec, FilterExecBuilder};
use flightx_planner::plan::{Expr, Plan};
use memchr::memmem::Finder;

/// `operator`, or the same filter with every such `LIKE` replaced.
pub(crate) fn by_pieces(operator: Plan) -> Result<Plan> {
    let Some(filter) = operator.downcast_ref::<FilterExec>() else { return Ok(operator) };
    let schema = filter.input().schema();
    let predicate = Arc::clone(filter.predicate()).transform_up(|expr| {
        Ok(match Like::of(&expr, &schema) {
            Some(like) => Transformed::yes(Arc::new(like) as Expr),
            None => Transformed::no(expr),
        })
    })?;
    if !predicate.transformed {
        return Ok(operator);
    }
    Ok(Arc::new(FilterExecBuilder::from(filter).with_predicate(predicate.data).build()?))
}

/// The text before the first `%`, between the others, and after the last.
#[derive(Clone, Debug)]
struct Pieces {
    first: String,
    middle: Vec<Finder<'static>>,
    last: String,
}

impl Pieces {
    /// `None` if the pattern has another wildcard or an escape, or is one that Arrow matches quickly.
    fn of(pattern: &str) -> Option<Self> {
        let count = pattern.split('%').filter(|piece| !piece.is_empty()).count();
        if count < 2 || pattern.contains(['_', '\\']) {
            return None;
        }
        let mut pieces = pattern.split('%');
        let first = pieces.next()?.into();
        let last = pieces.next_back()?.into();
        let middle = pieces.map(|piece| Finder::new(piece).into_owned()).collect();
        Some(Self { first, middle, last })
    }

    fn are_in(&self, text: &str) -> bool {
        let middle = text.strip_prefix(&self.first).and_then(|rest| rest.strip_suffix(&self.last));
        let Some(middle) = middle else { return false };
        // The earliest place of a piece leaves the most room for the others.
        let rest = self.middle.iter().try_fold(middle.as_bytes(), |rest, piece| {
            Some(&rest[piece.find(rest)? + piece.needle().len()..])
        });
        rest.is_some()
    }
}

/// It prints and compares as the expression that it stands for.
#[derive(Clone, Debug)]
struct Like {
    written: Expr,
    text: Expr,
    negated: bool,
    pieces: Pieces,
}

impl Like {
    fn of(expr: &Expr, schema: &Schema) -> Option<Self> {
        let like = expr.downcast_ref::<LikeExpr>().filter(|like| !like.case_insensitive())?;
        let pattern = like.pattern().downcast_ref::<Literal>()?.value().try_as_str()??;
        let pieces = Pieces::of(pattern)?;
        let text = Arc::clone(like.expr());
        // Of a dictionary, Arrow matches each value once.
        let is_plain = text.data_type(schema).ok()?.is_string();
        is_plain.then(|| Self { written: Arc::clone(expr), text, negated: like.negated(), pieces })
    }
}

impl PhysicalExpr for Like {
    fn data_type(&self, _: &Schema) -> Result<DataType> {
        Ok(DataType::Boolean)
    }

    fn nullable(&self, schema: &Schema) -> Result<bool> {
        self.written.nullable(schema)
    }

    fn evaluate(&self, batch: &RecordBatch) -> Result<ColumnarValue> {
        let texts = self.text.evaluate(batch)?.into_array(batch.num_rows())?;
        let holds = |text| self.pieces.are_in(text) != self.negated;
        Ok(ColumnarValue::Array(Arc::new(match texts.data_type() {
            DataType::Utf8View => BooleanArray::from_unary(texts.as_string_view(), holds),
            DataType::Utf8 => BooleanArray::from_unary(texts.as_string::<i32>(), holds),
            DataType::LargeUtf8 => BooleanArray::from_unary(texts.as_string::<i64>(), holds),
            _ => return self.written.evaluate(batch),
        })))
    }

    fn children(&self) -> Vec<&Expr> {
        vec![&self.text]
    }

    /// `CASE` renumbers the columns of the expressions within it.
    fn with_new_children(self: Arc<Self>, children: Vec<Expr>) -> Result<Expr> {
        let (Ok([text]), Some(like)) =
            (<[Expr; 1]>::try_from(children), self.written.downcast_ref::<LikeExpr>())
        else {
            return internal_err!("LIKE matches one text");
        };
        let pattern = Arc::clone(like.pattern());
        let written = Arc::new(LikeExpr::new(self.negated, false, Arc::clone(&text), pattern));
        Ok(Arc::new(Self { written, text, ..Arc::unwrap_or_clone(self) }))
    }

    fn fmt_sql(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.written.fmt_sql(f)
    }
}

impl fmt::Display for Like {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.written.fmt(f)
    }
}

impl PartialEq for Like {
    fn eq(&self, other: &Self) -> bool {
        self.written.eq(&other.written)
    }
}

impl Eq for Like {}

impl Hash for Like {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.written.hash(state);
    }
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::StringArray;
    use datafusion::arrow::compute::cast;
    use datafusion::common::ScalarValue;
    use datafusion::physical_expr::expressions::{Column, lit};

    use super::*;

    /// Every word of up to `longest` of the letters.
    fn words(letters: &[char], longest: usize) -> Vec<String> {
        let longer = |words: &Vec<String>| {
            let each = |word| letters.iter().map(move |letter| format!("{word}{letter}"));
            Some(words.iter().flat_map(each).collect())
        };
        std::iter::successors(Some(vec![String::new()]), longer)
            .take(longest + 1)
            .flatten()
            .collect()
    }

    #[test]
    fn pieces_match_what_arrow_matches() -> Result<()> {
        let texts = words(&['a', 'é', '\n'], 5).into_iter().map(Some).chain([None]);
        let texts = StringArray::from_iter(texts);
        let others = ["a%_a", r"a\%a", r"a%a\"].map(String::from);
        let kinds = [DataType::Utf8View, DataType::Utf8, DataType::LargeUtf8].into_iter().cycle();
        let mut replaced = 0;
        for (pattern, kind) in words(&['a', 'é', '%'], 5).into_iter().chain(others).zip(kinds) {
            let batch = RecordBatch::try_from_iter([("text", cast(&texts, &kind)?)])?;
            let pattern = lit(ScalarValue::from(pattern).cast_to(&kind)?);
            let text = Arc::new(Column::new("text", 0));
            let written: Expr = Arc::new(LikeExpr::new(replaced % 2 == 0, false, text, pattern));
            if let Some(like) = Like::of(&written, &batch.schema()) {
                let of = |expr: &dyn PhysicalExpr| expr.evaluate(&batch)?.into_array(0);
                assert_eq!(&of(&like)?, &of(&*written)?, "{written}");
                replaced += 1;
            }
        }
        assert!(replaced > 100, "{replaced}");
        Ok(())
    }
}
