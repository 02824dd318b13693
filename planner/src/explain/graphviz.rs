//! A report as a Graphviz drawing, for `EXPLAIN (FORMAT GRAPHVIZ)`.
//!
//! Each fragment is a box of operators, and each remote exchange a dashed edge between two boxes.

use flightx_tables::units::format_size;

use super::{Operator, Report, counted, printable, text};

pub(super) fn render(report: &Report) -> String {
    let mut lines =
        vec!["digraph plan {".to_owned(), "  rankdir=BT;".into(), "  node [shape=box];".into()];
    let mut exchanges = Vec::new();
    for fragment in &report.fragments {
        lines.push(format!("  subgraph cluster_{} {{", fragment.id));
        lines.push(format!("    label={};", quoted(&[text::title(fragment)])));
        let mut readers = Vec::new();
        operator(&fragment.plan, fragment.id, &mut 0, &mut lines, &mut readers);
        lines.push("  }".to_owned());
        // Both are in the order of a walk through the plan.
        for (reader, source) in readers.into_iter().zip(&fragment.sources) {
            let producer = &report.fragments[*source];
            let sent =
                producer.stats.as_ref().map(|stats| format_size(stats.exchange.network_bytes));
            let label: Vec<_> = [text::partitioning(producer)].into_iter().chain(sent).collect();
            exchanges.push(format!(
                "  f{source}_0 -> {reader} [style=dashed, label={}];",
                quoted(&label)
            ));
        }
    }
    [lines, exchanges, vec!["}".to_owned()]].concat().join("\n")
}

fn operator(
    node: &Operator,
    fragment: usize,
    next: &mut usize,
    lines: &mut Vec<String>,
    readers: &mut Vec<String>,
) -> String {
    let id = format!("f{fragment}_{next}");
    *next += 1;
    let rows = node.stats.as_ref().map(|stats| counted(stats.rows, "row"));
    let label: Vec<_> = [node.label()].into_iter().chain(rows).collect();
    lines.push(format!("    {id} [label={}];", quoted(&label)));
    if node.name.starts_with("Remote") {
        readers.push(id.clone());
    }
    for child in &node.children {
        let child = operator(child, fragment, next, lines, readers);
        lines.push(format!("    {child} -> {id};"));
    }
    id
}

/// A label of several lines. Graphviz reads backslash codes and HTML entities even inside quotes.
fn quoted(lines: &[String]) -> String {
    let escape = |line: &String| {
        printable(line).replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;")
    };
    format!("\"{}\"", lines.iter().map(escape).collect::<Vec<_>>().join("\\n"))
}
