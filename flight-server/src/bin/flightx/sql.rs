//! `flightx sql`: runs its inputs in order in one session, or else opens the shell.
//!
//! The session is on a cluster inside this process, or with `--connect` on a server.

use std::io::{self, IsTerminal};

use flightx::{Client, Server, ServerBuilder};

use crate::args::{Input, SqlArgs};
use crate::failure::{Failure, Outcome};
use crate::inputs::{read_scripts, run_scripts};
use crate::output::Output;
use crate::session::Session;
use crate::signals::{until_interrupted, until_terminated};
use crate::{nodes, shell};

pub(crate) async fn run(mut args: SqlArgs) -> Outcome {
    Output::Standard.check(args.format).map_err(Failure::Usage)?;
    if args.workers == 0 && args.ports.listen.is_none() {
        return Err(Failure::Usage(
            "--workers 0 needs --listen, or no worker could ever join".into(),
        ));
    }
    if args.inputs.is_empty() && !io::stdin().is_terminal() {
        args.inputs.push(Input::Stdin);
    }
    let scripts = read_scripts(args.inputs)?;
    let work = async |session: &mut Session| {
        if scripts.is_empty() {
            shell::run(session).await
        } else {
            until_interrupted(run_scripts(session, scripts)).await
        }
    };

    if let Some(url) = &args.connect {
        let client = Client::connect(url, &args.node.security()?).await?;
        let mut session = Session::new(client, args.format);
        let outcome = until_terminated(work(&mut session)).await;
        session.close().await;
        return outcome;
    }
    let builder = args.tables.add_to(Server::builder().workers(args.workers));
    let builder = args.settings.add_to(builder);
    let builder = args.files.iter().fold(builder, ServerBuilder::file);
    nodes::with_embedded(builder, &args.ports, &args.node, args.format, work).await
}
