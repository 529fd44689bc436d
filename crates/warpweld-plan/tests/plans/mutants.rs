//! Tests that a plan of either format with a seeded mistake is refused, or is still right.

use crate::notation::{classic, current, pair};
use crate::support::mutate::{Mutation, mutate};
use crate::support::try_mutants;
use crate::{passes, with};

#[test]
fn mutants_are_refused_or_right() {
    let plans = [
        pair(
            classic,
            "allreduce",
            [2; 3],
            "signal P; wait P; rrcs iR P:iR > oR P:oR; signal P; wait P",
        ),
        pair(
            classic,
            "allgather",
            [1, 2, 2],
            "tpkt i0 > s1; port ppkt s1 > P:s0; copy i0 > oR | cpkt s0 > oP; signal P; wait P",
        ),
        pair(
            current,
            "alltoall",
            [2; 3],
            "port pws iP > P:s0; copy iR > oR; port flush P | port wait P; copy s0 > oP",
        ),
        pair(
            current,
            "allreduce",
            [2; 3],
            "ppkt iP > P:s0; signal P | respkt iR s0 > oR P:s1 0/2; wait P | respkt iR s0 > oR P:s1 1/2 | upkt s1 > oP",
        ),
        pair(
            current,
            "allreduce",
            [2; 3],
            "pipeline 1 { copy i0 > s0, copy i1 > s1, sem_release 0 } | pipeline 1 { sem_acquire 0, signal P, wait P, glres *:sR > *:oR }",
        ),
    ];
    for (index, plan) in plans.iter().enumerate() {
        for plan in [plan.clone(), with(plan, "/inplace", index < 2)] {
            passes(&plan);
            let [refused, run] =
                try_mutants(&format!("plan {index}"), plan.to_string().as_bytes(), 25);
            assert!(refused > 50 && run > 10, "plan {index}: {refused} refused, {run} run");
        }
    }
}

#[test]
fn a_seed_gives_one_mutant_and_it_differs() {
    let file = pair(current, "custom", [2; 3], "signal P; wait P; put i0 > P:s0").to_string();
    for mutation in Mutation::ALL {
        let mutant = mutate(file.as_bytes(), mutation, 1);
        assert!(mutant.as_ref().is_some_and(|mutant| mutant != file.as_bytes()), "{mutation:?}");
        assert_eq!(mutant, mutate(file.as_bytes(), mutation, 1));
    }
}
