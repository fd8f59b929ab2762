//! `msccl completions`.

use crate::failure::Outcome;
use crate::{Cli, output};
use clap::CommandFactory;
use clap_complete::Shell;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  msccl completions bash > ~/.local/share/bash-completion/completions/msccl
  msccl completions zsh > ~/.zfunc/_msccl
  msccl completions fish > ~/.config/fish/completions/msccl.fish")]
pub struct Args {
    shell: Shell,
}

pub fn run(args: &Args) -> Outcome {
    // The generator panics if its writer fails, so it gets one that cannot.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "msccl", &mut script);
    output::to_stdout(|out| out.write_all(&script))
}

#[cfg(test)]
mod tests {
    use super::*;
    use clap::Parser;

    /// The words from `msccl` up to any redirection or comment, of each line that has them.
    fn examples(help: &str) -> Vec<Vec<&str>> {
        let (_, lines) = help.split_once("Example").unwrap_or_default();
        let command = |line| {
            let words = str::split_whitespace(line).skip_while(|&word| word != "msccl");
            words.take_while(|word| ![">", "|", "#"].contains(word)).collect::<Vec<_>>()
        };
        let indented = lines.lines().filter(|line| line.starts_with("  "));
        indented.map(command).filter(|words| !words.is_empty()).collect()
    }

    #[test]
    fn every_command_has_examples_that_parse() {
        Cli::command().debug_assert();
        for command in Cli::command().get_subcommands() {
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            let (name, examples) = (command.get_name(), examples(&help));
            assert!(
                examples.iter().any(|it| it[1] == name),
                "`msccl {name} --help` has no example"
            );
            for example in examples {
                let fault = Cli::try_parse_from(&example).err().map(|error| error.to_string());
                assert_eq!(fault, None, "{}", example.join(" "));
            }
        }
    }
}
