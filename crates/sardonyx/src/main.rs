//! The `sardonyx` command.

#[allow(unsafe_code, reason = "sets a variable for the CUDA driver")]
fn main() -> std::process::ExitCode {
    let (name, value) = sardonyx::command::DRIVER_SETTING;
    if std::env::var_os(name).is_none() {
        // SAFETY: there is no other thread yet.
        unsafe { std::env::set_var(name, value) };
    }
    sardonyx::command::main(std::env::args_os().collect()).into()
}
