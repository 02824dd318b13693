//! Tests of tables on real files, in one process.
