//! Helpers that the tests of small plans and of the sample plans share.

pub mod interpreter;
pub mod mutate;

use mutate::{Mutation, mutate};
use warpweld_plan::{Checked, Error, check, load};

pub fn load_and_check(file: &[u8]) -> Result<Checked, Error> {
    load(file).and_then(check)
}

/// Asserts that each mutant which passes the checker computes the right result. Returns the numbers
/// of refused and of accepted mutants.
pub fn try_mutants(name: &str, file: &[u8], seeds: u64) -> [u32; 2] {
    let mut counts = [0; 2];
    for (mutation, seed) in Mutation::ALL.into_iter().flat_map(|m| (0..seeds).map(move |s| (m, s)))
    {
        let Some(mutant) = mutate(file, mutation, seed) else { continue };
        let verdict = load_and_check(&mutant);
        counts[usize::from(verdict.is_ok())] += 1;
        if let Ok(checked) = verdict {
            let fault = interpreter::find_fault(checked.program(), 4);
            assert_eq!(
                fault, None,
                "{name} passed the checker after {mutation:?} with seed {seed}"
            );
        }
    }
    counts
}
