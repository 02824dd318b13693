//! Keeps the cost of a long IN list in step with its length.
//!
//! To estimate a filter's rows, DataFusion compares each value of a list with every other, and it does that
//! many times. It does not look into `NOT (x NOT IN ...)`, which means the same.

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{Expr, LogicalPlan};

const LONG_LIST: usize = 256;

/// For a filter, after the last rule that would simplify it again.
pub(super) fn hide_long_lists(filter: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let hide = |part| match part {
        Expr::InList(mut list) if !list.negated && list.list.len() > LONG_LIST => {
            list.negated = true;
            Ok(Transformed::yes(Expr::Not(Box::new(Expr::InList(list)))))
        }
        other => Ok(Transformed::no(other)),
    };
    filter.map_expressions(|condition| condition.transform_up(hide))
}
