//! Random queries over random tables on random clusters.
//!
//! `FLIGHTX_RANDOM_QUERIES` sets their number and `FLIGHTX_RANDOM_SEED` the seed of the first. Each
//! next query has the next seed, which alone decides its tables, its cluster and its text.
//! For a long run, `FLIGHTX_RANDOM_BIN` names a release binary to serve the queries.

mod expressions;
mod queries;
mod tables;

use std::collections::HashMap;
use std::sync::Arc;

use flightx::NodeOptions;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::cluster::Cluster;

/// So many seeds in a row share their tables and their workers.
const SEEDS_PER_CLUSTER: u64 = 25;

struct Dice(Xoshiro256PlusPlus);

impl Dice {
    fn new(seed: u64) -> Self {
        Self(Xoshiro256PlusPlus::seed_from_u64(seed))
    }

    fn below(&mut self, end: usize) -> usize {
        self.0.random_range(0..end)
    }

    fn percent(&mut self, chance: usize) -> bool {
        self.below(100) < chance
    }

    fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())].clone()
    }
}

fn settings(dice: &mut Dice) -> Vec<(&'static str, &'static str)> {
    let choices: [(_, &[_]); 12] = [
        ("flightx.drivers", &["1", "2", "2", "3", "4"]),
        ("flightx.output_buffer_size", &["1", "1KiB", "64KiB", "32MiB"]),
        ("flightx.exchange_buffer_size", &["1", "1KiB", "64KiB", "32MiB"]),
        ("flightx.page_size", &["512", "4KiB", "1MiB"]),
        ("flightx.join_distribution", &["automatic", "broadcast", "partitioned"]),
        ("flightx.broadcast_limit", &["200", "32MiB"]),
        ("flightx.min_split_size", &["0", "0", "0", "8KiB"]),
        ("flightx.runtime_filters", &["true", "true", "false"]),
        ("flightx.compression", &["auto", "auto", "lz4", "zstd"]),
        ("datafusion.execution.batch_size", &["7", "64", "8192"]),
        ("datafusion.execution.parquet.pushdown_filters", &["false", "false", "true"]),
        ("datafusion.optimizer.prefer_hash_join", &["true", "true", "true", "true", "false"]),
    ];
    choices.into_iter().map(|(name, values)| (name, dice.pick(values))).collect()
}

fn variable(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect(name))
}

#[test]
fn random_queries_give_datafusions_answer() {
    let (first, count) =
        (variable("FLIGHTX_RANDOM_SEED", 0), variable("FLIGHTX_RANDOM_QUERIES", 75));
    let seeds: Vec<_> = (first..first + count).collect();
    let (mut failed, mut refused, mut with_rows) = (Vec::new(), 0, 0);
    for seeds in seeds.chunk_by(|a, b| a / SEEDS_PER_CLUSTER == b / SEEDS_PER_CLUSTER) {
        let mut dice = Dice::new(!(seeds[0] / SEEDS_PER_CLUSTER));
        let workers = dice.pick(&[1, 2, 2, 3, 3, 4]);
        let lake = Arc::new(tables::lake(&mut dice));
        let cluster = match std::env::var("FLIGHTX_RANDOM_BIN") {
            Ok(binary) => Cluster::spawn(&binary, lake, workers),
            Err(_) => Cluster::start(lake, workers, NodeOptions::default()),
        };
        let mut in_force = HashMap::new();
        for &seed in seeds {
            let mut dice = Dice::new(seed);
            let settings = settings(&mut dice);
            let (sql, sorted_by) = queries::Generator::new(dice).query();
            let expected = match cluster.lake.answer(&sql) {
                Ok(expected) => expected,
                Err(error) => {
                    println!("seed {seed}: DataFusion refuses it: {error}");
                    refused += 1;
                    continue;
                }
            };
            with_rows += u64::from(!expected.rows.is_empty());
            for &(name, value) in &settings {
                if in_force.insert(name, value) != Some(value) {
                    cluster.set(name, value);
                }
            }
            if let Err(why) = cluster.answer(&sql).and_then(|got| got.matches(&expected, sorted_by))
            {
                let settings: String =
                    settings.iter().map(|(k, v)| format!("SET {k} = '{v}'; ")).collect();
                println!("seed {seed} FAILS on {workers} workers: {why}\n{settings}\n{sql};");
                failed.push(seed);
            }
        }
        cluster.becomes_idle();
        println!(
            "up to seed {}: {} failed, {refused} refused, {with_rows} with rows",
            seeds[seeds.len() - 1],
            failed.len()
        );
    }
    assert!(failed.is_empty(), "seeds {failed:?} failed");
    // Queries that cannot run or find nothing would prove little.
    assert!(count < 50 || (refused < count / 10 && with_rows > count / 2));
}
