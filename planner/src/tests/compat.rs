//! Fails when DataFusion changes a name or a text that `compat` relies on.

use datafusion::physical_expr::window::StandardWindowExpr;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec, WindowUDFExpr};

use super::{find, nodes, plan};
use crate::{compat, optimizer};

#[test]
fn datafusions_choice_of_joins_is_replaced() {
    let rules = optimizer::rules();
    assert!(rules.iter().any(|rule| rule.name() == "choose_joins"));
}

#[test]
fn operators_have_their_names() {
    for (sql, expected) in [
        ("SELECT id + 1 FROM big ORDER BY x", &["TableScan", "Project", "Sort", "LocalMerge"][..]),
        ("SELECT id FROM big ORDER BY x LIMIT 1", &["TopN"]),
        ("SELECT k FROM big GROUP BY k LIMIT 1 OFFSET 1", &["Aggregate", "Limit"]),
        ("SELECT sum(value) OVER () FROM range(9)", &["TableFunction", "Window"]),
        ("SELECT rank() OVER (ORDER BY n) FROM (VALUES (1), (2)) t(n)", &["Values", "Window"]),
        ("SELECT 1", &["Values"]),
        ("SELECT id FROM big JOIN small USING (k)", &["HashJoin"]),
    ] {
        let nodes: Vec<_> = plan(sql).fragments.iter().flat_map(nodes).collect();
        let names: Vec<_> = nodes.iter().map(compat::name).collect();
        assert!(expected.iter().all(|name| names.iter().any(|it| it == name)), "{sql}: {names:?}");
    }
    assert!(compat::is_join("HashJoin") && !compat::is_join("Sort"));
}

#[test]
fn the_flags_of_a_window_function_can_be_read() {
    for (nulls, is_ignored) in [("IGNORE", true), ("RESPECT", false)] {
        let plan = plan(&format!("SELECT lag(x) {nulls} NULLS OVER (ORDER BY id) FROM big"));
        let (_, node) = find::<BoundedWindowAggExec>(&plan);
        let window = &node.downcast_ref::<BoundedWindowAggExec>().unwrap().window_expr()[0];
        let standard: &StandardWindowExpr = window.as_any().downcast_ref().unwrap();
        let function: &WindowUDFExpr =
            standard.get_standard_func_expr().as_any().downcast_ref().unwrap();
        assert_eq!(compat::window_flag(function, compat::IGNORE_NULLS), Some(is_ignored));
        assert_eq!(compat::window_flag(function, compat::IS_REVERSED), Some(false));
    }
}

#[test]
fn the_filter_of_an_aggregate_over_a_window_can_be_seen() {
    for (filter, has_none) in [("", true), ("FILTER (WHERE id > 5)", false)] {
        let plan = plan(&format!("SELECT array_agg(x) {filter} OVER (PARTITION BY k) FROM big"));
        let (_, node) = find::<WindowAggExec>(&plan);
        let window = &node.downcast_ref::<WindowAggExec>().unwrap().window_expr()[0];
        assert_eq!(compat::has_no_filter(&**window), has_none);
    }
}
