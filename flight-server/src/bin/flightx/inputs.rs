//! The inputs of `-c` and `-f`: read, and then run in order in one session.
//!
//! An input is an argument, a file or standard input. Each is cut into statements, which go to the session.

use std::io::{self, Read};

use crate::args::Input;
use crate::failure::{Failure, Outcome, blocking};
use crate::script::Script;
use crate::session::{Flow, Session};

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
