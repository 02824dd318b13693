//! Tables on real files, read and written through a server with two workers.
//!
//! Each test fills a [`Folder`], and then checks a list of statements against their results.

mod access;
mod copy;
mod files;
mod names;

use std::cell::OnceCell;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::parquet::arrow::ArrowWriter;
use datafusion::prelude::SessionContext;
use flightx::{Client, Server, ServerBuilder};
use tempfile::TempDir;

use crate::cluster::read;
use crate::lake::{Outcome, RUNTIME, text, within_deadline};

/// A folder, and a session of a server. In SQL, `$` stands for the folder.
struct Folder {
    folder: TempDir,
    /// Unless a test starts its own, the first statement starts one that may read and write anywhere.
    server: OnceCell<(Server, Client)>,
}

fn start(server: ServerBuilder) -> (Server, Client) {
    RUNTIME.block_on(async {
        let server = server.workers(2).start().await.unwrap();
        let client = server.client().await.unwrap();
        client.execute("SET flightx.min_split_size = 0").await.unwrap();
        (server, client)
    })
}

impl Folder {
    fn new() -> Self {
        Self { folder: TempDir::new().unwrap(), server: OnceCell::new() }
    }

    fn serve(&self, server: ServerBuilder) {
        assert!(self.server.set(start(server)).is_ok(), "a server runs already");
    }

    fn path(&self, relative: &str) -> PathBuf {
        self.folder.path().canonicalize().unwrap().join(relative)
    }

    fn location(&self, relative: &str) -> String {
        self.path(relative).to_str().unwrap().to_owned()
    }

    fn put_bytes(&self, relative: &str, bytes: impl AsRef<[u8]>) {
        let path = self.path(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }

    /// Writes the result of `query`, as plain DataFusion gives it, to a Parquet file.
    fn put(&self, relative: &str, query: &str) {
        let frame = RUNTIME.block_on(SessionContext::new().sql(query)).unwrap();
        let schema = Arc::clone(frame.schema().inner());
        let batches = RUNTIME.block_on(frame.collect()).unwrap();
        let schema = batches.first().map_or(schema, RecordBatch::schema);
        let mut writer = ArrowWriter::try_new(Vec::new(), schema, None).unwrap();
        batches.iter().for_each(|batch| writer.write(batch).unwrap());
        self.put_bytes(relative, writer.into_inner().unwrap());
    }

    fn table(&self, name: &str, relative: &str) {
        let create =
            format!("CREATE EXTERNAL TABLE {name} STORED AS PARQUET LOCATION '$/{relative}'");
        self.run(&create).unwrap();
    }

    /// The result as `name,name|value,value|...`.
    fn run(&self, sql: &str) -> Outcome<String> {
        let (_, client) = self.server.get_or_init(|| start(Server::builder().owner_rights(true)));
        let sql = sql.replace("$/", &self.location(""));
        let answer = read(within_deadline(async { client.execute(&sql).await.map_err(text) })?)?;
        let lines = [&answer.columns].into_iter().chain(&answer.rows).map(|line| line.join(","));
        Ok(lines.collect::<Vec<_>>().join("|"))
    }

    /// Runs each statement, and reports all whose result, or error after a `!`, is not as given.
    /// An error need only contain each piece between `...`.
    fn check(&self, cases: &[(&str, &str)]) {
        let mut wrong = Vec::new();
        for (sql, expected) in cases {
            let result = self.run(sql);
            let is_right = match (&result, expected.strip_prefix('!')) {
                (Ok(rows), None) => rows == expected,
                (Err(error), Some(pieces)) => {
                    let error = error.replace(&self.location(""), "$/");
                    pieces.split("...").all(|piece| error.contains(piece))
                }
                _ => false,
            };
            if !is_right {
                wrong.push(format!("{sql}\n  expected {expected}\n  got {result:?}"));
            }
        }
        assert!(wrong.is_empty(), "\n{}", wrong.join("\n"));
    }

    /// The files below a folder, hidden ones too.
    fn files(&self, relative: &str) -> Vec<String> {
        let mut files = Vec::new();
        for child in fs::read_dir(self.path(relative)).into_iter().flatten() {
            let name = child.unwrap().file_name().into_string().unwrap();
            let below = format!("{relative}/{name}");
            match self.path(&below).is_dir() {
                true => files.extend(self.files(&below)),
                false => files.push(below),
            }
        }
        files.sort();
        files
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        if let Some((server, _)) = self.server.take() {
            RUNTIME.block_on(server.stop());
        }
    }
}
