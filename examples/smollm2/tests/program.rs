//! Runs the built program. The first run downloads the model.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs, thread};

const PROGRAM: &str = env!("CARGO_BIN_EXE_warpweld-smollm2");
const IN_CACHE: &str = "models--HuggingFaceTB--SmolLM2-135M-Instruct";
const FILES: [&str; 3] = ["config.json", "tokenizer.json", "model.safetensors"];

/// The output of the unsplit model.
struct Reference {
    arguments: &'static [&'static str],
    prompt: &'static [u32],
    reply: &'static [u32],
    text: &'static str,
}

// Both references are from Hugging Face `transformers` 5.27.1 on PyTorch 2.13.0, in f32 on a CPU,
// with the model at commit 12fd25f7: `generate(max_new_tokens=16, do_sample=False)`.

/// The prompt is short, because the simulator's time grows with the tokens. At every step the best
/// logit leads by 0.11 or more, far beyond what the order of an f32 sum can change.
const PLAIN: Reference = Reference {
    arguments: &["--raw", "Photosynthesis is"],
    prompt: &[33580, 14870, 314],
    reply: &[253, 980, 837, 2109, 722, 8118, 28, 913, 28, 284, 3118, 7600, 288, 2690, 8102, 28],
    text: " a process where plants use sunlight, water, and carbon dioxide to produce glucose,",
};

/// The prompt is from `apply_chat_template`. It is prefilled in chunks, and has each kind of word. The
/// reply ends early, and its best logit always leads by 0.32 or more.
const CHAT: Reference = Reference {
    arguments: &["What's 12 + 30,  café 🙂?"],
    prompt: &[
        1, 9690, 198, 2683, 359, 253, 5356, 5646, 11173, 3365, 3511, 308, 34519, 28, 7018, 411,
        407, 19712, 8182, 2, 198, 1, 4093, 198, 1780, 506, 216, 33, 34, 1232, 216, 35, 32, 28, 216,
        37366, 47526, 47, 2, 198, 1, 520, 9531, 198,
    ],
    reply: &[33, 34, 1232, 216, 35, 32, 446, 216, 35, 34, 30, 2],
    text: "12 + 30 = 32.",
};

/// The model's folder in the cache. A run on one rank fills it, by downloading the model.
static SNAPSHOT: LazyLock<PathBuf> = LazyLock::new(|| {
    generates(program().args(["--ranks", "1"]), &PLAIN, 1);
    let cache = hf_hub::HFClient::new().unwrap().cache_dir().join(IN_CACHE);
    cache.join("snapshots").join(fs::read_to_string(cache.join("refs/main")).unwrap().trim())
});

#[test]
fn one_rank_by_name() {
    LazyLock::force(&SNAPSHOT);
}

#[test]
fn one_rank_with_the_chat_template() {
    generates(from(&SNAPSHOT).args(["--ranks", "1"]), &CHAT, 1);
}

#[test]
fn three_threads_from_a_folder() {
    generates(&mut from(&SNAPSHOT), &PLAIN, 3);
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs `--features mpi`")]
fn three_processes_by_name() {
    generates(&mut mpirun(3), &PLAIN, 3);
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs `--features mpi`")]
fn refuses_two_processes() {
    refuses(&mut mpirun(2), "2 ranks cannot split 9 heads");
}

#[test]
fn refuses_bad_arguments() {
    for (arguments, message) in [
        (&[" "][..], "the prompt is empty"),
        (&["two", "words"], "put its words in quotes"),
        (&["--rank", "3"], "see --help"),
        (&["--ranks", "0"], "--ranks is `0`"),
        (&["--ranks", "2"], "2 ranks cannot split 9 heads and 3 KV heads; use 1 or 3 ranks"),
        (&["--ranks", "9"], "use 1 or 3 ranks"),
        (&["--device", "gpu"], "must be auto, cuda or sim"),
        (&["--max-tokens", "8192"], "exceed the model's 8192 positions"),
    ] {
        refuses(from(&SNAPSHOT).args(arguments), message);
    }
    refuses(
        from(&SNAPSHOT).args(["--device", "cuda"]).env("CUDA_VISIBLE_DEVICES", ""),
        "no CUDA GPU",
    );
}

#[test]
fn refuses_missing_and_truncated_files() {
    let folder = scratch("damaged");
    refuses(&mut from(&folder.join("absent")), "there is no folder");
    for name in FILES {
        let (path, whole) = (folder.join(name), SNAPSHOT.join(name));
        refuses(&mut from(&folder), &format!("there is no file {}", path.display()));
        let bytes = fs::read(&whole).unwrap();
        fs::write(&path, &bytes[..(bytes.len() / 2).min(1 << 20)]).unwrap();
        refuses(&mut from(&folder), &format!("cannot read {}", path.display()));
        fs::remove_file(&path).unwrap();
        symlink(whole, path).unwrap();
    }
}

#[test]
fn refuses_the_config_of_another_model() {
    let folder = scratch("other-config");
    for name in &FILES[1..] {
        symlink(SNAPSHOT.join(name), folder.join(name)).unwrap();
    }
    let config = fs::read_to_string(SNAPSHOT.join(FILES[0])).unwrap();
    for (old, new, message) in [
        ("\"silu\"", "\"gelu\"", "`hidden_act` is \"gelu\""),
        ("49152", "50000", "is [49152, 576], but config.json makes it [50000, 576]"),
    ] {
        fs::write(folder.join(FILES[0]), config.replace(old, new)).unwrap();
        refuses(&mut from(&folder), message);
    }
}

#[test]
fn keeps_nothing_of_a_broken_download() {
    let (server, commit) = (TcpListener::bind("127.0.0.1:0").unwrap(), "a".repeat(40));
    let endpoint = format!("http://{}", server.local_addr().unwrap());
    let cut_short = format!(
        "HTTP/1.1 200 OK\r\nX-Repo-Commit: {commit}\r\nETag: \"e\"\r\nConnection: close\r\nContent-Length: 9\r\n\r\n{{"
    );
    thread::spawn(move || {
        for mut client in server.incoming().flatten() {
            BufReader::new(&client).lines().map_while(Result::ok).find(String::is_empty);
            client.write_all(cut_short.as_bytes()).unwrap();
        }
    });
    let cache = scratch("cache");
    let mut command = program();
    command.env("HF_ENDPOINT", endpoint).env("HF_HUB_CACHE", &cache).env("no_proxy", "127.0.0.1");
    refuses(&mut command, "cannot download config.json");
    // The download began, but neither its blob nor its name has entered the cache.
    let has = |path: &str| cache.join(IN_CACHE).join(path).exists();
    assert!(has("blobs/e.incomplete") && !has("blobs/e") && !has("snapshots"));
}

fn program() -> Command {
    let mut command = Command::new(PROGRAM);
    // The tests already run in parallel.
    command.env("RAYON_NUM_THREADS", "1");
    command
}

fn from(folder: &Path) -> Command {
    let mut command = program();
    command.arg("--folder").arg(folder);
    command
}

fn mpirun(processes: usize) -> Command {
    let mut command = Command::new("mpirun");
    command.args(["-n", &processes.to_string(), PROGRAM]).envs([
        ("RAYON_NUM_THREADS", "1"),
        // Unlike flags, Open MPI's variables do no harm to another MPI.
        ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
        ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
        ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
        ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
        ("OMPI_MCA_hwloc_base_binding_policy", "none"),
        ("OMPI_MCA_mpi_yield_when_idle", "1"),
    ]);
    command
}

fn scratch(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder).unwrap();
    folder
}

/// Compares all of the standard output with the reference, so only one rank may print.
fn generates(command: &mut Command, reference: &Reference, ranks: usize) {
    let Reference { arguments, prompt, reply, text } = reference;
    let end = command.arg("--show-tokens").args(*arguments).output().expect("cannot start it");
    let stderr = String::from_utf8_lossy(&end.stderr);
    assert!(end.status.success() && stderr.contains(&format!("Ranks: {ranks},")), "{stderr}");
    let expected = format!("prompt: {prompt:?}\nreply: {reply:?}\n{text}\n");
    assert_eq!(String::from_utf8_lossy(&end.stdout), expected);
}

fn refuses(command: &mut Command, message: &str) {
    let end = command.output().expect("cannot start it");
    let stderr = String::from_utf8_lossy(&end.stderr);
    assert_eq!(end.status.code(), Some(1), "{stderr}");
    assert!(stderr.contains(message), "`{message}` is not in: {stderr}");
}
