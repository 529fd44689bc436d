//! Tests with random plans. A plan that passes the checker must finish with the same result on
//! every schedule.

use fastrand::Rng;
use warpweld_plan::ErrorKind::TooLarge;

use crate::notation::current;
use crate::support::interpreter::find_fault;
use crate::{verdict, with};

const CHUNKS: usize = 3;
const BLOCKS: usize = 2;

/// Writes ops in an order that could run, so that many of the plans are sound.
struct Writer {
    rng: Rng,
    blocks: Vec<[String; BLOCKS]>,
    /// The chunks of each rank that some op has written. Plain chunks are listed by name, and
    /// packets by index.
    plain: Vec<Vec<String>>,
    packets: Vec<Vec<usize>>,
    /// Whether ops move only the first half of their chunks, which is empty at the least size.
    takes_first_shares: bool,
}

impl Writer {
    fn push(&mut self, rank: usize, op: String) {
        self.blocks[rank][self.rng.usize(..BLOCKS)] += &format!("{op};");
    }

    fn source(&mut self, rank: usize) -> String {
        self.rng.choice(self.plain[rank].iter().rev().take(3)).unwrap().clone()
    }

    fn destination(&mut self, rank: usize) -> String {
        let name = format!("{}{}", self.rng.choice(["s", "o"]).unwrap(), self.rng.usize(..CHUNKS));
        self.plain[rank].push(name.clone());
        name
    }

    fn new_packets(&mut self, rank: usize) -> usize {
        let chunk = self.packets[rank].len() % CHUNKS;
        self.packets[rank].push(chunk);
        chunk
    }

    fn add_op(&mut self) {
        let ranks = self.blocks.len();
        let rank = self.rng.usize(..ranks);
        let peer = (rank + self.rng.usize(1..ranks)) % ranks;
        let port = self.rng.choice(["", "", "port "]).unwrap();
        let (from, packets) = (self.source(rank), self.packets[rank].last().copied());
        let op = match (self.rng.u32(..14), packets) {
            (0, _) => format!("copy {from} > {}", self.destination(rank)),
            (1, _) => format!("{port}put {from} > {peer}:{}", self.destination(peer)),
            (2, _) => {
                format!("rre {from} {peer}:{} > {}", self.source(peer), self.destination(rank))
            }
            (3, _) => format!("ppkt {from} > {peer}:s{}", self.new_packets(peer)),
            (4, Some(at)) => format!("{port}rppkt s{at} > {peer}:s{}", self.new_packets(peer)),
            (5 | 6, Some(at)) => format!("upkt s{at} > {}", self.destination(rank)),
            (7, Some(at)) => {
                let (plain, packed) = (self.destination(rank), self.new_packets(peer));
                format!("respkt {from} s{at} > {plain} {peer}:s{packed}")
            }
            (8, _) => return self.push(rank, format!("port flush {peer}")),
            (9, _) => return self.blocks[rank].iter_mut().for_each(|ops| *ops += "barrier 0 2;"),
            (10, _) => {
                self.push(rank, "sem_release 0".into());
                return self.push(rank, "sem_acquire 0".into());
            }
            _ => {
                self.push(rank, format!("{port}signal {peer}"));
                return self.push(peer, format!("{port}wait {rank}"));
            }
        };
        let shares =
            if self.takes_first_shares { 2 } else { self.rng.choice([1, 1, 1, 2, 3]).unwrap() };
        for share in 0..shares {
            if share == 0 || !self.takes_first_shares {
                self.push(rank, format!("{op} {share}/{shares}"));
            }
        }
    }
}

#[test]
fn random_plans_are_refused_or_have_one_result() {
    let (seeds, mut sound) = (3000, 0);
    for seed in 0..seeds {
        let mut rng = Rng::with_seed(seed);
        let (ranks, ops, in_place) = (rng.usize(2..4), rng.usize(6..24), rng.bool());
        let mut writer = Writer {
            rng,
            blocks: vec![Default::default(); ranks],
            plain: vec![vec!["i0".into(), "i1".into()]; ranks],
            packets: vec![Vec::new(); ranks],
            takes_first_shares: seed % 5 == 0,
        };
        (0..ops).for_each(|_| writer.add_op());
        let texts: Vec<_> = writer.blocks.iter().map(|blocks| blocks.join("|")).collect();
        let texts: Vec<_> = texts.iter().map(String::as_str).collect();
        let plan = with(&current("custom", [CHUNKS as u32; 3], &texts), "/inplace", in_place);
        match verdict(&with(&plan, "/use_double_scratch_buffer", seed % 2 == 0)) {
            Ok(checked) => {
                sound += 1;
                assert_eq!(find_fault(checked.program(), 20), None, "seed {seed}: {texts:?}");
            }
            // `TooLarge` would mean that the checker's repairs never converged.
            Err(error) => assert_ne!(error.kind(), TooLarge, "seed {seed}: {texts:?}"),
        }
    }
    assert!(sound > seeds / 10, "only {sound} plans passed");
}
