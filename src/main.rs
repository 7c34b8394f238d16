fn main() -> std::process::ExitCode {
    keepfs::cli::main()
}
