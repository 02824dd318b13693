//! A whole shuffle of the same bytes, 64 producers by 64 consumers beside 2 by 2.
//!
//! Every producer has a server and a connection of its own, and every lane crosses a socket. Each
//! round is a fresh process, so that its peak resident memory is its own. It shuffles twice: the
//! first time it also opens the connections and gets its memory from the kernel.

use std::process::Command;
use std::time::Instant;

use flightx_exchange::{
    Connection, Distribution, ExchangeClient, ExchangeService, OutputBuffer, Source,
};
use tokio::net::TcpListener;

use crate::Result;
use crate::inputs::{BATCH_ROWS, Input, Shape};
use crate::local::{count_all, write_all};
use crate::measure::{Runs, check_rows, interleave, mebibytes, peak_resident_bytes};

/// Twice what 64 buffers of the default size hold.
const BYTES_PER_RUN: usize = 4 << 30;
const WIDTHS: [usize; 2] = [2, 64];

pub async fn run(rounds: usize, limit_bytes: usize) -> Result<()> {
    let runs = interleave::<2, [f64; 5]>(rounds, async |contender| {
        let numbers = [WIDTHS[contender], limit_bytes].map(|number| number.to_string());
        let mut child = Command::new(std::env::current_exe()?);
        let output = child.arg("shuffle-twice").args(numbers).output()?;
        let failed = |_| String::from_utf8_lossy(&output.stderr).into_owned();
        Ok(serde_json::from_slice(&output.stdout).map_err(failed)?)
    });
    let figures = runs.await?.map(|runs| [0, 1, 2, 3, 4].map(|i| Runs::of(&runs, |run| run[i])));
    println!(
        "| shuffle | first GB/s | of 2 by 2 | second GB/s | of 2 by 2 | fullest buffer MiB \
         | its bound | fullest client MiB | process peak MiB | all limits MiB |"
    );
    println!("|---|---:|---:|---:|---:|---:|---:|---:|---:|---:|");
    for (width, own) in WIDTHS.into_iter().zip(&figures) {
        let speed =
            |i: usize| format!("{} | {:.2}", own[i], own[i].median() / figures[0][i].median());
        let [first, second] = [0, 1].map(speed);
        let [buffer, client, process] = [2, 3, 4].map(|i| mebibytes(own[i].highest()));
        let bound = mebibytes((limit_bytes + (limit_bytes / 2 / width).min(1 << 20)) as f64);
        let all = (2 * width * limit_bytes) >> 20;
        println!(
            "| {width} by {width} | {first} | {second} | {buffer} | {bound} | {client} | {process} \
             | {all} |"
        );
    }
    Ok(())
}

/// Prints both GB/s, and the peak bytes of the fullest buffer, the fullest client and the process.
pub async fn twice(width: usize, limit_bytes: usize) -> Result<()> {
    let share = Input::new(Shape::Wide, BATCH_ROWS)?.repeated(BYTES_PER_RUN / width);
    let mut producers = Vec::new();
    for _ in 0..width {
        let service = ExchangeService::new();
        let socket = TcpListener::bind("127.0.0.1:0").await?;
        let connection = Connection::to(&format!("grpc://{}", socket.local_addr()?))?;
        tokio::spawn(service.clone().serve(socket));
        producers.push((service, connection));
    }
    let first = shuffle("first", &producers, &share, limit_bytes).await?;
    let second = shuffle("second", &producers, &share, limit_bytes).await?;
    let (buffer, client) = (first.1.max(second.1), first.2.max(second.2));
    let figures = (first.0, second.0, buffer, client, peak_resident_bytes()?);
    println!("{}", serde_json::to_string(&figures)?);
    Ok(())
}

/// GB/s, and the peak bytes of the fullest buffer and the fullest client.
async fn shuffle(
    name: &str,
    producers: &[(ExchangeService, Connection)],
    share: &Input,
    limit_bytes: usize,
) -> Result<(f64, Option<usize>, Option<usize>)> {
    let (schema, width, start) = (share.batches[0].schema(), producers.len(), Instant::now());
    let mut buffers = Vec::new();
    for (service, _) in producers {
        let by_key = Distribution::Hash { keys: vec![0], lanes: width };
        let buffer =
            OutputBuffer::builder(schema.clone(), by_key).limit_bytes(limit_bytes).build()?;
        service.publish(name, buffer.clone())?;
        tokio::spawn(write_all(buffer.writer()?, share.batches.clone()));
        buffers.push(buffer);
    }
    let client = |lane| {
        let builder = ExchangeClient::builder(schema.clone()).limit_bytes(limit_bytes);
        let sources = producers.iter().map(|(_, peer)| Source::remote(peer.clone(), name, lane));
        sources.fold(builder, |builder, source| builder.source(source)).start()
    };
    let clients = (0..width).map(client).collect::<flightx_exchange::Result<Vec<_>>>()?;
    let rows = count_all(clients.iter().cloned().map(Ok)).await?;
    let speed = (share.bytes() * width) as f64 / start.elapsed().as_secs_f64() / 1e9;
    check_rows(rows, share.rows() * width)?;
    let buffer = buffers.iter().map(|buffer| buffer.stats().peak_bytes).max();
    Ok((speed, buffer, clients.iter().map(ExchangeClient::peak_bytes).max()))
}
