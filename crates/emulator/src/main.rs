//! Prints the folder to put in `LD_LIBRARY_PATH` so that a program runs on the emulator.

fn main() {
    println!("{}", sardonyx_emulator::FOLDER);
}
