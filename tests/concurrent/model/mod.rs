//! Seeded random operations from several mounts and a plain client, with restarts.

mod ledger;
mod oracle;

use std::env;

use crate::support::sized;

/// Repeats `run`, which returns how many operations it made, until there have been enough.
fn repeat(quick: usize, mut run: impl FnMut(u64) -> usize) {
    let asked = env::var("KEEPFS_OPERATIONS").map(|count| count.parse().expect("not a number"));
    let (wanted, mut done) = (asked.unwrap_or(sized(quick, 500_000)), 0);
    for number in 0.. {
        done += run(number);
        println!("run {number} passed; {done} operations so far");
        if done >= wanted {
            break;
        }
    }
}
