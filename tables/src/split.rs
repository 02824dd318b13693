//! A split: the piece of a scan that one driver reads at a time.
//!
//! It is a file, a range of its bytes, its version and its Hive values. The planner cuts a scan's
//! files into splits, the scheduler hands them to the tasks that ask, and `reader` opens them.

use std::sync::Arc;

use datafusion::common::{Result, internal_datafusion_err};
use datafusion::datasource::listing::PartitionedFile;

use crate::facts::{Cuts, FileFacts};

#[derive(Clone, Debug)]
pub struct Split {
    file: PartitionedFile,
}

impl Split {
    /// A split that has come from the coordinator. `file` holds its ETag.
    pub fn new(mut file: PartitionedFile, packed_facts: &[u8]) -> Result<Self> {
        let facts: FileFacts =
            serde_json::from_slice(packed_facts).map_err(|it| internal_datafusion_err!("{it}"))?;
        Arc::new(facts).attach(&mut file);
        Ok(Self { file })
    }

    /// Cuts a file of a [`FileTable`](crate::FileTable)'s scan into splits of about
    /// `split_bytes`, or of one row group where that is larger.
    ///
    /// The ranges lie end to end and cover the file, and a row group belongs to the range that holds
    /// its first byte. So each is read exactly once, whatever the footer says of where they begin.
    pub fn cut(file: &PartitionedFile, split_bytes: u64) -> Result<Vec<Self>> {
        let split = |file| Self { file };
        let (start, end) = file.range();
        let pieces = (end - start).div_ceil(split_bytes.max(1)).max(1);
        let piece_bytes = (end - start).div_ceil(pieces).max(1);
        // A row group goes to the even piece in which its middle lies.
        let piece_of = |from: u64, to: u64| (from.midpoint(to) - start) / piece_bytes;

        let mut groups = match FileFacts::of(file)?.cuts.clone() {
            Cuts::At(row_group_starts) => row_group_starts,
            Cuts::Anywhere { least_bytes } => {
                (start..end).step_by(piece_bytes.max(least_bytes) as usize).collect()
            }
        };
        groups.retain(|group| (start..end).contains(group));
        groups.sort_unstable();
        groups.dedup();
        groups.push(end);
        let mut bounds = vec![start];
        for neighbours in groups.windows(3) {
            let &[before, between, after] = neighbours else { continue };
            if piece_of(before, between) != piece_of(between, after) {
                bounds.push(between);
            }
        }
        if bounds.len() == 1 {
            return Ok(vec![split(file.clone())]);
        }
        bounds.push(end);
        let ranges = bounds.windows(2);
        Ok(ranges.map(|r| split(file.clone().with_range(r[0] as i64, r[1] as i64))).collect())
    }

    pub fn file(&self) -> &PartitionedFile {
        &self.file
    }

    pub fn into_file(self) -> PartitionedFile {
        self.file
    }

    /// What [`Self::new`] needs beside the file.
    pub fn packed_facts(&self) -> Result<Vec<u8>> {
        serde_json::to_vec(&*FileFacts::of(&self.file)?)
            .map_err(|it| internal_datafusion_err!("{it}"))
    }

    pub fn bytes(&self) -> u64 {
        self.file.effective_size()
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn ranges(size: u64, row_group_starts: Vec<u64>, split_bytes: u64) -> Vec<(u64, u64)> {
        let mut file = PartitionedFile::new("f", size);
        let reading = crate::facts::Reading::AllRows;
        file.extensions.insert(FileFacts {
            checksum: None,
            cuts: Cuts::At(row_group_starts),
            reading,
        });
        let splits = Split::cut(&file, split_bytes).unwrap();
        splits.iter().map(|split| split.file().range()).collect()
    }

    #[test]
    fn a_file_is_cut_evenly_and_only_between_row_groups() {
        let six_groups = || (0..6).map(|group| 4 + 100 * group).collect();
        assert_eq!(ranges(620, six_groups(), 1000), [(0, 620)]);
        assert_eq!(ranges(620, six_groups(), 310), [(0, 304), (304, 620)]);
        assert_eq!(ranges(620, six_groups(), 210), [(0, 204), (204, 404), (404, 620)]);
        assert_eq!(ranges(620, six_groups(), 1).len(), 6);
        assert_eq!(ranges(620, vec![4], 1), [(0, 620)]);
        assert_eq!(ranges(620, Vec::new(), 1), [(0, 620)]);
    }

    #[test]
    fn the_ranges_cover_the_file_whatever_its_footer_says() {
        let mut rng = StdRng::seed_from_u64(1);
        for _ in 0..2000 {
            let size = rng.random_range(1..500);
            let starts = (0..rng.random_range(0..12)).map(|_| rng.random_range(0..600)).collect();
            let ranges = ranges(size, starts, rng.random_range(0..200));
            assert_eq!((ranges[0].0, ranges[ranges.len() - 1].1), (0, size));
            assert!(ranges.windows(2).all(|pair| pair[0].1 == pair[1].0), "{ranges:?}");
            assert!(ranges.iter().all(|(start, end)| start < end), "{ranges:?}");
        }
    }
}
