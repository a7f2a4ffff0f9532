//! What the benchmarks share: the way to measure, and one hop as each contender writes it.

pub mod hop;
pub mod instructions;
pub mod rounds;
pub mod stack;
