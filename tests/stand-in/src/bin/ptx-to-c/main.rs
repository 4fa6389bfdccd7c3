//! Translates PTX on standard input into C on standard output, one statement for each instruction.
//! driver/kernel.h has what the C calls. Anything unknown is a failure that names its line.

mod instruction;
mod module;
mod operand;
#[cfg(test)]
mod tests;

use std::process::ExitCode;

fn main() -> ExitCode {
    let ptx = std::io::read_to_string(std::io::stdin()).map_err(|error| error.to_string());
    match ptx.and_then(|ptx| module::translate(&ptx)) {
        Ok(c) => {
            print!("{c}");
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}
