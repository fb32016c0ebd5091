//! A temporary record of where the host's time goes.
#![allow(missing_docs, clippy::undocumented_unsafe_blocks, clippy::missing_safety_doc)]

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

static ON: AtomicBool = AtomicBool::new(false);
static LOG: parking_lot::Mutex<Vec<(&'static str, Instant, Instant)>> = parking_lot::Mutex::new(Vec::new());

pub struct Span(&'static str, Option<Instant>);

pub fn span(name: &'static str) -> Span {
    Span(name, ON.load(Ordering::Relaxed).then(Instant::now))
}

impl Drop for Span {
    fn drop(&mut self) {
        if let Some(start) = self.1 {
            LOG.lock().push((self.0, start, Instant::now()));
        }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn sardonyx_probe(on: bool, to: *mut u8, room: usize) -> usize {
    ON.store(on, Ordering::Relaxed);
    let mut log = LOG.lock();
    let Some(zero) = log.iter().map(|span| span.1).min() else { return 0 };
    let line =
        |(name, a, b): (&str, Instant, Instant)| format!("{name} {} {}\n", (a - zero).as_nanos(), (b - a).as_nanos());
    let text: String = log.drain(..).map(line).collect();
    unsafe { to.copy_from(text.as_ptr(), text.len().min(room)) };
    text.len().min(room)
}
