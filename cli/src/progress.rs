//! A line on the terminal that shows what long work is doing.

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use std::io::IsTerminal;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

/// Work that ends sooner shows nothing.
const QUIET: Duration = Duration::from_millis(300);
const TICK: Duration = Duration::from_millis(100);

/// Runs `work`, which sets the bar's message as it goes. The line is gone when this returns.
pub fn during<T>(subject: &str, work: impl FnOnce(&ProgressBar) -> T) -> T {
    let style = ProgressStyle::with_template("{spinner} {prefix}: {msg} ({elapsed})")
        .expect("the template is well formed");
    let bar = ProgressBar::hidden().with_style(style).with_prefix(subject.to_owned());
    if !std::io::stderr().is_terminal() {
        return work(&bar);
    }
    let (running, ended) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        let bar = &bar;
        scope.spawn(move || {
            if ended.recv_timeout(QUIET) == Err(RecvTimeoutError::Timeout) {
                bar.set_draw_target(ProgressDrawTarget::stderr());
                while ended.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                    bar.tick();
                }
                bar.finish_and_clear();
            }
        });
        let _running = running;
        work(bar)
    })
}

/// Turns the line into a bar of `total` steps.
pub fn count_to(bar: &ProgressBar, total: u64) {
    let style = ProgressStyle::with_template("{prefix} {bar:30} {pos}/{len} {msg} ({elapsed})");
    bar.set_style(style.expect("the template is well formed"));
    bar.set_length(total);
}
