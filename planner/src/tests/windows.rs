//! The rewrites of window functions.

use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};

use super::{find, plan};
use crate::plan::Place;

#[test]
fn a_filter_becomes_a_case_where_that_is_the_same_and_else_stays_on_the_coordinator() {
    let place = |function: &str| {
        let plan = plan(&format!(
            "SELECT {function} FILTER (WHERE id > 5) OVER (PARTITION BY k) FROM big"
        ));
        find::<WindowAggExec>(&plan).0.place
    };
    assert_ne!(place("sum(x)"), Place::Coordinator);
    assert_eq!(place("array_agg(x)"), Place::Coordinator);
}

#[test]
fn only_a_float_that_partitions_a_window_has_zero_added() {
    let plan = plan("SELECT rank() OVER (PARTITION BY x, k ORDER BY id) FROM big");
    let (_, node) = find::<BoundedWindowAggExec>(&plan);
    let window = &node.downcast_ref::<BoundedWindowAggExec>().unwrap().window_expr()[0];
    let has_sum: Vec<_> =
        window.partition_by().iter().map(|key| key.to_string().contains("+ 0")).collect();
    assert_eq!(has_sum, [true, false]);
}
