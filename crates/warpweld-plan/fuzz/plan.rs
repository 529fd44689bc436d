//! No file may make loading or checking panic, overflow, hang or exhaust memory.
#![no_main]

#[path = "../tests/support/mutate.rs"]
mod mutate;

use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};
use mutate::{Mutation, mutate};
use warpweld_plan::{check, load};

fuzz_target!(|file: &[u8]| {
    if let Ok(checked) = load(file).and_then(check) {
        assert!(check(checked.program().clone()).is_ok_and(|again| again.added().is_empty()));
    }
});

// Half of the changes keep the file JSON, so that they reach the checker.
fuzz_mutator!(|file: &mut [u8], size: usize, max_size: usize, seed: u32| {
    let mutation = Mutation::ALL.get(seed as usize % (2 * Mutation::ALL.len()));
    match mutation.and_then(|&mutation| mutate(&file[..size], mutation, seed.into())) {
        Some(mutant) if mutant.len() <= max_size => {
            file[..mutant.len()].copy_from_slice(&mutant);
            mutant.len()
        }
        _ => fuzzer_mutate(file, size, max_size),
    }
});
