//! Runs the real scheduler against a made-up cluster, under thousands of seeded schedules.
//!
//! `plans` makes up the queries. `world` plays the nodes: they join, drain, refuse, die and answer
//! late or twice. `ledger` sees every order, and fails on one that breaks a promise, with `commits` for task retry. A failure prints
//! its seed, and the same seed always gives the same run.

mod commits;
mod ledger;
mod plans;
mod world;

use self::ledger::Tally;
use self::world::{Faults, World};

#[test]
fn every_query_ends_once_reads_each_split_once_and_leaves_nothing_reserved() {
    let mut tally = Tally::new();
    for seed in 0..3000 {
        World::new(seed, Faults::Many).run(&mut tally);
    }
    // The schedules must reach the cases that they are there for.
    let cases = [
        "succeeded",
        "succeeded in a later attempt",
        "asked for more splits",
        "sent a filter",
        "dismissed a worker",
        "was killed",
        "was lost",
        "no memory",
        "committed a later attempt",
        "refuses",
        "no workers",
        "queue is full",
        "timed out",
        "shutting down",
    ];
    for case in cases {
        assert!(tally.get(case).is_some_and(|times| *times >= 20), "{case}: {tally:#?}");
    }
}

#[test]
fn late_answers_and_drains_alone_fail_no_query() {
    let mut tally = Tally::new();
    for seed in 0..1000 {
        World::new(seed, Faults::Harmless).run(&mut tally);
    }
    assert_eq!(tally["succeeded"], tally["finished"], "{tally:#?}");
}

#[test]
fn under_task_retry_no_loss_fails_a_query_or_runs_it_again() {
    let mut tally = Tally::new();
    for seed in 0..1000 {
        World::new(seed, Faults::Losses).run(&mut tally);
    }
    assert_eq!(tally["succeeded"], tally["finished"], "{tally:#?}");
    assert!(!tally.contains_key("succeeded in a later attempt"));
    for case in ["committed a later attempt", "gave up a home", "sent a filter of commits"] {
        assert!(tally.get(case).is_some_and(|times| *times >= 20), "{case}: {tally:#?}");
    }
}
