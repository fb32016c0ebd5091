//! The `sardonyx` command.

fn main() -> std::process::ExitCode {
    sardonyx::command::main(std::env::args_os().collect()).into()
}
