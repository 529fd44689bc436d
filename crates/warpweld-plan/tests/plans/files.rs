//! How files are read: spellings, sizes, mistakes and limits.

use serde_json::{Value, json};
use warpweld_plan::ErrorKind::{Invalid, Malformed, TooLarge};
use warpweld_plan::limits::{MAX_CHUNKS, MAX_FIELDS, MAX_FILE_BYTES, MAX_NESTING, MAX_VALUES};
use warpweld_plan::load;
use warpweld_plan::program::Program;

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
    let ends = program(&plan).ranks[0].channels.iter().map(|end| end.far_end).collect::<Vec<_>>();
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
    let rounds = format!(
        "pipeline 1 {{ nop }}; pipeline {MAX_CHUNKS} {{ nop, nop, nop, nop, nop, nop, nop, nop, nop, nop, nop, nop, nop }}"
    );
    let plan = pair(current, "custom", [1; 3], &rounds);
    let plan = with(&plan, "/gpus/0/threadblocks/0/ops/0/iter_context/unit_size", 1 << 16);
    refused(&plan, TooLarge, "checking is over its limit");
    let plan = with(&plan, "/gpus/0/threadblocks/0/ops/0/iter_context/unit_size", 1u64 << 63);
    refused(&plan, TooLarge, "ratio between pipeline units");
}

#[test]
fn there_are_no_small_tables() {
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
