//! Tests of the checker's rules: indices are in range, counts match, and the result is the
//! collective's.

use serde_json::json;
use warpweld_plan::ErrorKind::{Deadlock, Invalid, Malformed, Race, WrongResult};
use warpweld_plan::program::{Action, Owner, Program};
use warpweld_plan::{check, load};

use crate::notation::{FORMATS, classic, current, pair};
use crate::{fails, passes, refused, with};

const OP: &str = "/gpus/0/threadblocks/0/ops/0";

#[test]
fn ranks_ids_and_buffers_are_in_range() {
    let plan = pair(current, "custom", [2; 3], "port put i0 > P:s0");
    for (pointer, value, kind, words) in [
        ("/gpus/1/id".into(), json!(0), Invalid, "$.gpus[1].id: must be 1"),
        ("/gpus/0/threadblocks/0/id".into(), json!(1), Invalid, "threadblocks[0].id: must be 0"),
        ("/gpus/1/input_chunks".into(), json!(3), Invalid, "is 3, but 2 on another rank"),
        (
            "/gpus/0/channels/0/connected_to/0".into(),
            json!(2),
            Invalid,
            "2 is not among the 2 ranks",
        ),
        ("/gpus/0/channels/0/connected_to/0".into(), json!(0), Invalid, "its own peer"),
        ("/gpus/0/remote_buffers/0/rank".into(), json!(0), Invalid, "its own peer"),
        (format!("{OP}/channel_ids/0"), json!(1), Invalid, "channel_ids[0]: 1 is not among"),
        (format!("{OP}/channel_ids"), json!([]), Invalid, "its length must be 1, not 0"),
        (format!("{OP}/dst_buff/0/buffer_id"), json!(3), Invalid, "buffer_id: 3 is not among"),
        (format!("{OP}/dst_buff/0/size"), json!(2), Invalid, "size: must be 1"),
        (format!("{OP}/src_buff/0/type"), json!("x"), Malformed, "type: expected \"i\""),
        (format!("{OP}/tbg_info"), json!({"tb_id": 2, "tbg_size": 2}), Invalid, "tb_id: 2 is not"),
    ] {
        refused(&with(&plan, &pointer, value), kind, words);
    }
    refused(&pair(current, "custom", [2; 3], "sem_release 4"), Invalid, "4 semaphores");
    let plan = current("custom", [2; 3], &["port put i0 > 1:s0", "", ""]);
    refused(&with(&plan, &format!("{OP}/channel_ids/0"), 1), Invalid, "leads to rank 2");
    let plan = pair(classic, "custom", [2; 3], "put i0 > P:s0");
    refused(&with(&plan, &format!("{OP}/o_buff/src"), "o"), Invalid, "not among the 0 channels");
    refused(&with(&plan, "/gpus/0/chunkGroups", 3), Invalid, "must divide the 2 chunks");
}

#[test]
fn ops_fit_their_buffers_and_channels() {
    for format in FORMATS {
        for (ops, words) in [
            ("copy i1+2 > o0+2", "a range of 2 from chunk 1 leaves the 2 chunks of input"),
            ("put i0 > P:s2", "leaves the 2 chunks of scratch"),
            ("put i0 i1 > P:s0", "its length must be 1, not 2"),
            ("pws i0 > P:s0", "`pws` cannot have channel type memory"),
            ("port get P:i0 > o0", "`get` cannot have channel type port"),
            ("ppkt i0 > P:o0", "packets must be in scratch"),
            ("copy i0 > i1", "stores to the input"),
            ("copy i0+2 > s0+2; copy s0+2 > o0+2; re o0 s0 > P:o0", "channel type memory"),
        ] {
            refused(&pair(format, "custom", [2; 3], ops), Invalid, words);
        }
        let plan = pair(format, "custom", [3; 3], "copy i0+3 > s0+3; copy s0+2 > s1+2");
        refused(&plan, Invalid, "op 1 (copy) has ranges that overlap");
        let plan = pair(format, "custom", [2; 3], "ppkt i0 > P:s0");
        refused(&with(&plan, "/protocol", "Simple"), Invalid, "packets need the protocol");
    }
}

#[test]
fn counts_come_out_even() {
    for format in FORMATS {
        for (ops, words) in [
            (
                "signal P",
                "(signal) uses a memory channel with rank 0, where a call adds 1 and takes 0",
            ),
            ("port signal P; port wait P; port wait P", "op 2 (wait) uses a port channel"),
            ("barrier 0 3 | barrier 0 3", "is for 3 blocks, but 2 reach it"),
            ("barrier 0 1 | barrier 0 1", "is for 1 blocks, but 2 reach it"),
            ("barrier 0 2 | barrier 0 1", "is 1, but 2 at an earlier use"),
            ("barrier 0 2; barrier 0 2 | barrier 0 2", "is reached 2 times"),
        ] {
            refused(&pair(format, "custom", [1; 3], ops), Invalid, words);
        }
    }
    refused(&pair(current, "custom", [1; 3], "sem_release 1"), Invalid, "semaphore 1");
    let plan = pair(current, "custom", [1; 3], "pipeline 1 { signal P }; wait P");
    refused(&plan, Invalid, "op 0.0 (signal) uses a memory channel");
}

#[test]
fn pipelines_are_flat_and_plain() {
    let plan = pair(current, "custom", [1; 3], "pipeline 1 { nop }");
    for unit in [0, 24] {
        let plan = with(&plan, &format!("{OP}/iter_context/unit_size"), unit);
        refused(&plan, Invalid, "must be a positive multiple of 16");
    }
    let nested = with(&plan, &format!("{OP}/ops/0"), plan.pointer(OP).unwrap().clone());
    refused(&nested, Invalid, "`pipeline` cannot be inside a pipeline");
    let packed = pair(current, "custom", [1; 3], "pipeline 1 { cpkt i0 > s0 }");
    refused(&packed, Invalid, "`cpkt` cannot be inside a pipeline");
}

#[test]
fn members_declare_a_switch_group_alike() {
    let plan = pair(current, "custom", [1; 3], "");
    refused(&with(&plan, "/gpus/1/channels/2/buffer_type", "o"), Invalid, "differ from rank 0's");
    let ranks = "/gpus/1/channels/2/rank_groups/0/ranks";
    refused(&with(&plan, ranks, json!([1])), Invalid, "differ from rank 0's");
    refused(&with(&plan, ranks, json!([0])), Invalid, "lacks rank 1");
    refused(&with(&plan, ranks, json!([1, 1])), Invalid, "twice");
}

#[test]
fn what_is_read_is_written_and_packets_have_one_value() {
    let custom = |ops| pair(current, "custom", [2; 3], ops);
    refused(&custom("copy s0 > o0"), WrongResult, "reads chunk 0 of rank 0's scratch before");
    refused(&custom("copy o1 > o0"), WrongResult, "reads chunk 1 of rank 0's output before");
    refused(&custom("copy i0 > s0; upkt s0 > o0"), Deadlock, "packets, which nothing writes");
    refused(&custom("cpkt i0 > s0; cpkt i1 > s0"), Race, "two different values");
    passes(&custom("cpkt i0 > s0; cpkt i0 > s0; upkt s0 > o0"));
}

#[test]
fn the_result_is_the_collective() {
    for (collective, chunks, ops, words) in [
        ("allreduce", [1; 3], "copy i0 > o0", "needs the sum of input chunk 0 over ranks [0, 1]"),
        ("allreduce", [1; 3], "rre i0 P:i0 P:i0 > o0", "takes one rank's input twice"),
        ("allreduce", [2; 3], "rre i0 P:i1 > o0", "different input chunks"),
        ("allreduce", [1; 3], "rre i0 P:i0 > o0 0/2", "no op writes all of chunk 0 of rank 0's"),
        ("allgather", [1, 2, 0], "copy i0 > oP; get P:i0 > oR", "needs chunk 0 of rank 0's input"),
        ("reducescatter", [2, 1, 0], "rre iP P:iP > o0", "leaves the sum of input chunk 1"),
        ("alltoall", [2; 3], "copy iR > oR; get P:iP > oP", "op 1 (get) leaves chunk 1"),
        ("sendrecv", [1; 3], "copy i0 > o0", "needs chunk 0 of rank 1's input"),
        ("broadcast", [1; 3], "copy i0 > o0", "in chunk 0 of rank 1's output"),
        ("sendrecv", [2; 3], "pipeline 1 { get P:i0+2 > o0+2 }", "no op writes all of chunk 1"),
    ] {
        refused(&pair(current, collective, chunks, ops), WrongResult, words);
        passes(&pair(current, "test", chunks, ops));
    }
    let plan = pair(current, "allreduce", [1; 3], "rre i0 P:i0 > o0");
    let plan = with(&plan, &format!("{OP}/reduce_op"), "min");
    refused(&plan, WrongResult, "where allreduce needs the min");
    passes(&with(&plan, "/gpus/1/threadblocks/0/ops/0/reduce_op", "min"));
}

#[test]
fn a_program_that_no_file_gave_is_validated() {
    let plan = pair(current, "custom", [1; 3], "put i0 > P:s0; port put i0 > P:o0");
    let program = load(plan.to_string().as_bytes()).unwrap();
    fn action(program: &mut Program, step: usize) -> &mut Action {
        &mut program.ranks[0].blocks[0][step].action
    }
    fn aim(program: &mut Program, step: usize, owner: Owner) {
        match action(program, step) {
            Action::Move(data) => data.destinations[0].owner = owner,
            Action::Send(transfer) => transfer.to.owner = owner,
            other => panic!("{other:?} moves nothing"),
        }
    }
    type Damage = fn(&mut Program);
    let damages: [(Damage, &str); 9] = [
        (|program| program.chunks[2] = 0, "in 0 chunks of scratch"),
        (|program| program.groups[0] = vec![0, 2], "switch group"),
        (|program| program.ranks[0].channels[0].peer_end = Some(1), "cannot lead to rank 1"),
        (|program| *action(program, 0) = Action::Barrier(0), "names barrier 0, of 0"),
        (|program| *action(program, 0) = Action::Wait(vec![2]), "names channel 2, of 2"),
        (|program| *action(program, 0) = Action::Flush(vec![0]), "needs a port channel"),
        (|program| aim(program, 0, Owner::Rank(2)), "names rank 2, of 2"),
        (|program| aim(program, 0, Owner::Group(1)), "names switch group 1, of 1"),
        (|program| aim(program, 1, Owner::Group(0)), "must copy from this rank to rank 1"),
    ];
    for (damage, words) in damages {
        let mut program = program.clone();
        damage(&mut program);
        fails(check(program), Invalid, words);
    }
}
