//! The `aggswitch` command.

fn main() -> std::process::ExitCode {
    aggswitch::cli::main(std::env::args_os()).into()
}
