//! The parser, on statements that are mutated, deep or long.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::*;

fn parsed(sql: &str) -> Result<Statement> {
    parse(sql, &ConfigOptions::default())
}

const SEEDS: [&str; 10] = [
    "SHOW WORKERS ;",
    "KILL QUERY 'q1_ab'",
    "DROP EXCHANGE IF EXISTS \"e\"",
    "CREATE EXCHANGE e PARTITION BY HASH ( a , b ) INTO 8 AS SELECT a , b FROM t WHERE a = ?",
    "CREATE EXCHANGE e BROADCAST TO 3 WITH ( buffer_size = '1MiB' , retain = true )",
    "CREATE EXCHANGE e SHARED WITH ( stall_timeout = '2s' , producers = 2 , commit = true )",
    "EXPLAIN ( TYPE DISTRIBUTED , FORMAT JSON ) SELECT CASE WHEN NOT a THEN - 1 END",
    "EXPLAIN ANALYZE VERBOSE ( SELECT [ 1 ] [ 1 ] UNION SELECT 2 )",
    "COPY t TO 's3://id:key@b/t' OPTIONS ( 'secret' 'k' )",
    "SET flightx.page_size = '1MiB'",
];
const ODDITIES: &str = "0 -1 4097 1e999 99999999999999999999 '' 'NaNs' '1é' '-1h' '1e308d' ' \" `é` $ $$ \
                        @ \0 \u{feff} 名 /* -- ; NULL x'f' U&'\\d800' E'\\u' {";

#[test]
fn mutated_statements_are_parsed_or_refused() {
    let words: Vec<_> = SEEDS.iter().chain([&ODDITIES]).flat_map(|sql| sql.split(' ')).collect();
    let (mut rng, mut accepted) = (StdRng::seed_from_u64(1), 0);
    for seed in SEEDS {
        parsed(seed).unwrap();
        for _ in 0..3000 {
            let mut mutant: Vec<_> = seed.split(' ').collect();
            for _ in 0..rng.random_range(1..3) {
                let (at, word) = (rng.random_range(0..mutant.len()), words.choose(&mut rng));
                match rng.random_range(0..4) {
                    0 => drop(mutant.remove(at)),
                    1 => mutant.insert(at, word.unwrap()),
                    _ => mutant[at] = word.unwrap(),
                }
            }
            let mutant = mutant.join(if rng.random_bool(0.9) { " " } else { "" });
            assert!(Redacted::of(&mutant).text.len() < 2 * mutant.len() + 10, "{mutant}");
            match parsed(&mutant) {
                Ok(Statement::CreateExchange(spec, _)) => {
                    assert!((1..=4096).contains(&spec.partitions), "{mutant}");
                    assert!(spec.buffer_bytes(0) > 0 && spec.producers > 0, "{mutant}");
                    accepted += 1;
                }
                Ok(_) => accepted += 1,
                Err(error) => assert!(!error.to_string().is_empty(), "{mutant}"),
            }
        }
    }
    assert!(accepted > 1000, "{accepted}");
}

/// On a test's small stack, which shows that the refusal comes before any recursion.
#[test]
fn every_way_to_nest_is_refused_past_the_limit() {
    for piece in ["(", "[", "{", "NOT ", "- ", "CASE WHEN ", "CASE WHEN a THEN ", "[]"] {
        let error = parsed(&format!("SELECT {}", piece.repeat(1002))).err().unwrap();
        assert!(error.to_string().contains("1000 levels"), "{piece}: {error}");
    }
}

#[test]
fn what_only_repeats_is_not_nesting() {
    for item in ["CASE WHEN a THEN -1 END", "NOT a", "t.case", "t.end", "a[1][2]", "(1)"] {
        parsed(&format!("SELECT {} FROM t", [item; 2000].join(", "))).unwrap();
    }
}

#[test]
fn a_statement_has_a_limited_number_of_tables() {
    let from = |tables| parsed(&format!("SELECT 1 FROM {}", vec!["t"; tables].join(", ")));
    from(5000).unwrap();
    assert!(from(5001).err().unwrap().to_string().contains("5000"));
}
