//! Which uploads to an exchange count, and how their rows reach it.
//!
//! All rows go into one buffer on the coordinator, the inlet. An unnumbered upload writes there as it
//! goes, so one that breaks fails the exchange. A numbered one waits on disk until it commits, so one
//! that breaks leaves nothing, and only the first commit of each number is let in.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
use flightx_exchange::internal::StagedPages;
use flightx_exchange::{Flow, OutputBuffer, Writer};
use tokio::task::spawn_blocking;

use super::columns::{Fitting, for_all_uploads};
use super::intake::{Counts, Uploads};
use super::named::Named;
use crate::{Error, Result};

/// The answer to an upload.
pub(crate) struct Committed {
    pub rows: usize,
    /// Only a numbered upload has it.
    pub is_duplicate: Option<bool>,
}

impl Named {
    fn uploads(&self) -> Result<&Uploads<Self>> {
        self.uploads.as_ref().ok_or_else(|| {
            let name = &self.spec.name;
            Error::conflict(format!(
                "the exchange '{name}' is fed by its query, and takes no uploads"
            ))
        })
    }

    /// `schema` becomes the exchange's, if that has none. A refusal leaves it as it was.
    pub(in crate::coordinator) async fn inlet(
        self: &Arc<Self>,
        schema: SchemaRef,
    ) -> Result<OutputBuffer> {
        let named = Arc::clone(self);
        // A client that leaves must not stop this halfway.
        let connecting = tokio::spawn(async move {
            let uploads = named.uploads()?;
            let _one_at_a_time = uploads.connecting.lock().await;
            named.check()?;
            if let Some(inlet) = uploads.inlet.get() {
                return Ok(inlet.clone());
            }
            let inlet = (uploads.connect)(Arc::clone(&named), schema).await?;
            uploads.inlet.get_or_init(|| inlet.clone());
            named.check().inspect_err(|reason| uploads.fail(reason)).map(|()| inlet)
        });
        connecting.await.map_err(|_| Error::stopping())?
    }

    fn fitting(&self, schema: SchemaRef, offered: &Schema) -> Result<Fitting> {
        match self.spec.columns.is_empty() {
            true => Fitting::undeclared(&self.spec.name, schema, offered),
            false => {
                Fitting::declared(&format!("the exchange '{}'", self.spec.name), schema, offered)
            }
        }
    }

    fn mixed(&self) -> Error {
        Error::conflict(format!(
            "the exchange '{}' takes uploads with a producer's number or without, but not both",
            self.spec.name
        ))
    }
}

/// One upload. Dropping an unnumbered one before its commit fails the exchange.
pub(crate) struct Producer {
    named: Arc<Named>,
    fitting: Fitting,
    rows: usize,
    way: Way,
}

enum Way {
    Straight {
        inlet: OutputBuffer,
        writer: Option<Box<Writer>>,
    },
    /// It has no pages while they are being written, or if another attempt has committed.
    Staged {
        number: usize,
        schema: SchemaRef,
        pages: Option<Box<StagedPages>>,
    },
}

impl Producer {
    /// Accepts an upload of rows of `offered`. A refusal leaves the exchange as it was.
    pub async fn begin(named: Arc<Named>, number: Option<usize>, offered: &Schema) -> Result<Self> {
        named.uploads()?;
        named.check()?;
        let (fitting, way) = match number {
            Some(number) => Self::staged(&named, number, offered)?,
            None => Self::straight(&named, offered).await?,
        };
        named.touch();
        Ok(Self { named, fitting, rows: 0, way })
    }

    async fn straight(named: &Arc<Named>, offered: &Schema) -> Result<(Fitting, Way)> {
        let uploads = named.uploads()?;
        let check_kind = |counts: &Counts| match counts.staging + counts.committed.len() {
            0 => Ok(()),
            _ => Err(named.mixed()),
        };
        check_kind(&uploads.counts.lock())?;
        let inlet = named.inlet(for_all_uploads(offered)).await?;
        let fitting = named.fitting(Arc::clone(inlet.schema()), offered)?;
        inlet.stats().error.map_or(Ok(()), Err)?;
        let mut counts = uploads.counts.lock();
        check_kind(&counts)?;
        let (name, producers) = (&named.spec.name, named.spec.producers);
        if counts.unnumbered == producers {
            return Err(Error::conflict(format!(
                "the exchange '{name}' has had all of its uploads (producers = {producers})"
            )));
        }
        let writer = Some(Box::new(inlet.writer()?));
        counts.unnumbered += 1;
        Ok((fitting, Way::Straight { inlet, writer }))
    }

    fn staged(named: &Named, number: usize, offered: &Schema) -> Result<(Fitting, Way)> {
        let (name, producers) = (&named.spec.name, named.spec.producers);
        if number >= producers {
            return Err(Error::invalid(format!(
                "the exchange '{name}' has no producer {number}: with producers = {producers}, the last is {}",
                producers - 1
            )));
        }
        let schema = named.schema().unwrap_or_else(|| for_all_uploads(offered));
        let fitting = named.fitting(Arc::clone(&schema), offered)?;
        let uploads = named.uploads()?;
        let mut counts = uploads.counts.lock();
        if counts.unnumbered > 0 {
            return Err(named.mixed());
        }
        counts.staging += 1;
        let pages = (!counts.committed.contains_key(&number))
            .then(|| Box::new(StagedPages::new(&uploads.disk)));
        Ok((fitting, Way::Staged { number, schema, pages }))
    }

    pub async fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        self.named.touch();
        self.rows += batch.num_rows();
        let batch = self.fitting.fit(batch)?;
        match &mut self.way {
            Way::Straight { writer: Some(writer), .. } => match writer.write(batch).await? {
                Flow::Unwanted => {
                    Err(Error::cancelled("every reader has left, so the rows are not wanted"))
                }
                _ => Ok(()),
            },
            Way::Staged { pages, .. } => {
                let Some(mut staged) = pages.take() else { return Ok(()) };
                self.named.check()?;
                let writing = spawn_blocking(move || staged.push(&batch).map(|()| staged));
                let unstaged =
                    |cause| Error::exhausted(format!("the upload cannot wait on disk: {cause}"));
                *pages = Some(writing.await.map_err(|_| Error::stopping())?.map_err(unstaged)?);
                Ok(())
            }
            Way::Straight { writer: None, .. } => Ok(()),
        }
    }

    /// It does not wait for the readers of a numbered upload's rows.
    pub async fn commit(mut self) -> Result<Committed> {
        self.named.touch();
        let (number, schema, pages) = match &mut self.way {
            Way::Straight { writer, .. } => {
                writer.take().map_or(Ok(()), |writer| writer.finish())?;
                return Ok(Committed { rows: self.rows, is_duplicate: None });
            }
            Way::Staged { number, schema, pages } => (*number, Arc::clone(schema), pages.take()),
        };
        let inlet = self.named.inlet(Arc::clone(&schema)).await?;
        let mut counts = self.named.uploads()?.counts.lock();
        if let Some(rows) = counts.committed.get(&number) {
            return Ok(Committed { rows: *rows, is_duplicate: Some(true) });
        }
        // Another producer may have set the schema since this one began.
        let fitting =
            Fitting::undeclared(&self.named.spec.name, Arc::clone(inlet.schema()), &schema)?;
        let pages = pages.ok_or_else(|| Error::failed("the upload's rows are gone"))?;
        let mut writer = inlet.writer()?;
        writer.leave_failure_to_owner();
        counts.committed.insert(number, self.rows);
        tokio::spawn(async move {
            replay(*pages, fitting, writer).await.unwrap_or_else(|error| inlet.fail(error.into()));
        });
        Ok(Committed { rows: self.rows, is_duplicate: Some(false) })
    }

    /// Says why the upload will never commit.
    pub fn fail(&self, cause: &dyn std::fmt::Display) {
        if let Way::Straight { inlet, writer: Some(_) } = &self.way {
            let name = &self.named.spec.name;
            let message = format!("an upload to the exchange '{name}' did not finish: {cause}");
            inlet.fail(Error::failed(message).into());
        }
    }
}

impl Drop for Producer {
    fn drop(&mut self) {
        self.fail(&"it was cancelled, or its connection broke");
        if let (Way::Staged { .. }, Ok(uploads)) = (&self.way, self.named.uploads()) {
            uploads.counts.lock().staging -= 1;
        }
    }
}

async fn replay(mut pages: StagedPages, fitting: Fitting, mut writer: Writer) -> Result<()> {
    loop {
        let reading =
            spawn_blocking(move || pages.pop().map(|page| page.map(|page| (page, pages))));
        let Some((page, rest)) = reading.await.map_err(|_| Error::stopping())?? else { break };
        if writer.write(fitting.fit(&page)?).await? == Flow::Unwanted {
            break;
        }
        pages = rest;
    }
    Ok(writer.finish()?)
}
