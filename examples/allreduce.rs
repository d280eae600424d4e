//! Sums a vector over all ranks.
//!
//!     cargo build --example allreduce
//!     aggswitch lab --workers 4 -- target/debug/examples/allreduce

use aggswitch::{Config, Error, Group, Op};

fn main() -> Result<(), Error> {
    let mut group = Group::join(&Config::from_env()?)?;
    let mut values = vec![group.rank() as f32; 1 << 20];
    group.allreduce(&mut values, Op::Sum)?;
    println!("rank {}: the ranks add up to {}", group.rank(), values[0]);
    Ok(())
}
