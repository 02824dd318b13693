//! All that the planner takes from DataFusion's wording: the names of operators and rules, and
//! fields that show only in `Debug` text.
//!
//! The compiler cannot tell when an upgrade changes one of these. `tests/compat.rs` can.

use datafusion::datasource::physical_plan::FileScanConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_expr::window::WindowExpr;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::windows::WindowUDFExpr;

use crate::plan::{Op, Plan, Step};

pub(crate) const JOIN_SELECTION_RULE: &str = "join_selection";

pub const TABLE_SCAN: &str = "TableScan";
pub const AGGREGATE: &str = "Aggregate";
pub const SERVE: &str = "Serve";
pub(crate) const TABLE_WRITER: &str = "TableWriter";
pub(crate) const RUNTIME_FILTER: &str = "RuntimeFilter";
pub(crate) const PROJECT: &str = "Project";

/// An operator's name in EXPLAIN and in statistics, which is Trino's where Trino has one.
pub fn name(node: &Plan) -> String {
    let name = match node.name().trim_end_matches("Exec") {
        _ if node.is::<SortExec>() && node.fetch().is_some() => "TopN",
        _ if node.is::<SortExec>() => "Sort",
        "DataSource" if file_scan(node).is_some() => TABLE_SCAN,
        "DataSource" | "PlaceholderRow" | "Empty" => "Values",
        "StreamingTable" | "LazyMemory" => "TableFunction",
        "Projection" => PROJECT,
        "SortPreservingMerge" => "LocalMerge",
        "GlobalLimit" => "Limit",
        "LocalLimit" => "LimitPartial",
        "WindowAgg" | "BoundedWindowAgg" => "Window",
        other => other,
    };
    name.to_owned()
}

/// Takes flightx's name or DataFusion's.
pub fn is_join(name: &str) -> bool {
    name.trim_end_matches("Exec").ends_with("Join")
}

/// Whether rows enter a task through the operator of this [`name`].
pub(crate) fn is_input(name: &str) -> bool {
    [
        TABLE_SCAN,
        "TableFunction",
        "Values",
        "KeptRows",
        "ExchangeScan",
        "RemoteSource",
        "RemoteMerge",
    ]
    .contains(&name)
}

/// The files and the options of `node`, if it is any of DataFusion's scans of files.
pub fn file_scan(node: &Plan) -> Option<&FileScanConfig> {
    node.downcast_ref::<DataSourceExec>()?.data_source().downcast_ref()
}

/// `node`, or the first node below it that does something to rows.
pub fn shown(mut node: &Plan) -> &Plan {
    let forgets =
        |node: &Plan| node.downcast_ref::<Step>().is_some_and(|s| matches!(s.op, Op::ForgetOrder));
    while node.is::<CooperativeExec>() || forgets(node) {
        node = node.children()[0];
    }
    node
}

/// The operators that EXPLAIN prints directly below `node`.
pub fn shown_inputs(node: &Plan) -> Vec<&Plan> {
    match node.downcast_ref::<Step>() {
        Some(Step { op: Op::TableScan { .. }, .. }) => Vec::new(),
        _ => node.children().into_iter().map(shown).collect(),
    }
}

pub(crate) const IS_REVERSED: &str = "is_reversed";
pub(crate) const IGNORE_NULLS: &str = "ignore_nulls";

/// A private flag of a window function, or `None` if its text is not as expected.
pub(crate) fn window_flag(function: &WindowUDFExpr, field: &str) -> Option<bool> {
    // These are its last fields, so no name or literal of a user's comes after them.
    let text = format!("{function:?}");
    let (_, rest) = text.rsplit_once(&format!(" {field}: "))?;
    rest.split([',', ' ']).next()?.parse().ok()
}

/// Whether an aggregate over a window is known to have no `FILTER`.
pub(crate) fn has_no_filter(window: &dyn WindowExpr) -> bool {
    format!("{window:?}").ends_with(" filter: None }")
}
