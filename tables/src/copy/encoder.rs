//! Turns rows into the bytes of one file, of any of COPY's formats. It does no I/O.

use std::io::Write;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::common::config::ParquetOptions;
use datafusion::parquet::arrow::ArrowWriter;
use flate2::write::GzEncoder;
use flightx_exchange::internal::conform;

use super::options::{Codec, FileFormat};
use super::portable::{self, ParquetLayout};
use super::spec::WriteSpec;
use crate::text::write::{CsvStyle, json_rows};

/// What all files of a writer share.
pub(super) enum Encoding {
    Parquet(Box<ParquetLayout>),
    /// JSON has no style.
    Text {
        csv: Option<CsvStyle>,
        start: Vec<u8>,
        codec: Codec,
    },
}

pub(super) enum Encoder {
    Parquet(Box<ArrowWriter<Vec<u8>>>, SchemaRef),
    Text(Option<CsvStyle>, Compressor),
}

pub(super) enum Compressor {
    None(Vec<u8>),
    Gzip(Box<GzEncoder<Vec<u8>>>),
    Zstd(zstd::Encoder<'static, Vec<u8>>),
}

impl Encoding {
    pub fn new(spec: &WriteSpec, schema: &SchemaRef, settings: &ParquetOptions) -> Result<Self> {
        Ok(match spec.format {
            FileFormat::Parquet(ref options) => Self::Parquet(Box::new(ParquetLayout::new(
                schema,
                &spec.annotations,
                options,
                settings,
            )?)),
            FileFormat::Csv { delimiter, has_header, for_excel, codec } => {
                let style =
                    CsvStyle { delimiter, for_excel, avoids_empty_lines: true, escape: None };
                let mut start = style.start().to_vec();
                if has_header {
                    style.header(schema, &mut start);
                }
                Self::Text { csv: Some(style), start, codec }
            }
            FileFormat::Json { codec } => Self::Text { csv: None, start: Vec::new(), codec },
        })
    }

    pub fn begin(&self) -> Result<Encoder> {
        match self {
            Self::Parquet(layout) => {
                Ok(Encoder::Parquet(Box::new(layout.writer()?), Arc::clone(&layout.schema)))
            }
            Self::Text { csv, start, codec } => {
                let mut compressor = match codec {
                    Codec::None => Compressor::None(Vec::new()),
                    Codec::Gzip => {
                        Compressor::Gzip(Box::new(GzEncoder::new(Vec::new(), Default::default())))
                    }
                    Codec::Zstd => Compressor::Zstd(zstd::Encoder::new(
                        Vec::new(),
                        zstd::DEFAULT_COMPRESSION_LEVEL,
                    )?),
                };
                compressor.input().write_all(start)?;
                Ok(Encoder::Text(*csv, compressor))
            }
        }
    }
}

impl Compressor {
    fn input(&mut self) -> &mut dyn Write {
        match self {
            Self::None(bytes) => bytes,
            Self::Gzip(encoder) => encoder,
            Self::Zstd(encoder) => encoder,
        }
    }
}

impl Encoder {
    pub fn write(&mut self, rows: &RecordBatch) -> Result<()> {
        match self {
            Self::Parquet(writer, schema) => {
                writer.write(&conform(rows.columns(), rows.num_rows(), schema)?)?
            }
            Self::Text(csv, compressor) => {
                let mut text = Vec::new();
                match csv {
                    Some(style) => style.rows(rows, &mut text)?,
                    None => json_rows(rows, |row| text.extend(row.iter().chain(b"\n")))?,
                }
                compressor.input().write_all(&text)?;
            }
        }
        Ok(())
    }

    /// Of the rows that are not encoded yet.
    pub fn held_bytes(&self) -> usize {
        if let Self::Parquet(writer, _) = self { writer.memory_size() } else { 0 }
    }

    pub fn end_row_group(&mut self) -> Result<()> {
        if let Self::Parquet(writer, _) = self {
            writer.flush()?;
        }
        Ok(())
    }

    pub fn finish(&mut self) -> Result<()> {
        match self {
            Self::Parquet(writer, _) => portable::finish(writer)?,
            Self::Text(_, Compressor::None(_)) => {}
            Self::Text(_, Compressor::Gzip(encoder)) => encoder.try_finish()?,
            Self::Text(_, Compressor::Zstd(encoder)) => encoder.do_finish()?,
        }
        Ok(())
    }

    /// The bytes since the last call.
    pub fn take(&mut self) -> Vec<u8> {
        std::mem::take(match self {
            Self::Parquet(writer, _) => writer.inner_mut(),
            Self::Text(_, Compressor::None(bytes)) => bytes,
            Self::Text(_, Compressor::Gzip(encoder)) => encoder.get_mut(),
            Self::Text(_, Compressor::Zstd(encoder)) => encoder.get_mut(),
        })
    }
}
