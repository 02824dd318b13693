//! `flightx demo`: three queries over TPC-H on three workers, each with its answer and with the plan
//! as it ran. Everything shown comes from running them.

mod dataset;
mod generate;

use std::io::{self, IsTerminal};

use arrow::util::display::array_value_to_string;
use flightx::Server;
use futures::StreamExt;
use nu_ansi_term::{Color, Style};

use crate::args::DemoArgs;
use crate::failure::{Failure, Outcome};
use crate::output::{self, Format};
use crate::script::Script;
use crate::session::Session;
use crate::signals::until_interrupted;
use crate::{nodes, shell, text};

const WORKERS: usize = 3;

struct Example {
    title: &'static str,
    explanation: &'static str,
    sql: &'static str,
    /// The `join_distribution` that the example is about.
    join: Option<&'static str>,
}

const EXAMPLES: [Example; 3] = [
    Example {
        title: "1. GROUP BY",
        explanation: "Each worker sums its own files, so only partial sums cross the network.",
        sql: "\
SELECT l_returnflag, l_linestatus, count(*) AS items, sum(l_quantity) AS quantity
FROM lineitem
GROUP BY l_returnflag, l_linestatus
ORDER BY l_returnflag, l_linestatus",
        join: None,
    },
    Example {
        title: "2. Broadcast join",
        explanation: "Every worker gets all of the small table, and the large one never moves.",
        sql: "\
SELECT s_nationkey, count(*) AS items, sum(l_extendedprice) AS revenue
FROM lineitem JOIN supplier ON l_suppkey = s_suppkey
GROUP BY s_nationkey
ORDER BY revenue DESC
LIMIT 5",
        join: Some("broadcast"),
    },
    Example {
        title: "3. Partitioned join",
        explanation: "Both tables are hashed on the key and cross the network: compare the bytes.",
        sql: "\
SELECT o_orderpriority, count(*) AS items, sum(l_extendedprice) AS revenue
FROM lineitem JOIN orders ON l_orderkey = o_orderkey
GROUP BY o_orderpriority
ORDER BY o_orderpriority",
        join: Some("partitioned"),
    },
];

pub(crate) async fn run(args: DemoArgs) -> Outcome {
    let folder = match args.dir {
        Some(folder) => folder,
        None => dataset::default_folder(args.scale)?,
    };
    let location = folder.to_str().ok_or_else(|| {
        Failure::Usage(format!("the name of {} is not valid UTF-8", folder.display()))
    })?;
    dataset::provide(&folder, args.scale)?;
    if args.generate_only {
        return output::write(format!("{location}\n").into_bytes()).await;
    }
    let builder = Server::builder().workers(WORKERS).data(location);
    let work = async |session: &mut Session| {
        until_interrupted(tour(session, args.scale)).await?;
        if io::stdin().is_terminal() && io::stdout().is_terminal() {
            note!("\nYour turn: .tables lists the TPC-H tables.");
            shell::run(session).await?;
        }
        Ok(())
    };
    nodes::with_embedded(builder, &args.ports, &args.node, Format::Table, work).await
}

async fn tour(session: &mut Session, scale: f64) -> Outcome {
    let plain = Style::new();
    let opening = format!(
        "TPC-H at scale {scale}, on {WORKERS} workers that talk to each other over Arrow Flight.\n\
         This setting makes all of them take part, however small the tables are:"
    );
    say(plain, &opening).await?;
    show_and_run(session, "SET flightx.min_split_size = '0'").await?;

    for example in &EXAMPLES {
        say(plain.bold(), &format!("\n{}", example.title)).await?;
        say(plain, &format!("{}\n", example.explanation)).await?;
        let chosen = planned_join(session, example.sql).await?;
        let forced = example.join.filter(|wanted| *wanted != chosen);
        if let Some(wanted) = forced {
            let reason =
                format!("At this scale the planner prefers a {chosen} join, so we insist:");
            say(plain, &reason).await?;
            show_and_run(session, &format!("SET flightx.join_distribution = '{wanted}'")).await?;
            say(plain, "").await?;
        }
        show_and_run(session, example.sql).await?;
        say(plain, "\nEXPLAIN ANALYZE shows how it ran. Rows flow from the last fragment up.\n")
            .await?;
        execute(session, &format!("EXPLAIN ANALYZE {}", example.sql)).await?;
        if forced.is_some() {
            execute(session, "SET flightx.join_distribution = 'automatic'").await?;
        }
    }
    Ok(())
}

/// How the planner would distribute the join in `sql`.
async fn planned_join(session: &Session, sql: &str) -> Outcome<&'static str> {
    let mut rows = session.client().execute(&format!("EXPLAIN {sql}")).await?;
    while let Some(batch) = rows.next().await.transpose()? {
        for (plans, row) in batch.columns().iter().zip(0..batch.num_rows()) {
            if array_value_to_string(plans, row)?.contains("distribution = BROADCAST") {
                return Ok("broadcast");
            }
        }
    }
    Ok("partitioned")
}

async fn show_and_run(session: &mut Session, sql: &str) -> Outcome {
    say(Color::Cyan.normal(), &format!("{sql};")).await?;
    execute(session, sql).await
}

async fn execute(session: &mut Session, sql: &str) -> Outcome {
    session.run_script(&mut Script::unnamed(sql)).await.map(drop)
}

async fn say(style: Style, words: &str) -> Outcome {
    let style = text::style(io::stdout().is_terminal(), style);
    output::write(format!("{}\n", style.paint(words)).into_bytes()).await
}
