//! `flightx sql`: runs its inputs in order in one session, or else opens the shell.
//!
//! An input is an argument, a file or standard input. Each is cut into statements, which go to the session.

use std::io::{self, IsTerminal, Read};

use flightx::{Client, Server, ServerBuilder};

use crate::args::{Input, SqlArgs};
use crate::failure::{Failure, Outcome, blocking};
use crate::output::Output;
use crate::script::Script;
use crate::session::{Flow, Session};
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

/// Files are read first, so that a misspelled name does not leave the job half done.
pub(crate) fn read_scripts(inputs: Vec<Input>) -> Outcome<Vec<Script>> {
    let scripts = inputs.into_iter().map(|input| match input {
        Input::Sql(sql) => Ok(Script::unnamed(sql)),
        Input::File(path) => Script::read(&path),
        Input::Stdin => Ok(Script::arriving("<stdin>")),
    });
    scripts.collect()
}

/// A statement on standard input runs as soon as its semicolon has arrived, so that another program
/// can keep the pipe open and hold a conversation.
pub(crate) async fn run_scripts(session: &mut Session, scripts: Vec<Script>) -> Outcome {
    for mut script in scripts {
        loop {
            if session.run_script(&mut script).await? == Flow::Quit {
                return Ok(());
            }
            if script.has_ended() {
                break;
            }
            script.receive(&blocking(read_stdin).await??)?;
        }
    }
    Ok(())
}

/// Whatever has arrived, and nothing at the end of the input.
fn read_stdin() -> Outcome<Vec<u8>> {
    let mut bytes = vec![0; 1 << 20];
    loop {
        match io::stdin().read(&mut bytes) {
            Ok(length) => {
                bytes.truncate(length);
                return Ok(bytes);
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(Failure::new(format!("cannot read standard input: {error}"))),
        }
    }
}
