//! Which joins get a runtime filter, and how far down it goes.

use super::{plan, scan_of};

const FEW: &str = "(SELECT * FROM small WHERE name = 'name 7') few";

fn filters_big(script: &str) -> bool {
    let plan = plan(script);
    let used = &scan_of(&plan, "big").uses_filters;
    let is_built = |id| plan.fragments.iter().any(|it| it.builds_filters.contains(id));
    assert!(used.iter().all(is_built), "{script}");
    !used.is_empty()
}

#[test]
fn a_selective_build_side_filters_the_scan_that_its_key_comes_from() {
    for probe in [
        "big",
        "(SELECT k, id + 1 AS id FROM big WHERE x > 1) b",
        "(SELECT k, max(id) AS id FROM big GROUP BY k) b",
    ] {
        assert!(filters_big(&format!("SELECT id FROM {FEW} JOIN {probe} USING (k)")), "{probe}");
    }
}

#[test]
fn no_filter_goes_where_it_would_change_the_result_or_remove_nothing() {
    for script in [
        format!("SELECT id, name FROM {FEW} RIGHT JOIN big USING (k)"),
        format!("SELECT id FROM {FEW} JOIN big ON few.k IS NOT DISTINCT FROM big.k"),
        format!("SELECT id FROM {FEW} JOIN (SELECT * FROM big ORDER BY x LIMIT 50000) b USING (k)"),
        format!(
            "SELECT n FROM {FEW} JOIN (SELECT k, rank() OVER (ORDER BY x) n FROM big) b USING (k)"
        ),
        format!("SET flightx.runtime_filters = false; SELECT id FROM {FEW} JOIN big USING (k)"),
        "SELECT id, name FROM small JOIN big USING (k)".to_owned(),
    ] {
        assert!(!filters_big(&script), "{script}");
    }
}
