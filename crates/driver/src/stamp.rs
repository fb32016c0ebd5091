//! TEMPORARY: prints a timeline.
use std::fmt::Write;
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use tracing::span::{Attributes, Id, Record};

struct Printer;
impl tracing::Subscriber for Printer {
    fn enabled(&self, _: &tracing::Metadata) -> bool {
        true
    }
    fn new_span(&self, _: &Attributes) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn event(&self, event: &tracing::Event) {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64();
        let mut line = format!("@{now:.4} {:?}", std::thread::current().id());
        event.record(&mut |field: &tracing::field::Field, value: &dyn std::fmt::Debug| {
            let _ = write!(line, " {field}={value:?}");
        });
        line.push('\n');
        eprint!("{line}");
    }
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

pub fn on() -> bool {
    static ON: std::sync::OnceLock<bool> = std::sync::OnceLock::new();
    *ON.get_or_init(|| {
        std::env::var_os("KNOB_STAMPS").is_some() && tracing::subscriber::set_global_default(Printer).is_ok()
    })
}

pub struct Timer(&'static str, Instant);
pub fn time(name: &'static str) -> Option<Timer> {
    on().then(|| Timer(name, Instant::now()))
}
impl Drop for Timer {
    fn drop(&mut self) {
        let ms = self.1.elapsed().as_secs_f32() * 1e3;
        if ms > 0.3 {
            tracing::debug!("{} took {ms:.1}", self.0);
        }
    }
}
