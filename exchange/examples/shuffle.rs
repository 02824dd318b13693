//! A shuffle between two processes: `cargo run -p flightx-exchange --example shuffle`.
//!
//! Each process produces half of the rows, split by key into two lanes, and consumes one lane of
//! both buffers: its own by reference, and the other's over Flight.

use std::collections::BTreeMap;
use std::error::Error;
use std::io::{BufRead, BufReader, Write, stdin};
use std::process::{Command, Stdio};
use std::sync::Arc;

use arrow::array::{AsArray, Int64Array, RecordBatch};
use arrow::datatypes::{DataType, Field, Int64Type, Schema};
use flightx_exchange::{
    Connection, Distribution, ExchangeClient, ExchangeService, OutputBuffer, Source,
};
use futures::TryStreamExt;
use tokio::net::TcpListener;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

#[tokio::main]
async fn main() -> Result<()> {
    let schema = Arc::new(Schema::new(vec![Field::new("key", DataType::Int64, false)]));
    let buffer = OutputBuffer::builder(schema, Distribution::Hash { keys: vec![0], lanes: 2 })
        .limit_bytes(1 << 20)
        .build()?;
    let service = ExchangeService::new();
    service.publish("keys", buffer.clone())?;
    let socket = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("grpc://{}", socket.local_addr()?);
    tokio::spawn(service.serve(socket));

    // The first process starts the second, and they tell each other where they listen. Neither
    // exits before the other has read its lane.
    if let Some(peer) = std::env::args().nth(1) {
        println!("{url}");
        println!("{}", shuffle(&buffer, &peer, 1).await?);
        stdin().read_line(&mut String::new())?;
    } else {
        let mut second = Command::new(std::env::current_exe()?);
        let mut second = second.arg(url).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let mut said = BufReader::new(second.stdout.take().ok_or("no pipe")?).lines();
        let peer = said.next().ok_or("the second process did not start")??;
        println!("{}", shuffle(&buffer, &peer, 0).await?);
        println!("{}", said.next().ok_or("the second process did not finish")??);
        writeln!(second.stdin.take().ok_or("no pipe")?)?;
        second.wait()?;
    }
    Ok(())
}

async fn shuffle(buffer: &OutputBuffer, peer: &str, lane: usize) -> Result<String> {
    let produce = async {
        let mut writer = buffer.writer()?;
        for _ in 0..100 {
            let keys = Arc::new(Int64Array::from_iter_values((0..10_000).map(|row| row % 10)));
            // This waits whenever the buffer is full.
            writer.write(RecordBatch::try_new(buffer.schema().clone(), vec![keys])?).await?;
        }
        writer.finish()
    };
    let consume = async {
        let mut pages = ExchangeClient::builder(buffer.schema().clone())
            .source(Source::local(buffer.clone(), lane))
            .source(Source::remote(Connection::to(peer)?, "keys", lane))
            .start()?;
        let mut rows_by_key = BTreeMap::<i64, usize>::new();
        while let Some(page) = pages.try_next().await? {
            for key in page.column(0).as_primitive::<Int64Type>().values() {
                *rows_by_key.entry(*key).or_default() += 1;
            }
        }
        Ok(rows_by_key)
    };
    let ((), rows_by_key) = tokio::try_join!(produce, consume)?;
    Ok(format!("process {lane} counted {rows_by_key:?}"))
}
