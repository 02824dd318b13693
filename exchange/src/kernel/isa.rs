//! Chooses the vector instructions at run time, and compiles safe code once for each choice.
//!
//! A value of its type can be had only by asking the CPU, so holding one proves that the instructions exist.

/// Invariant: this CPU has the instructions. Only `supported` makes one, so holding it is the proof.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Isa(Kind);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

impl Isa {
    pub const PORTABLE: Self = Self(Kind::Portable);

    /// Everything this CPU can run, the fastest last.
    pub fn supported() -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        let vector = {
            let avx2 = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("popcnt");
            let avx512 = avx2
                && is_x86_feature_detected!("avx512f")
                && is_x86_feature_detected!("avx512bw")
                && is_x86_feature_detected!("avx512vbmi2");
            [avx2.then_some(Kind::Avx2), avx512.then_some(Kind::Avx512)]
        };
        #[cfg(not(target_arch = "x86_64"))]
        let vector = [None];
        std::iter::once(Self::PORTABLE).chain(vector.into_iter().flatten().map(Self))
    }

    pub fn best() -> Self {
        Self::supported().last().unwrap_or(Self::PORTABLE)
    }

    pub fn kind(self) -> Kind {
        self.0
    }

    /// Runs `work` with these instructions enabled. Only code inlined into it is compiled for them.
    #[inline(always)]
    pub fn run(self, work: impl FnOnce()) {
        match self.0 {
            Kind::Portable => work(),
            // SAFETY: `supported` detected AVX2.
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2 => unsafe { with_avx2(work) },
            // SAFETY: `supported` detected AVX-512F.
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512 => unsafe { with_avx512(work) },
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn with_avx2(work: impl FnOnce()) {
    work();
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f")]
fn with_avx512(work: impl FnOnce()) {
    work();
}
