//! A panic in an operator, which takes a function that only this crate's own tests have.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{DataType::Int64, Int64Type};
use datafusion::execution::SessionState;
use datafusion::logical_expr::registry::FunctionRegistry;
use datafusion::logical_expr::{ColumnarValue, Volatility, create_udf};
use futures::TryStreamExt;

use crate::{Client, Result, Server};

/// No SQL is known to make an operator panic, so the nodes of a test have a function that does.
pub(crate) fn with_explode(mut state: SessionState) -> SessionState {
    let explode = Arc::new(|_: &[ColumnarValue]| panic!("the fuse was lit"));
    let function = create_udf("explode", vec![Int64], Int64, Volatility::Volatile, explode);
    state.register_udf(Arc::new(function)).unwrap();
    state
}

async fn rows(client: &Client, sql: &str) -> Result<Vec<RecordBatch>> {
    client.execute(sql).await?.try_collect().await
}

#[tokio::test]
async fn a_panic_in_an_operator_fails_only_its_query() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().to_str().unwrap();
    let server = Server::builder().allow_read(path).allow_write(path).start().await.unwrap();
    let client = server.client().await.unwrap();
    let numbers = "SELECT value AS n, value % 4 AS k FROM range(1000)";
    for sql in [
        &format!("COPY ({numbers}) TO '{path}/t/' PARTITIONED BY (k)"),
        &format!("CREATE VIEW t AS SELECT * FROM '{path}/t'"),
        "SET flightx.min_split_size = '0'",
        "SET flightx.output_buffer_size = '64KiB'",
    ] {
        rows(&client, sql).await.unwrap();
    }
    // 40 MB, more than its connection holds, so it is still running after the panics.
    let bystander = client.execute("SELECT n, repeat('x', 40000) FROM t").await.unwrap();
    for sql in [
        "SELECT explode(1)",
        "SELECT explode(n) FROM t",
        "SELECT n FROM t ORDER BY explode(n)",
        "SELECT explode(sum(n)) FROM t GROUP BY k",
        "SELECT count(*) FROM t a JOIN t b ON explode(a.n) = b.n",
        "SELECT n FROM t WHERE n > (SELECT max(explode(n)) FROM t)",
    ] {
        let error = rows(&client, sql).await.unwrap_err().to_string();
        assert!(error.contains("the fuse was lit"), "{sql}: {error}");
    }
    let pages: Vec<_> = bystander.try_collect().await.unwrap();
    assert_eq!(pages.iter().map(RecordBatch::num_rows).sum::<usize>(), 1000);
    let workers = rows(&client, "SHOW WORKERS").await.unwrap().remove(0);
    assert_eq!(workers["tasks"].as_primitive::<Int64Type>().values(), &[0, 0]);
    server.stop().await;
}
