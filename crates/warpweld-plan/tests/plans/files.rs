//! Tests of reading files: spellings, sizes, mistakes and limits.

use serde_json::{Value, json};
use warpweld_plan::ErrorKind::{Invalid, Malformed, TooLarge, WrongResult};
use warpweld_plan::limits::{MAX_CHUNKS, MAX_FIELDS, MAX_FILE_BYTES, MAX_NESTING, MAX_VALUES};
use warpweld_plan::program::Program;
use warpweld_plan::{Builder, Collective, digest, load};

use crate::notation::{FORMATS, Format, classic, current, pair};
use crate::support::load_and_check;
use crate::{fails, passes, refused, with};

fn exchange(format: Format) -> Value {
    pair(
        format,
        "sendrecv",
        [1, 1, 1],
        "port pwsf i0 > P:s0; port wait P; copy s0 > o0; signal P; wait P",
    )
}

fn program(plan: &Value) -> Program {
    load(plan.to_string().as_bytes()).unwrap()
}

#[test]
fn any_way_of_saving_a_file_loads_alike() {
    for plan in FORMATS.map(exchange) {
        let (compact, pretty) = (plan.to_string(), format!("{plan:#}\n"));
        let annotated =
            with(&plan, "/gpus/0/threadblocks/0/ops/0/note", json!({"by": [-1.5, null]}));
        let files = [
            format!("\u{feff}{}", pretty.replace('\n', "\r\n")),
            pretty.replace("  ", "\t"),
            compact.replace("collective", "colletive").replace("\"chunkGroups\":1,", ""),
            with(&annotated, "/version", "2").to_string(),
            compact.replace("\"memory\"", "\"sm\"").replace("\"port\"", "\"proxy\""),
            compact.replace("buffer_type", "buff").replace("\"id\":1", "\"\\u0069d\":1.0"),
        ];
        for file in files {
            assert_eq!(load(file.as_bytes()), Ok(program(&plan)), "{file}");
        }
    }
}

#[test]
fn a_repeated_key_and_an_unused_field_of_any_type_are_accepted() {
    let plan = exchange(current);
    let repeated = plan.to_string().replace("\"inplace\":", "\"inplace\":true,\"inplace\":");
    assert_eq!(load(repeated.as_bytes()), Ok(program(&plan)));
    let unused = with(&plan, "/gpus/0/threadblocks/0/ops/2/channel_ids", "none");
    assert_eq!(program(&unused), program(&plan));
}

#[test]
fn the_first_classic_plans_give_a_copy_one_local_range() {
    let op = "/gpus/0/threadblocks/0/ops/0";
    for (ops, end, buffer) in [("ppkt i1 > P:s0", "src", "i"), ("get P:i0 > o1", "dst", "o")] {
        let plan = pair(classic, "custom", [2; 3], ops);
        let older = with(&plan, &format!("{op}/{end}s"), Value::Null);
        let older = with(&older, &format!("{op}/{end}buff"), buffer);
        assert_eq!(program(&with(&older, &format!("{op}/{end}off"), 1)), program(&plan));
    }
}

#[test]
fn another_spelling_is_the_same_collective() {
    for (collective, chunks, spellings) in [
        (
            Collective::AllReduce,
            [2; 3],
            &["all_reduce", "AllReduce", " all-reduce", "MPI_Allreduce"][..],
        ),
        (Collective::AllGather, [2, 4, 0], &["All Gather", "all_gather_into_tensor"]),
        (Collective::ReduceScatter, [2, 1, 0], &["reduce_scatter", "ncclReduceScatter"]),
        (Collective::AllToAll, [2; 3], &["all_to_all", "AllToAll", "all2all"]),
        (Collective::SendReceive, [2; 3], &["send_recv", "SendReceive"]),
        (Collective::Broadcast, [2; 3], &["BROADCAST", "bcast"]),
    ] {
        for (format, spelling) in spellings.iter().flat_map(|name| FORMATS.map(|it| (it, name))) {
            let idle = pair(format, spelling, chunks, "nop");
            assert_eq!(program(&idle).collective, collective);
            refused(&idle, WrongResult, "no op writes");
        }
    }
    assert_eq!(program(&pair(current, "reduce", [1; 3], "nop")).collective, Collective::Custom);
}

#[test]
fn a_digest_is_that_of_defined_bytes() {
    let program = Program::try_from(Builder::new("p", Collective::Broadcast, 1, 300)).unwrap();
    let fields: [&[u8]; 7] = [
        // The name, the collective and `in_place`.
        &[1, b'p', 5, 0],
        // The sizes, from 0 to 2^64 - 1.
        &[0, 255, 255, 255, 255, 255, 255, 255, 255, 255, 1],
        // 1024 threads.
        &[0x80, 8],
        // 300 chunks of input and of output, and no scratch or packets.
        &[0xAC, 2, 0xAC, 2, 0, 0],
        &[program.doubles_scratch.into()],
        // No switch group.
        &[0],
        // One rank, with four empty lists.
        &[1, 0, 0, 0, 0],
    ];
    assert_eq!(digest(&program), siphasher::sip::SipHasher24::new().hash(&fields.concat()));
    assert_ne!(digest(&program), digest(&Program { in_place: true, ..program.clone() }));
}

#[test]
fn sizes_are_exact_and_classic_leaves_out_the_last() {
    let most = (1u64 << 63) + 1;
    for (format, last) in [(classic as Format, most - 1), (current, most)] {
        assert_eq!(program(&exchange(format)).sizes, 0..=u64::MAX);
        let plan = with(&exchange(format), "/min_message_size", (1u64 << 53) + 1);
        assert_eq!(program(&with(&plan, "/max_message_size", most)).sizes, (1 << 53) + 1..=last);
        refused(
            &with(&plan, "/max_message_size", 8),
            Invalid,
            "$.max_message_size: leaves no size",
        );
        refused(&with(&plan, "/max_message_size", 2e19), Malformed, "$.max_message_size: expected");
    }
}

#[test]
fn a_count_of_zero_comes_from_the_collective() {
    for format in FORMATS {
        for (collective, given, filled) in [
            ("allreduce", [4, 0, 0], [4, 4, 0, 0]),
            ("allgather", [0, 4, 0], [2, 4, 0, 0]),
            ("reducescatter", [4, 0, 9], [4, 2, 0, 0]),
        ] {
            let plan = with(&pair(format, collective, given, "copy i1 > o1"), "/inplace", true);
            assert_eq!(program(&plan).chunks, filled);
        }
        for (collective, given) in [("custom", [0; 3]), ("alltoall", [3; 3]), ("allgather", [2; 3])]
        {
            refused(&pair(format, collective, given, ""), Invalid, "chunks do not fit");
        }
    }
}

#[test]
fn only_the_current_format_doubles_plain_scratch() {
    let doubles = |format| program(&with(&exchange(format), "/use_double_scratch_buffer", true));
    assert_eq!(FORMATS.map(|format| doubles(format).doubles_scratch), [false, true]);
}

#[test]
fn channels_pair_in_file_order_and_a_surplus_one_has_no_far_end() {
    let plan = with(&exchange(current), "/gpus/0/channels/0/connected_to", json!([1, 1]));
    let ends = program(&plan).ranks[0].channels.iter().map(|end| end.peer_end).collect::<Vec<_>>();
    assert_eq!(ends, [Some(0), None, Some(1)]);
    passes(&plan);
    let plan = with(&plan, "/gpus/0/threadblocks/0/channels/0/channel_ids", json!([1]));
    refused(&plan, Invalid, "where a call adds 0 and takes 1");
}

#[test]
fn a_mistake_has_its_path() {
    let plan = exchange(current);
    let op = "/gpus/1/threadblocks/0/ops/2";
    refused(
        &with(&plan, &format!("{op}/src_buff/0/index"), "0"),
        Malformed,
        "$.gpus[1].threadblocks[0].ops[2].src_buff[0].index: expected a whole number below 2^64, found \"0\"",
    );
    refused(&with(&plan, &format!("{op}/name"), "tpkt"), Malformed, "ops[2].name: expected an op");
    refused(&with(&plan, "/inplace", Value::Null), Malformed, "$.inplace: expected true or false");
    let file = plan.to_string();
    let cut = &file.as_bytes()[..file.find("pwsf").unwrap()];
    fails(load_and_check(cut), Malformed, "$.gpus[0].threadblocks[0].ops[0].name: EOF");
    fails(load_and_check(b"\xff\xfe{\0"), Malformed, "UTF-16");
    fails(load_and_check(b"[]"), Malformed, "$.gpus: expected a list");
}

#[test]
fn files_past_a_limit_are_refused() {
    let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
    fails(load_and_check(nested(MAX_NESTING).as_bytes()), Malformed, "$.gpus");
    fails(load_and_check(nested(100_000).as_bytes()), TooLarge, "nesting");
    fails(load_and_check(&vec![0; MAX_FILE_BYTES + 1]), TooLarge, "bytes");
    fails(load_and_check(format!("[{}0]", "0,".repeat(MAX_VALUES)).as_bytes()), TooLarge, "values");
    let fields = format!("{{{}\"a\":0}}", "\"a\":0,".repeat(MAX_FIELDS));
    fails(load_and_check(fields.as_bytes()), TooLarge, "fields");
    let plan = exchange(current);
    refused(&with(&plan, "/gpus", vec![0; 65]), TooLarge, "$.gpus: 65 is over the limit of 64");
    for field in ["scratch_chunks", "semaphores/0/init_value"] {
        refused(&with(&plan, &format!("/gpus/0/{field}"), u64::MAX), TooLarge, "over the limit");
    }
}

#[test]
fn small_files_that_would_be_long_to_check_are_refused() {
    let shares: Vec<_> =
        (990..1000).map(|n| format!("copy i0+{MAX_CHUNKS} > o0+{MAX_CHUNKS} 1/{n}")).collect();
    refused(&pair(current, "custom", [MAX_CHUNKS; 3], &shares.join("|")), TooLarge, "memory");
}

#[test]
fn blocks_have_no_small_limit_on_ops_or_channels() {
    // Eighteen ranks make 17 channels in a block and 17 peers in an op.
    let ranks: Vec<_> = (0..18)
        .map(|rank| {
            let peers = |f: &dyn Fn(u32) -> String| {
                (0..18).filter(|&p| p != rank).map(f).collect::<String>()
            };
            let meet =
                format!("signal {0}; wait {0}; barrier 16 1", peers(&|peer| format!("{peer} ")));
            let put =
                format!("put {} > {}", "i0 ".repeat(17), peers(&|peer| format!("{peer}:o{rank} ")));
            format!("{meet}; {put}; copy i0 > o{rank}; {} {meet}", "nop;".repeat(70))
        })
        .collect();
    let ranks: Vec<_> = ranks.iter().map(String::as_str).collect();
    for format in FORMATS {
        assert!(passes(&format("allgather", [1, 18, 0], &ranks)).is_empty());
    }
}
