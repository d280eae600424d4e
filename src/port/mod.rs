//! Everything that touches the kernel, and the crate's only `unsafe` code.
