//! The 22 queries of TPC-H at a small scale.

use std::collections::HashSet;
use std::sync::{Arc, LazyLock, Weak};

use arrow::array::RecordBatchReader;
use parking_lot::Mutex;
use tpchgen::distribution::Distributions;
use tpchgen::generators as rows;
use tpchgen::text::TextPool;
use tpchgen_arrow as batches;

use crate::cluster::{Cluster, WORKERS};
use crate::lake::Lake;
use crate::report::number;

const SCALE: f64 = 0.01;

/// The standard values, but for some that would select nothing at this scale.
const PARAMETERS: [&str; 22] = [
    "90",
    "15,BRASS,EUROPE",
    "BUILDING,1995-03-15",
    "1993-07-01",
    "ASIA,1994-01-01",
    "1994-01-01,0.06,24",
    "FRANCE,GERMANY",
    "BRAZIL,AMERICA,ECONOMY ANODIZED STEEL",
    "green",
    "1993-10-01",
    "GERMANY,0.001",
    "MAIL,SHIP,1994-01-01",
    "special,requests",
    "1995-09-01",
    "1996-01-01",
    "Brand#45,MEDIUM POLISHED,49,14,23,45,19,3,36,9",
    "Brand#13,MED BOX",
    "250",
    "Brand#12,Brand#23,Brand#34,1,10,20",
    "forest,1994-01-01,CANADA",
    "SAUDI ARABIA",
    "13,31,23,29,30,18,17",
];

fn query(number: usize) -> String {
    let template = tpchgen::q_and_a::queries::query(number as i32).unwrap();
    let mut sql = template.replace("day (3)", "day").replace(":s", "");
    let values: Vec<_> = PARAMETERS[number - 1].split(',').collect();
    for (index, value) in values.iter().enumerate().rev() {
        sql = sql.replace(&format!(":{}", index + 1), value);
    }
    let statements: Vec<_> = sql.split(';').collect();
    match statements[0].trim().strip_prefix("create view").and_then(|view| view.split_once(" as")) {
        Some((name, view)) => format!("with {name} as ({view}) {}", statements[1]),
        None => statements[0].to_owned(),
    }
}

fn tables() -> Arc<Lake> {
    static TABLES: Mutex<Weak<Lake>> = Mutex::new(Weak::new());
    // The standard 300 MiB of comments would take longer to make than the queries take to run.
    static TEXT: LazyLock<TextPool> =
        LazyLock::new(|| TextPool::new(1 << 20, Distributions::static_default()));
    Lake::shared(&TABLES, |lake| {
        let words = Distributions::static_default();
        macro_rules! table {
            ($name:literal, $files:literal, $batches:ident, $generator:expr) => {
                let files = (1..=$files).map($generator).map(batches::$batches::new);
                let read =
                    |file: batches::$batches| (file.schema(), file.map(Result::unwrap).collect());
                lake.write($name, 2000, files.map(read));
            };
            ($name:literal, $files:literal, $batches:ident from $generator:ident) => {
                table!($name, $files, $batches, |part| {
                    rows::$generator::new_with_distributions_and_text_pool(
                        SCALE, part, $files, words, &TEXT,
                    )
                });
            };
        }
        table!("lineitem", 4, LineItemArrow from LineItemGenerator);
        table!("orders", 3, OrderArrow from OrderGenerator);
        table!("part", 3, PartArrow from PartGenerator);
        table!("customer", 3, CustomerArrow from CustomerGenerator);
        table!("supplier", 2, SupplierArrow from SupplierGenerator);
        table!("partsupp", 3, PartSuppArrow, |part| rows::PartSuppGenerator::new_with_text_pool(
            SCALE, part, 3, &TEXT
        ));
        table!("nation", 1, NationArrow, |_| {
            rows::NationGenerator::new_with_distributions_and_text_pool(words, &TEXT)
        });
        table!("region", 1, RegionArrow, |_| {
            rows::RegionGenerator::new_with_distributions_and_text_pool(words, &TEXT)
        });
    })
}

#[test]
fn every_query_gives_datafusions_answer_also_with_small_buffers() {
    let (roomy, small) = (Cluster::over(tables()), Cluster::over(tables()));
    small.buffers(64 << 10, 16 << 10).joins("partitioned");
    for sql in (1..=22).map(query) {
        let expected = roomy.lake.answer(&sql).unwrap();
        assert_ne!(expected.rows.first().expect(&sql)[0], "NULL", "{sql}");
        roomy.expect(&sql, &expected, usize::MAX);
        small.expect(&sql, &expected, usize::MAX);
    }
    roomy.becomes_idle();
    small.becomes_idle();
}

#[test]
fn every_worker_scans_joins_and_aggregates() {
    let (_, report) = Cluster::over(tables()).joins("partitioned").run(&query(3));
    for pattern in ["TableScan[lineitem", "HashJoin", "Aggregate"] {
        let (fragment, _) = report.find(pattern)[0];
        let tasks = fragment["stats"]["task_stats"].as_array().unwrap().iter();
        let busy = tasks.filter(|task| number(&task["output_rows"]) > 0);
        let nodes: HashSet<_> = busy.map(|task| &task["node"]).collect();
        assert_eq!(nodes.len(), WORKERS, "{pattern}\n{report}");
    }
}

/// After a change that is meant, `INSTA_UPDATE=always` rewrites the snapshots.
#[test]
fn the_plans_are_as_recorded() {
    let cluster = Cluster::over(tables());
    // Scaled down with the data, so that both kinds of join appear.
    cluster.set("flightx.broadcast_limit", "32KiB");
    for number in 1..=22 {
        let plan = cluster.explain(&query(number)).outline();
        insta::assert_snapshot!(format!("q{number:02}"), plan);
    }
}
