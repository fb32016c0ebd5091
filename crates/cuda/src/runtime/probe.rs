//! TEMPORARY: marks in time, for profiling a first run.
use std::sync::atomic::{AtomicBool, Ordering};
static ON: AtomicBool = AtomicBool::new(false);
static MARKS: parking_lot::Mutex<Vec<(&'static str, std::time::Instant)>> = parking_lot::Mutex::new(Vec::new());
#[inline]
pub fn mark(name: &'static str) {
    if ON.load(Ordering::Relaxed) {
        MARKS.lock().push((name, std::time::Instant::now()));
    }
}
pub fn knob(name: &str) -> Option<Vec<usize>> {
    Some(std::env::var(name).ok()?.split(',').filter_map(|it| it.parse().ok()).collect())
}
/// # Safety
/// `to` holds a megabyte.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sardonyx_probe(on: bool, to: *mut u8) -> usize {
    ON.store(on, Ordering::Relaxed);
    let mut marks = MARKS.lock();
    let text: String =
        marks.windows(2).take(9999).map(|m| format!("{} {}\n", m[1].0, (m[1].1 - m[0].1).as_nanos())).collect();
    marks.clear();
    // SAFETY: the caller's promise.
    unsafe { to.copy_from_nonoverlapping(text.as_ptr(), text.len()) };
    text.len()
}
