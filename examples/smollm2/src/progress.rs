//! Progress bars. They show only on a terminal, and go when they are dropped.

use indicatif::{ProgressBar, ProgressStyle};

pub fn steps(label: &'static str, total: usize, shown: bool) -> ProgressBar {
    if !shown {
        return ProgressBar::hidden();
    }
    let style = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len}");
    let bar = ProgressBar::new(total as u64).with_style(style.expect("it is well formed"));
    bar.set_message(label);
    bar
}
