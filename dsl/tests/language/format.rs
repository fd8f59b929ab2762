//! Formatting keeps meaning and comments, and a second pass changes nothing.

use crate::evaluate;
use msccl_compiler::{Dataflow, Sources, Span};

fn format(text: &str) -> String {
    let file = Sources::default().add("test", text);
    msccl_dsl::format(file, text).unwrap_or_else(|faults| panic!("{}\n{text}", faults[0]))
}

#[test]
fn the_layout() {
    let untidy = "\u{feff}\r\n\r\n#  first \r\nlet  f( a,b )=a- -b*~a ;;\r\n\r\n\r\n\r\nalgorithm a ( ranks=2 ) : custom\r\n\
        {  # opens\n\n\tsizes ..= 1K;channel (1)\n for r in 0 .. ranks if not(r)\n{ let x = [\n1 ,\n  # two\n 2,\n] ;\n\
        let y = 1 +\n2\n\n# last\n\n}\nif 1{}\nelse{ print( \"a  # b\",input[0] [0.. ] ) }\n{ block 1\n}}#end";
    let tidy = r#"#  first
let f(a, b) = a - -b * ~a

algorithm a(ranks = 2): custom { # opens
    sizes ..=1K; channel (1)
    for r in 0..ranks if not (r) {
        let x = [
            1,
            # two
            2,
        ]
        let y = 1 +
            2

        # last
    }
    if 1 {} else { print("a  # b", input[0][0..]) }
    {
        block 1
    }
} #end
"#;
    assert_eq!(format(untidy), tidy);
    assert_eq!(format(" \n;\n"), "");
}

/// Writes random sources that evaluate, with random blanks, line ends and comments wherever the
/// grammar allows them.
struct Author {
    random: fastrand::Rng,
    text: String,
    comments: usize,
}

impl Author {
    /// In `pattern`, `·` is optional blanks, `¶` may end the line, and `§` ends a statement. `N` is
    /// a number, `R` a rank, `C` chunks, and `B` a block.
    fn write(&mut self, pattern: &str, depth: u32) {
        for symbol in pattern.chars() {
            match symbol {
                '·' => self.pick(&["", "", " ", "\t", "  ", "\u{a0}"], depth),
                '¶' => self.pick(&["·", "·", "·", "·", "·↵·", "·↵·↵·↵·"], depth),
                '§' => self.pick(&["·↵·", "·↵·", "·;·", "·;;↵·", "·↵·↵·;·↵·"], depth),
                '↵' => {
                    if self.random.u8(..4) == 0 {
                        self.comments += 1;
                        self.text += &format!("#{} é {{ \" ; ", self.comments);
                    }
                    self.pick(&["\n", "\n", "\r\n", "\r"], depth);
                }
                'N' if depth == 0 => self.pick(&["1", "0x2", "ranks", "block", "k"], 0),
                'N' => self.pick(
                    &[
                        "N·+¶N",
                        "N·-¶-·N",
                        "N·^¶~N",
                        "(¶not N·<¶3¶)",
                        "(N and ¶N)",
                        "twice·(¶N·,¶)",
                        "(N if ·k else ¶N)",
                        "len(·R..·9·)",
                        "[¶N·,¶N¶]·[·1·]",
                        "sum(¶N ¶for k in ·..=·2·,¶j in [1] if k¶)",
                        "N",
                    ],
                    depth - 1,
                ),
                'R' => self.write("(N)%·4", depth.min(1)),
                'C' => {
                    self.pick(&["input·[R]·[R]", "input[R][1·..·]·[0]", "input[R][..·2][1]"], depth)
                }
                'B' if depth == 0 => self.pick(&["{·}", "{¶}", "{§}"], 0),
                'B' => self.pick(&["{¶S·}", "{¶S§}", "{§S§S§S¶}"], depth - 1),
                'S' => self.pick(
                    &[
                        "output[R][R]·=¶C",
                        "output[R][R]·=¶C·+¶C",
                        "let k·=¶N",
                        "channel (R)",
                        "block ·R",
                        "instances 1",
                        "for k in 0·..·2¶B",
                        "for j in ..2 if j·,¶k in [j]¶B",
                        "if N ¶B",
                        "if N ¶B¶else ·if N ¶B¶else¶B",
                        "if 1¶B;·B",
                        "procedure p·(¶a·,¶)¶B§p·(N)",
                        "require 1·,¶\"# {k}  ;\"",
                        "scratch s·[2]·[R]",
                        "print(·\"a  b\"·,¶N)",
                    ],
                    depth,
                ),
                _ => self.text.push(symbol),
            }
        }
    }

    fn pick(&mut self, patterns: &[&str], depth: u32) {
        let pattern = patterns[self.random.usize(..patterns.len())];
        self.write(pattern, depth);
    }
}

fn meaning(text: &str) -> Dataflow {
    let mut dataflow = evaluate(text).unwrap_or_else(|faults| panic!("{}\n{text}", faults[0]));
    dataflow.header.span = Span::NONE;
    dataflow.assignments.iter_mut().for_each(|it| it.span = Span::NONE);
    dataflow.calls.iter_mut().for_each(|it| it.spans.fill(Span::NONE));
    dataflow
}

fn comments(text: &str) -> Vec<&str> {
    let lines = text.split(['\n', '\r']).filter(|line| line.contains('é'));
    lines.map(|line| line[line.rfind('#').unwrap()..].trim_end()).collect()
}

#[test]
fn random_sources_keep_their_meaning_and_comments_and_settle_at_once() {
    let mut assignments = 0;
    for seed in 0..400 {
        let mut author =
            Author { random: fastrand::Rng::with_seed(seed), text: String::new(), comments: 0 };
        author.write("¶let twice(n)·=¶2·*¶n§let block = 3§let k = 1§", 0);
        author.write("algorithm a·(¶ranks·=·4¶)·:·alltoall¶{¶sizes ·..=1K§S§S§S§S·}¶", 2);
        let (before, after) = (&author.text, format(&author.text));
        assert_eq!(meaning(&after), meaning(before), "{before}\n{after}");
        assert_eq!(comments(&after), comments(before), "{before}\n{after}");
        assert_eq!(comments(&after).len(), author.comments);
        let tokens = |text: &str| text.replace(|it: char| it.is_whitespace() || it == ';', "");
        assert_eq!(tokens(&after), tokens(before));
        assert_eq!(format(&after), after, "{before}");
        assignments += meaning(before).assignments.len();
    }
    assert!(assignments > 200, "{assignments}");
}
