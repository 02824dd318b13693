//! Remembers what was compiled from an argument, such as a pattern, a format or a path.
//!
//! Such an argument is nearly always a constant, so it is enough to keep the latest.

use datafusion::common::Result;

pub(crate) struct Memo<Source, Compiled>(Option<(Source, Compiled)>);

impl<Source: PartialEq + Copy, Compiled> Memo<Source, Compiled> {
    pub fn new() -> Self {
        Self(None)
    }

    pub fn get(
        &mut self,
        source: Source,
        compile: impl FnOnce(Source) -> Result<Compiled>,
    ) -> Result<&Compiled> {
        self.0.take_if(|(known, _)| *known != source);
        match &mut self.0 {
            Some((_, compiled)) => Ok(compiled),
            empty => Ok(&empty.insert((source, compile(source)?)).1),
        }
    }
}
