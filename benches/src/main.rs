//! The micro-benchmarks, each of which prints Markdown, and the parts of `run.py` that need Rust.

mod engine;
mod inputs;
mod local;
mod measure;
mod partition;
mod proxy;
mod shuffle;
mod stream;

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::{Parser, Subcommand};
use datafusion::prelude::SessionContext;
use tpchgen::q_and_a::{answers_sf1, queries};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
#[command(about = "Micro-benchmarks of flightx. benches/run.py runs them with all the others.")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Timed runs of each contender
    #[arg(long, global = true, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
}

#[derive(Subcommand)]
enum Command {
    /// Hash partitioning, beside DataFusion's
    Partition,
    /// One DoGet stream between two processes, beside arrow-flight and raw TCP
    Stream,
    /// One DoGet stream with each codec, on loopback and at 1 Gbit/s
    Compression,
    /// The local exchange, beside RepartitionExec
    Local,
    /// A shuffle of 64 producers by 64 consumers, beside 2 by 2
    Shuffle {
        /// The limit of each output buffer and of each client
        #[arg(long, default_value_t = 32)]
        buffer_mib: usize,
    },
    /// Answer statements from standard input with DataFusion in this process
    Datafusion { data: PathBuf },
    /// Print the TPC-H templates and their official answers at scale 1, as JSON
    TpchTexts,
    /// Forward a port, which is printed, to TARGET at 1 Gbit/s
    Proxy { target: SocketAddr },
    #[command(hide = true)]
    StreamSource,
    #[command(hide = true)]
    ShuffleTwice { width: usize, limit_bytes: usize },
}

#[tokio::main]
async fn main() -> Result<()> {
    let Arguments { command, rounds } = Arguments::parse();
    let rounds = usize::from(rounds);
    match command {
        Command::Partition => partition::run(rounds).await,
        Command::Stream => stream::transports(rounds).await,
        Command::Compression => stream::codecs(rounds).await,
        Command::Local => local::run(rounds).await,
        Command::Shuffle { buffer_mib } => shuffle::run(rounds, buffer_mib << 20).await,
        Command::Datafusion { data } => {
            engine::serve(SessionContext::new(), &data, |_| Vec::new()).await
        }
        Command::TpchTexts => {
            let texts = |number| [queries::query(number), answers_sf1::answer(number)];
            println!("{}", serde_json::to_string(&Vec::from_iter((1..=22).map(texts)))?);
            Ok(())
        }
        Command::Proxy { target } => {
            println!("{}", proxy::start(target)?);
            std::future::pending().await
        }
        Command::StreamSource => stream::source::serve().await,
        Command::ShuffleTwice { width, limit_bytes } => shuffle::twice(width, limit_bytes).await,
    }
}
