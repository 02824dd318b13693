//! Whole queries on an embedded cluster, compared with DataFusion in one process.

mod backpressure;
mod cluster;
mod endpoints;
mod hangs;
mod joins;
mod lake;
mod plans;
mod random;
mod released;
mod report;
mod runtime_filters;
mod sending;
mod tables;
mod tpch;
mod wrong_results;
