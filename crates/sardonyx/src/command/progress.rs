//! Shows on a terminal what is going on, and for how long.

use std::io::IsTerminal;
use std::sync::mpsc::{self, RecvTimeoutError::Timeout};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

const TICK: Duration = Duration::from_millis(100);

/// Does `work`. If standard error is a terminal, `activity` shows there from `delay` on, and is wiped at the end.
pub fn with_progress<T>(activity: &'static str, delay: Duration, work: impl FnOnce() -> T) -> T {
    if !std::io::stderr().is_terminal() {
        return work();
    }
    let style = ProgressStyle::with_template("{spinner} {msg} ({elapsed})").expect("the template is valid");
    let (working, over) = mpsc::channel::<()>();
    let show = move || {
        if delay.is_zero() || over.recv_timeout(delay) == Err(Timeout) {
            let spinner = ProgressBar::new_spinner().with_style(style).with_message(activity).with_elapsed(delay);
            spinner.tick();
            while over.recv_timeout(TICK) == Err(Timeout) {
                spinner.tick();
            }
            spinner.finish_and_clear();
        }
    };
    std::thread::scope(|scope| {
        let _working = working;
        // The work matters more than its display.
        let _ = std::thread::Builder::new().spawn_scoped(scope, show);
        work()
    })
}
