//! Seeded property tests of the kernel, which compare its pages with arrow's own reading of the input.

mod arrays;
mod flat;
mod hash;
mod lanes;
mod pages;
mod size;
