//! Which side of a join builds, and how each side gets to it.

use datafusion::physical_plan::joins::{HashJoinExec, NestedLoopJoinExec};
use flightx_exchange::internal::Routing;

use super::{find, plan, scan_of};

const SPREAD: &str = "SET flightx.min_split_size = 0";

#[test]
fn a_small_side_is_broadcast_to_the_scan_of_the_large_one_however_the_join_is_written() {
    for tables in
        ["big JOIN small", "small JOIN big", "big LEFT JOIN small", "small RIGHT JOIN big"]
    {
        let plan = plan(&format!("{SPREAD}; SELECT id, name FROM {tables} USING (k)"));
        assert_eq!(scan_of(&plan, "small").routing, Routing::Broadcast, "{tables}");
        assert_eq!(find::<HashJoinExec>(&plan).0.id, scan_of(&plan, "big").id, "{tables}");
    }
}

#[test]
fn both_sides_are_hashed_where_a_broadcast_is_wrong_too_large_or_unwanted() {
    for script in [
        // Every task would emit the rows of `small` that it found no match for.
        "SELECT id, name FROM small LEFT JOIN big USING (k)",
        "SET flightx.join_distribution = broadcast; SELECT id, name FROM small FULL JOIN big USING (k)",
        "SET flightx.broadcast_limit = 100; SELECT id, name FROM big JOIN small USING (k)",
        "SET flightx.join_distribution = partitioned; SELECT id, name FROM big JOIN small USING (k)",
    ] {
        let plan = plan(&format!("{SPREAD}; {script}"));
        let (fragment, join) = find::<HashJoinExec>(&plan);
        assert_eq!(fragment.tasks(), 3, "{script}");
        assert!(join.children()[0].schema().index_of("name").is_ok(), "small builds: {script}");
        for table in ["big", "small"] {
            assert_eq!(scan_of(&plan, table).routing, Routing::Hash, "{script}");
        }
    }
}

#[test]
fn a_filter_can_make_the_large_table_the_side_that_builds() {
    let plan =
        plan(&format!("{SPREAD}; SELECT x, name FROM small JOIN big USING (k) WHERE id < 3"));
    assert_eq!(scan_of(&plan, "big").routing, Routing::Broadcast);
}

#[test]
fn a_join_without_keys_collects_the_smaller_side() {
    let plan = plan(&format!("{SPREAD}; SELECT id, name FROM big JOIN small ON id < small.k"));
    assert_eq!(find::<NestedLoopJoinExec>(&plan).0.id, scan_of(&plan, "big").id);
    assert_eq!(scan_of(&plan, "small").routing, Routing::Broadcast);
}
