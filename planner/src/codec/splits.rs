//! Splits as bytes.
//!
//! datafusion-proto encodes a file with its range, its Hive values and its statistics. It drops the
//! file's version and how it is read, so those travel beside it.

use datafusion::common::Result;
use datafusion::datasource::listing::PartitionedFile;
use datafusion_proto::protobuf;
use flightx_tables::Split;
use prost::Message;

use super::garbled;
use crate::plan::SplitBatch;

#[derive(Message)]
struct EncodedBatch {
    #[prost(uint64, tag = "1")]
    scan: u64,
    #[prost(message, repeated, tag = "2")]
    splits: Vec<EncodedSplit>,
    #[prost(bool, tag = "3")]
    is_last: bool,
}

#[derive(Message)]
struct EncodedSplit {
    #[prost(message, required, tag = "1")]
    file: protobuf::PartitionedFile,
    #[prost(string, optional, tag = "2")]
    e_tag: Option<String>,
    #[prost(bytes = "vec", tag = "3")]
    facts: Vec<u8>,
}

pub fn encode_splits(batch: &SplitBatch) -> Result<Vec<u8>> {
    let mut splits = Vec::with_capacity(batch.splits.len());
    for split in &batch.splits {
        splits.push(EncodedSplit {
            file: split.file().try_into()?,
            e_tag: split.file().object_meta.e_tag.clone(),
            facts: split.packed_facts()?,
        });
    }
    Ok(EncodedBatch { scan: batch.scan as u64, splits, is_last: batch.is_last }.encode_to_vec())
}

pub fn decode_splits(bytes: &[u8]) -> Result<SplitBatch> {
    let batch = EncodedBatch::decode(bytes).map_err(garbled)?;
    let mut splits = Vec::with_capacity(batch.splits.len());
    for split in batch.splits {
        let mut file = PartitionedFile::try_from(&split.file)?;
        file.object_meta.e_tag = split.e_tag;
        splits.push(Split::new(file, &split.facts)?);
    }
    Ok(SplitBatch { scan: batch.scan as usize, splits, is_last: batch.is_last })
}
