//! A delta filter for the numbers of virtual registers and labels.
//!
//! LLVM numbers them through a whole kernel, so the same instructions read differently wherever they recur.
//! Each number's distance from the previous one of its class does recur, which saves a third of an archive.

use std::fmt::Write;

/// What the numbered names start with, once `warpweld-builder` has shortened them.
const CLASSES: [&str; 5] = ["r", "d", "s", "p", "$L_"];

/// Replaces each number by its distance from the previous one. The distance is zigzag-encoded, so that it
/// reads as a number again, and any text comes back from `delta_decode`.
pub fn delta_encode(text: &str) -> String {
    map_numbers(text, |previous, number| {
        let distance = number.wrapping_sub(std::mem::replace(previous, number)) as i32;
        (distance << 1 ^ distance >> 31) as u32
    })
}

pub(crate) fn delta_decode(text: &str) -> String {
    map_numbers(text, |previous, zigzag| {
        *previous = previous.wrapping_add(zigzag >> 1 ^ (zigzag & 1).wrapping_neg());
        *previous
    })
}

/// Calls `map` with each class's own state.
fn map_numbers(text: &str, map: impl Fn(&mut u32, u32) -> u32) -> String {
    let ends_word =
        |letter: char| !(letter.is_ascii_alphanumeric() || matches!(letter, '_' | '$' | '.'));
    let (mut states, mut mapped) = ([0; CLASSES.len()], String::with_capacity(2 * text.len()));
    for piece in text.split_inclusive(ends_word) {
        let word = piece.trim_end_matches(ends_word);
        let name = word.trim_end_matches(|letter: char| letter.is_ascii_digit());
        let digits = &word[name.len()..];
        let class = CLASSES.iter().position(|class| *class == name);
        // Leading zeros would be lost.
        match class.zip(digits.parse().ok()).filter(|_| digits == "0" || !digits.starts_with('0')) {
            Some((class, number)) => {
                let (number, end) = (map(&mut states[class], number), &piece[word.len()..]);
                write!(mapped, "{name}{number}{end}").expect("a string takes any text");
            }
            None => mapped.push_str(piece),
        }
    }
    mapped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn renumbered_code_reads_the_same() {
        let code = |n: u32| format!("r{n}; add.s32 r{},r{},r{n};\n", n + 2, n - 1);
        for first in [7, 1234] {
            assert_eq!(delta_encode(&code(first)), format!("r{}; add.s32 r4,r5,r2;\n", 2 * first));
        }
    }

    #[test]
    fn any_text_comes_back() {
        let text =
            "@p1 bra $L_9; ld.s32 r0,[d8+-4]; r4294967295 r0 r4294967296 r007 r-1 r<9> é5 r2";
        assert_eq!(delta_decode(&delta_encode(text)), text);
    }
}
