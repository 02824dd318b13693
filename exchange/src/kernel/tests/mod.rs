//! Seeded property tests of the kernel, against arrow's own `take` and display as the safe path.

mod arrays;
mod hash;
mod pages;
mod size;
